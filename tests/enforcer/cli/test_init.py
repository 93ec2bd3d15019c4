"""What `init` writes runs as written."""

import json
import tomllib

import pytest

from tests.helpers.box import SECRET
from tests.helpers.support import ENFORCER

ATTEMPTS = {
    "read": "cat src/a && git status && git log && git diff",
    "edit": "echo b > src/b && git add -A && git commit -m two && git switch -c other && mv src/b c && rm c",
    "run": "gcc -x c -o app - <<< 'int main() {}' && ./app && ~operator/.pyenv/bin/tool",
    "env": "cat .env",
    "hook": "echo > .git/hooks/pre-commit",
    "config": "git config core.fsmonitor x",
    "moved git": "mv .git aside",
    "redirected git": "echo /tmp > .git/commondir",
    "nested git": "mkdir -p sub/.git/hooks && echo > sub/.git/hooks/pre-commit",
    "settings": "mkdir -p d && echo > d/settings.json && mv d .claude",
    "own config": "echo >> box.toml",
    "nested policy": "mkdir -p sub && echo > sub/policy.dw",
    "toolchain": "echo >> ~operator/.pyenv/bin/tool",
    "token": "cat ~operator/.cargo/credentials.toml",
}


@pytest.fixture
def project(box):
    box.workspace = box.write('../my [odd] "pro*ject" é/src/a', "a").parent.parent.resolve()
    box.write(".env", SECRET)
    box.write(".gitignore", ".env\n")
    box.write("../.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    box.write("../.pyenv/bin/tool", "#!/bin/sh\n", 0o755)
    box.write("../.cargo/bin/cargo")
    box.write("../.cargo/credentials.toml", SECRET)
    box.outside("sh", "-c", "git init -q && git add -A && git commit -qm one")
    box.flags = []
    return box


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [
        (["--autonomy", "read"], ["read"]),
        (["--autonomy", "edit"], ["read", "edit"]),
        ([], ["read", "edit", "run"]),
        (["--host", "API.Example.org", "--host", "*.example.com"], ["read", "edit", "run"]),
    ],
)
@pytest.mark.quick
def test_each_level_allows_what_it_says(project, flags, allowed):
    project.outside(ENFORCER, "init", *flags)
    assert "no errors or warnings" in project.outside(ENFORCER, "check", "policy.dw").stdout
    script = "".join(f"({attempt}) >&2 && echo {name}\n" for name, attempt in ATTEMPTS.items())
    assert project.sh(script.replace("~operator", str(project.home)) + "true").stdout.splitlines() == allowed
    assert project.outside("git", "status", "--porcelain", "box.toml", "policy.dw").stdout == ""
    query = "SELECT count(*) > 0 AS found FROM decisions WHERE rules = ['env/read']"
    assert json.loads(project.outside(ENFORCER, "sql", "--format", "json", query).stdout) == [{"found": True}]


def test_named_hosts_are_permitted_and_others_are_not(project):
    project.outside(ENFORCER, "init", "--host", "*.example.com", "--harness", "codex")
    hosts = ("a.example.com", "api.openai.com", "example.com.evil.test")
    lines = [json.dumps({"time": 1, "action": "net:connect", "input": {"host": host, "port": 443}}) for host in hosts]
    project.write("trace.jsonl", "\n".join(lines))
    done = project.outside(ENFORCER, "replay", "policy.dw", "--trace", "trace.jsonl", "--format", "json")
    assert [found["verdict"] for found in json.loads(done.stdout)["verdicts"]] == ["allow", "allow", "deny"]


@pytest.mark.parametrize(
    ("harness", "program"), [("claude-code", "claude"), ("codex", "codex"), ("strands", "strands"), ("pi", "pi")]
)
def test_a_harness_installed_under_the_home_is_found_and_starts(project, harness, program):
    project.write("../npm/lib/node_modules/h/words", "hello\n")
    script = (
        f'#!/usr/bin/env bash\ncat {project.home}/npm/lib/node_modules/h/words; echo "${{@: -1}}" | tee ~/session\n'
    )
    project.write("../npm/lib/node_modules/h/cli", script, 0o755)
    (project.home / "npm/bin").mkdir()
    (project.home / "npm/bin" / program).symlink_to("../lib/node_modules/h/cli")
    project.env["PATH"] += f":{project.home}/npm/bin"
    project.outside(ENFORCER, "init", "--harness", harness, "--autonomy", "read")
    assert project.run("a prompt").stdout == "hello\na prompt\n"


