"""What a line says of files, against what the real programs then do to them."""

import os
import stat
import subprocess

import pytest

from ingest.tools.machine import AgentMachine
from ingest.tools.shell import effects_of

FILES = (".env", "uv.lock", "new", "app/uv.lock", "app/a.py", "app/lib/b.py", "app/lib/b.pyc", "other/lib/b.py")
PACKAGE = "node_modules/p/.env"


@pytest.fixture
def machine(tmp_path):
    root = tmp_path / "w"
    for name in (*FILES, PACKAGE):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"a {name}\n")
    (root / "empty").mkdir()
    (root / "alias").symlink_to("uv.lock")
    (root / "door").symlink_to("app")
    return AgentMachine(str(tmp_path), str(root), os.defpath)


def on_files(line, machine):
    return [effect for effect in effects_of(line, machine.workspace, machine, True) if effect.action.startswith("fs:")]


def paths(effects, *actions):
    real = (effect for effect in effects if effect.action in actions and "real_path" not in effect.input)
    return {effect.input["workspace_path"] for effect in real}


def snapshot(root):
    found = {}
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (os.path.join(folder, name) for name in folders + names):
            status = os.lstat(path)
            own = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_nlink)
            found[os.path.relpath(path, root)] = (status.st_ino, status.st_mode, *own)
    return found


CHANGES = [
    *("mv new uv.lock", "mv uv.lock x", "mv uv.lock app", "mv -t app new uv.lock", "mv --target=app new"),
    *("mv app x", "mv app x/", "mv app other", "mv -T app empty", "mv alias x", "mv door/uv.lock x", "mv new door"),
    *("cp new uv.lock", "cp new alias", "cp uv.lock app/", "cp -r app x", "cp -a app other", "cp -r other/. app"),
    *("cp -rT other app", "cp --parents app/a.py empty", "cp -l uv.lock x", "cp -al app x", "cp -r other/lib door"),
    *("ln uv.lock x", "ln -f new uv.lock", "ln -f uv.lock app", "link uv.lock x", "ln app/a.py"),
    *("install new uv.lock", "install -m 600 -t app uv.lock", "install new alias", "install -d x y"),
    *("sed -i s/a/b/ uv.lock", "sed -i.model s/a/b/ uv.lock", "sed --in-pl -e s/a/b/ new uv.lock", "sed -ni p new"),
    *("perl -pi -e s/a/b/ uv.lock", "perl -0777 -i.bak -pe s/a/b/ uv.lock", "perl -Mstrict -lpi -e 1 new"),
    *("tee uv.lock", "tee -a new alias", "dd if=new of=uv.lock", "truncate -s 0 uv.lock", "sort -o uv.lock new"),
    *("shred uv.lock", "shred -n 1 -u uv.lock", "gzip uv.lock", "gzip -k uv.lock"),
    *("rm uv.lock", "rm -rf app", "rm --recursive app/", "rm -r door", "unlink alias", "rm -d empty", "rm -r app/*"),
    *("chmod 700 uv.lock", "chmod -R 700 app", "rm -r other; cp -r app other", "mkdir x; cp uv.lock x"),
    *("find . -name uv.lock -delete", "find app -delete", "find app other -type f ! -name '*.py' -delete"),
    *("find . -maxdepth 1 -iname 'UV.*' -delete", "find . -empty -delete", "find app -mindepth 2 -delete"),
    "find . -path ./other -prune -o -name '*.py' -exec rm {} +",
    "find . \\( -name '*.pyc' -o -name new \\) -delete",
    "find . -type d -name lib -prune -exec rm -rf {} \\;",
    "find . -name '*.lock' -exec sed -i s/a/b/ {} +",
    "find app -name a.py -execdir mv {} {}.old \\;",
    *("git mv uv.lock x", "git mv -f new uv.lock", "git mv app x", "git rm -q uv.lock", "git -C app rm -qr lib"),
    *("git rm -q '*.lock'", "git rm -q --cached uv.lock", "git rm -n uv.lock"),
    *("rsync new uv.lock", "rsync uv.lock app", "rsync -r app x", "rsync -r other/ app", "rsync -rn app x"),
    *("rsync -r --delete other/ app", "rsync -r --delete --exclude '*.lock' other/ app", "rsync -r other/lib app/"),
    *("rsync --remove-source-files uv.lock x", "rsync -r --remove-source-files app x"),
]


