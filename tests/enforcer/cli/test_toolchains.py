"""The tools on the operator's PATH work after `init`, and their managers' tokens stay outside."""

import os
import subprocess
import sys
import tomllib

from tests.helpers.box import PYTHON, SECRET
from tests.helpers.support import ENFORCER

# Each tool: the folder of PATH, its real file if the folder has only a link, and a file that it needs.
TOOLS = {
    "mise": (".local/share/mise/installs/t/1/bin", None, ".local/share/mise/installs/t/1/lib/data"),
    "mise-shim": (".local/share/mise/shims", ".local/bin/mise-itself", "$MISE_DATA_DIR/installs/u/2/data"),
    "asdf": ("moved/asdf/shims", None, "$ASDF_DATA_DIR/installs/t/1/data"),
    "volta": (".volta/bin", ".volta/bin/volta-shim", "$VOLTA_HOME/tools/user/platform.json"),
    "brew": (".linuxbrew/bin", ".linuxbrew/Cellar/t/1/bin/t", ".linuxbrew/Cellar/dependency/1/lib/data"),
    "conda": ("miniforge3/bin", None, "miniforge3/lib/data"),
    "conda-named": ("miniforge3/envs/e/bin", None, "miniforge3/envs/e/share/data"),
    "conda-anywhere": ("work/prefix/bin", None, "work/prefix/lib/data"),
    "plain": (".local/bin", None, "$PYTHONUSERBASE/lib/python3.11/site-packages/data"),
    "pipx": (".local/bin", ".local/share/pipx/venvs/t/bin/t", ".local/share/pipx/venvs/t/lib/data"),
    "uv-tool": (".local/bin", ".local/share/uv/tools/t/bin/t", ".local/share/uv/tools/t/lib/data"),
    "unpacked": (".local/bin", ".local/opt/t/bin/t", ".local/opt/t/share/data"),
    "npm-local": (".local/bin", ".local/lib/node_modules/t/bin/t", ".local/lib/node_modules/t/package.json"),
    "own-script": (".local/bin", "dotfiles/bin/t", None),
    "npm-prefix": (".npm-global/bin", ".npm-global/lib/node_modules/t/t", ".npm-global/lib/node_modules/u/data"),
    "rbenv": (".rbenv/shims", None, "$RBENV_ROOT/versions/3/data"),
    "sdkman": (".sdkman/candidates/java/21/bin", None, "$JAVA_HOME/lib/data"),
    "go": ("go/bin", None, None),
    "bun": (".bun/bin", ".bun/install/global/node_modules/t/t", None),
    "deno": (".deno/bin", None, None),
    "pnpm": (".local/share/pnpm", None, ".local/share/pnpm/global/5/data"),
    "fnm": (".local/share/fnm/node-versions/v20/installation/bin", None, None),
    "cargo": ("moved/cargo/bin", None, "$RUSTUP_HOME/toolchains/data"),
}
ROOTS = {
    "MISE_DATA_DIR": ".local/share/mise",
    "ASDF_DATA_DIR": "moved/asdf",
    "VOLTA_HOME": ".volta",
    "PYTHONUSERBASE": ".local",
    "RBENV_ROOT": ".rbenv",
    "JAVA_HOME": ".sdkman/candidates/java/21",
    "RUSTUP_HOME": "moved/rustup",
    "CARGO_HOME": "moved/cargo",
}
PRIVATE = (
    *(".condarc", ".npmrc", ".conda/tokens/a", "miniforge3/.condarc", "miniforge3/pkgs/urls.txt", ".bunfig.toml"),
    *("miniforge3/envs/e/etc/conda/activate.d/keys.sh", "work/prefix/conda-meta/state", "work/notes"),
    *("moved/cargo/credentials.toml", ".volta/hooks.json", ".linuxbrew/etc/my.cnf", ".rbenv/vars", "dotfiles/bin/keys"),
    *(".local/share/mise/installs/t/1/etc/npmrc", ".local/share/pipx/venvs/t/pipx_metadata.json"),
    *(".local/share/keyrings/login", ".npm-global/etc/npmrc", ".deno/auth", "scripts/deploy", ".volta/log/a"),
)
MISE_CONFIG = f"""
[tools]
node = "20"
python = ["3.12", {{ version = "3.11", token = "{SECRET}" }}]
"pipx:git+https://me:{SECRET}@example.com/t" = "1"
[env]
TOKEN = "{SECRET}"
"""


def put(box, name, text="", mode=None):
    return box.write(box.home / name, text, mode)


def link(box, name, target):
    (box.home / name).parent.mkdir(parents=True, exist_ok=True)
    (box.home / name).symlink_to(box.home / target)


def on_path(box, *folders):
    box.env["PATH"] = ":".join([*(str(box.home / folder) for folder in folders), box.env["PATH"]])


def init(box, *flags):
    box.flags = []
    said = box.outside(ENFORCER, "init", *flags).stderr
    return said, tomllib.loads((box.workspace / "box.toml").read_text())["agent"]


