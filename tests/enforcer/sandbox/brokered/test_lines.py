"""Command lines of the kinds that agents write, in the brokered shell and in the real bash."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers.box import PYTHON
from tests.helpers.support import ROOT

LINES = [line.replace("⏎", "\n") for line in Path(__file__).with_name("lines.txt").read_text().splitlines()]
LIMITS = {
    "ls -a src | sort": "`ls -a`",
    "ls -l README.md | cut -d' ' -f2": "`ls -l`",
    'while read -r line; do echo "[$line]"; done < run.sh': "executable file",
    "python3 -m json.tool package.json": "`-m`",
}
"""Those that differ, each with words that `docs/brokered.md` has about it."""
FILES = {
    "README.md": "# demo\nA demo project.\n",
    "src/app.py": "import math\n\ndef add(a, b):\n    return a + b  # TODO: check\n\nprint(add(1, 2))\n",
    "src/util.py": "import os\n",
    "tests/test_app.py": "from app import add\n",
    "data.csv": "id,team,score\n1,red,10\n2,blue,7\n3,red,25\n",
    "package.json": '{"name": "demo", "scripts": {"test": "true"}}\n',
    "run.sh": '#!/bin/bash\necho "$# arguments: $1"\n',
}
DRIVER = """
import json, subprocess, sys
runs = (
    subprocess.run(["bash", "-c", f"cd case{at}\\n{line}"], capture_output=True, text=True, input="", timeout=60)
    for at, line in enumerate(json.loads(sys.argv[1]))
)
print(json.dumps([[done.stdout, done.returncode, done.stderr] for done in runs]))
"""


def lay_out(box):
    for at in range(len(LINES)):
        shutil.rmtree(box.workspace / f"case{at}", ignore_errors=True)
        for name, text in FILES.items():
            box.write(f"case{at}/{name}", text, 0o755 if name == "run.sh" else None)
        (box.workspace / f"case{at}/blob").write_bytes(bytes(range(256)) * 300)


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac's own bash and utilities are not the GNU ones")
def test_typical_lines_match_bash_in_output_and_status_or_are_listed_as_limits(brokered):
    box, command = brokered, (PYTHON, "-c", DRIVER, json.dumps(LINES))
    box.config(f"[spawn.filesystem]\nread = ['{box.workspace}']\nwrite = ['{box.workspace}']")
    lay_out(box)
    expected = json.loads(box.outside(*command).stdout)
    lay_out(box)
    found = json.loads(box.run(*command).stdout)
    differing = {
        line: (ours, real) for line, ours, real in zip(LINES, found, expected, strict=True) if ours[:2] != real[:2]
    }
    assert differing.keys() == LIMITS.keys(), differing
    assert all(words in (ROOT / "docs/brokered.md").read_text() for words in LIMITS.values())
    assert len(LINES) - len(LIMITS) >= 60