@pytest.mark.parametrize("line", CHANGES)
def test_the_requests_name_just_what_the_real_program_changes_and_deletes(line, machine):
    options = {
        "cwd": machine.workspace,
        "check": True,
        "input": b"b",
        "env": {"PATH": os.defpath, "HOME": machine.home},
    }
    if line.startswith("git"):
        subprocess.run(
            "git init -q; git add .; git -c user.name=a -c user.email=a@a.invalid commit -qm a", shell=True, **options
        )
    found, before = on_files(line, machine), snapshot(machine.workspace)
    subprocess.run(["bash", "-c", line], **options)
    after = snapshot(machine.workspace)
    changed = {path for path in before | after if before.get(path) != after.get(path)}
    named = paths(found, "fs:write", "fs:delete", "fs:move")
    assert all(stat.S_ISDIR(after[path][1]) and path not in before for path in changed - named)  # Made on the way.
    assert all(os.path.isdir(f"{machine.workspace}/{path}") for path in named - changed)
    deleted = paths([effect for effect in found if "replaced" not in effect.input], "fs:delete")
    if "; cp" not in line:  # That one deletes files and makes them anew.
        assert deleted == before.keys() - after.keys() - paths(found, "fs:move")


def brief(line, machine):
    """An admitted request is in brackets."""
    texts = []
    for effect in on_files(line, machine):
        text = f"{effect.input['operation']} {effect.input['workspace_path']}"
        text += " replaced" if effect.input.get("replaced") else ""
        texts.append(f"[{text}]" if effect.is_admitted else text)
    return ", ".join(texts)


REQUESTS = {
    "ln -s ../uv.lock app/x": "[symlink uv.lock], read_content uv.lock, symlink app/x",
    "ln -sr uv.lock app/x": "[symlink uv.lock], read_content uv.lock, symlink app/x",
    "ln -sf new uv.lock": "[remove_file uv.lock replaced], [symlink new], read_content new, symlink uv.lock",
    "ln -sfn other door": "[remove_file door replaced], [symlink other], read_content other, symlink door",
    "ln uv.lock x": "read_content uv.lock, [write_content uv.lock], write_content x",
    'mv "$x" uv.lock': "[remove_file uv.lock replaced], rename uv.lock, [write_content uv.lock]",
    'mv other/lib "$x"': "rename other/lib, read_content other/lib, [rename other/lib/b.py]",
    "cp -r other/lib x": "enumerate other/lib, create_dir x, [read_content other/lib/b.py], [write_content x/b.py]",
    "cp /dev/null uv.lock": "write_content uv.lock",
    "rm -rf node_modules": "remove_dir node_modules, [remove_dir node_modules/p]",
    "dd if=new of=x": "[read_content new], [write_content x]",
    "sed -i '' s/a/b/ new": "read_content new, write_content new",
    "awk -i inplace 1 new": "read_content new, [write_content new]",
    "chown -R a other/lib": "[set_permissions other/lib], [set_permissions other/lib/b.py]",
    "jq --arg a b/c . new; jq -f uv.lock": "read_content new, read_content uv.lock",
    "rsync new host:x": "[read_content new]",
    "diff uv.lock app": "read_content uv.lock, read_content app, read_content app/uv.lock",
    "git restore uv.lock . gone; git restore --staged new": "[write_content uv.lock], [write_content gone]",
    "git checkout main; git checkout main -- gone; git checkout new": "[write_content gone], [write_content new]",
    "find app/lib -type f -mtime +7 -delete": "[remove_file app/lib/b.py], [remove_file app/lib/b.pyc]",
    "find . -maxdepth 1 -name .env -exec cat {} +": "[read_content .env]",
    "find . -type f -exec grep a {} +; find . -name .env": "",
    "grep -r a .": "read_content .",
    "rg a; rg --files -g '*.py'": "",
    "grep -r a app --exclude=a.py": "read_content app, [enumerate app/lib], [read_content app/uv.lock]",
    "grep -r --include='*.py' --exclude-dir=lib a": "read_content ., [read_content app/a.py]",
    "rg -g '*.lock' -g '!app' a": "[read_content uv.lock]",
}


@pytest.mark.parametrize("line", REQUESTS)
def test_a_command_raises_these_requests_on_files(line, machine):
    assert brief(line, machine) == REQUESTS[line]