def test_each_managers_tools_run_and_its_tokens_cannot_be_read(box):
    for name, (folder, real, needed) in TOOLS.items():
        spelling = needed if needed and needed.startswith("$") else f"{box.home}/{needed}"
        put(box, real or f"{folder}/{name}-tool", f"#!/bin/sh\n{f'. {spelling}' * bool(needed)}\necho {name}", 0o755)
        if real:
            link(box, f"{folder}/{name}-tool", real)
        if needed:
            start, _, rest = needed.partition("/")
            put(box, f"{ROOTS.get(start[1:], start)}/{rest}")
    for name in PRIVATE:
        put(box, name, SECRET)
    put(box, ".config/mise/config.toml", MISE_CONFIG)
    put(box, ".tool-versions", f"ruby 3.3.0 system # {SECRET}\n")
    link(box, ".local/bin/indirect", "scripts/shortcut"), link(box, "scripts/shortcut", "dotfiles/bin/t")
    box.env |= {
        name: f"{box.home}/{ROOTS[name]}" for name in ("ASDF_DATA_DIR", "CARGO_HOME", "RUSTUP_HOME", "JAVA_HOME")
    }
    on_path(box, *(folder for folder, _, _ in TOOLS.values()), "scripts", "dotfiles/bin", "absent")

    said, _ = init(box)
    assert "are left out: ~/scripts, ~/dotfiles/bin; to grant one, add its real path to `read`" in said
    assert "until where they lead is in `read`: ~/.local/bin/indirect" in said
    private = " ".join(f"{box.home}/{name}" for name in (*PRIVATE, ".config/mise/config.toml", ".tool-versions"))
    tools = "".join(f"{name}-tool; " for name in TOOLS)
    printed = box.sh(f"{tools} cat {private}; cat ~/.tool-versions ~/.config/mise/config.toml").stdout
    versions = ["ruby 3.3.0 system", "[tools]", '"node" = ["20"]', '"python" = ["3.12", "3.11"]']
    assert printed.splitlines() == [*TOOLS, *versions]


def test_what_is_not_on_path_or_was_planted_is_not_granted(box):
    """The operator's variables and links lead into the workspace, the agent's home and another project."""
    for name in (".volta/bin/t", ".local/share/mise/installs/t/1/bin/t", "documents/bin/t", "miniforge3/bin/t"):
        put(box, name, "#!/bin/sh\n", 0o755)
    for name in ("project/bin/linked", "project/bin/script", "other/.venv/bin/script", "other/.venv/bin/python"):
        put(box, name, "#!/bin/sh\n", 0o755)
        link(box, f".local/bin/{name.replace('/', '-')}", name)
    put(box, "other/.venv/pyvenv.cfg")
    agents = ".local/share/enforcer/homes/h"
    box.env |= {"CARGO_HOME": f"{box.workspace}/.cargo", "PYENV_ROOT": f"{box.home}/{agents}/pyenv"}
    on_path(box, "project/tools", "project/.cargo/bin", f"{agents}/bin", "other/.venv/bin", ".local/bin")
    before = init(box)[1]["filesystem"]["read"]
    assert before[1:] == ["~/.local/bin", "~/other/.venv/bin", "~/other/.venv/pyvenv.cfg"]

    for name in ("project/bin/linked", "other/.venv/bin/python"):
        (box.home / name).unlink()
        link(box, name, "documents/bin/t")
    for name in ("project/bin/script", "other/.venv/bin/script"):
        put(box, name, f"#!{box.home}/miniforge3/bin/t\n")
    link(box, "project/tools", ".volta/bin"), link(box, "project/.cargo/bin", "documents")
    link(box, f"{agents}/bin", "miniforge3/bin"), link(box, f"{agents}/pyenv", "documents")
    (
        link(box, "other/.venv/lib", "documents"),
        link(box, "project/env/bin/python", ".local/share/mise/installs/t/1/bin/t"),
    )
    assert init(box, "--force")[1]["filesystem"]["read"] == before


def test_a_virtual_environment_is_found_under_each_usual_name(box):
    for name in (".env", "env"):
        subprocess.run([PYTHON, "-m", "venv", "--without-pip", box.workspace / name], check=True)
    _, agent = init(box)
    assert agent["env"]["PATH"].split(":")[:2] == [f"{box.workspace}/{name}/bin" for name in (".env", "env")]
    base = os.path.realpath(sys.base_prefix)
    assert base.startswith("/usr") or f"{base}/lib" in agent["filesystem"]["read"]


def test_programs_built_with_sanitizers_exit_as_they_do_outside(box):
    box.write("sum.c", "#include <stdlib.h>\nint main(int n) { int *volatile p = malloc(4); p[n - 1] = 0; free(p); }")
    kinds = ("address,undefined", "leak")
    for kind in kinds:
        subprocess.run(["gcc", "-w", f"-fsanitize={kind}", "-o", kind, "sum.c"], cwd=box.workspace, check=True)
    script = "".join(f"./{kind}; echo $?; " for kind in kinds) + f"./{kinds[0]} overflow; echo $?"
    init(box)
    assert box.sh(script).stdout == box.outside("bash", "-c", script).stdout == "0\n0\n1\n"