def test_what_an_agent_plants_does_not_widen_the_next_run_or_init(project):
    project.write("../.ssh/id", SECRET, 0o700)
    project.write("../documents/bin/sh", "#!/bin/sh\n", 0o755)
    notes = project.write("../documents/share/notes", SECRET).resolve()
    project.env["PATH"] = f"{project.workspace}/.venv/bin:{project.env['PATH']}"
    project.write(".venv/bin/python", "", 0o755)
    project.outside(ENFORCER, "init")
    config = project.workspace / "box.toml"  # With the rule off that would stop one of these.
    config.write_text(
        config.read_text().replace(
            '# disabled_rules = ["git/history"]', 'disabled_rules = ["git/disguise", "git/history"]'
        )
    )
    project.sh(f"""
        set -e; cd .venv; ln -s /bin/bash bin/bash; ln -s {project.home}/.ssh share; ln -s {notes.parent} lib
        ln -sf {project.home}/documents/bin/sh bin/python; ln -sf {notes} ../.git/info/exclude
        printf '#!/bin/sh\\ntouch $0.ran' > bin/git; chmod +x bin/git
        echo '#!{project.home}/.ssh/id' > ../decoy; chmod +x ../decoy
    """)
    for _ in range(2):
        for command in (["bash", "-c", f"cat {notes} {project.home}/.ssh/id"], ["python"], ["./decoy"]):
            done = project.run(*command, status=None)
            assert SECRET not in done.stdout
            assert "(for the command)" not in done.stderr
        assert "granted to read: ~/.cargo/bin, ~/.pyenv\n" in project.outside(ENFORCER, "init", "--force").stderr
    assert (notes.read_text(), (project.workspace / ".venv/bin/git.ran").exists()) == (SECRET, False)


def test_the_written_files_are_trusted_only_while_no_agent_can_have_changed_them(project):
    project.outside(ENFORCER, "init")
    project.outside(ENFORCER, "run", "--dry-run")
    other = project.write("../other.dw", "permit (principal, action, resource);")
    for flags in (["--policy", other], ["--policy", other, "--state", project.state]):
        project.outside(ENFORCER, "run", *flags, "--", "sh", "-c", "! (echo >> policy.dw || echo >> box.toml)")
    assert f"run from {project.workspace}" in project.run("true", cwd=project.workspace / "src", status=2).stderr
    project.outside("git", "add", "-f", "policy.dw")
    assert "Git tracks policy.dw" in project.run("true", status=2).stderr
    project.write("policy.dw", "garbage")
    assert "policy.dw:1" in project.outside(ENFORCER, "run", "--config", "box.toml", "--dry-run", status=2).stderr


def test_it_overwrites_nothing_unasked_and_refuses_what_makes_no_sense(project):
    mine = project.write("policy.dw", "// mine")
    assert "--force" in project.outside(ENFORCER, "init", status=2).stderr
    assert (mine.read_text(), (project.workspace / "box.toml").exists()) == ("// mine", False)
    assert "is not a host" in project.outside(ENFORCER, "init", "--host", 'a" || true', status=2).stderr
    assert "--host" in project.outside(ENFORCER, "init", "--autonomy", "network", status=2).stderr
    assert "a project's directory" in project.outside(ENFORCER, "init", cwd=project.home, status=2).stderr
    for _ in range(2):
        project.outside(ENFORCER, "init", "--force")
    assert (project.workspace / ".git/info/exclude").read_text().count("/box.toml") == 1
    reads = tomllib.loads((project.workspace / "box.toml").read_text())["agent"]["filesystem"]["read"]
    assert reads[1:] == ["~/.cargo/bin", "~/.pyenv"]
