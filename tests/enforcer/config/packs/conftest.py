import re
import tomllib
from pathlib import Path

import pytest

from tests.helpers.support import ENFORCER


@pytest.fixture
def project(box):
    """A repository with one commit. `attempts` runs lines under the files that `init` has written."""
    box.write("../.gitconfig", "[user]\nname = A\nemail = a@example.com\n[init]\ndefaultBranch = main\n")
    box.write("src/a.txt", "a\n")
    box.shell = lambda script, **options: box.outside("bash", "-ec", script, **options)
    box.shell("git init -q && git add -A && git commit -qm one")
    box.flags = []

    def init(*flags, cwd=box.workspace):
        done = box.outside(ENFORCER, "init", *flags, cwd=cwd)
        box.state = Path(tomllib.loads((cwd / "box.toml").read_text())["box_dir"])
        return done

    def attempts(lines, **options):
        """By name, the rules that denied each. One that fails with no denial has what it printed instead."""
        script = "".join(f"echo @@@; ({line}) >/dev/null; echo status $?\n" for line in lines.values())
        shown = box.sh(f"{{\n{script}}} 2>&1 | cat", **options).stdout
        found = {}
        for name, part in zip(lines, shown.split("@@@\n")[1:], strict=True):
            rules = {*re.findall(r"\[(?:policy: )?([\w/]+|default-deny|enforcement:[\w-]+)\](?=:)", part)}
            found[name] = sorted(rules) or ([] if part.endswith("status 0\n") else [part])
        return found

    box.init, box.attempts = init, attempts
    return box
