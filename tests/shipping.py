"""`make ship`: installs a wheel, and the repository through Git, and uses each outside the checkout with no privileges.

The arguments are the Pythons to try. It needs a package index, and takes the last commit.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.box import Box
from tests.helpers.support import ROOT

_PROTECT = '[protect.p]\nfrom = ["a.example"]\ndetect = ["phone"]\nfields.NAME = "$.name"\n'


def _call(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def _use(python, source, folder):
    _call(python, "-m", "venv", venv := folder / "venv")
    _call(venv / "bin/pip", "install", "--quiet", source)
    box, enforcer = Box(folder / "box", os.getuid() == 0), venv / "bin/enforcer"
    box.needed = [_call(python, "-c", "import sys; print(sys.base_prefix)"), str(venv)]
    try:
        assert box.outside("id", "-u").stdout != "0\n"
        assert "twenty posts at once: 3 sent, 17 denied" in box.outside(enforcer, "demo").stdout
        box.write(".env", "a secret"), box.write("notes", "public")
        box.outside(enforcer, "init")
        with open(box.workspace / "box.toml", "a") as config:
            config.write(_PROTECT)
        done = box.outside(enforcer, "run", "--", "bash", "-c", "cat notes .env", status=1)
        assert done.stdout == "public" and "policy denied" in done.stderr and "Warning" not in done.stderr
        assert "<html" in box.outside(enforcer, "report").stdout
    finally:
        box.close()


def main(pythons):
    with tempfile.TemporaryDirectory(prefix="ship-") as name:
        (folder := Path(name).resolve()).chmod(0o755)
        _call("git", "clone", "--quiet", ROOT, folder / "clone")
        _call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "clone")
        for python in pythons:
            for source in (*folder.glob("*.whl"), f"git+{ROOT.as_uri()}"):
                (folder / "try").mkdir()
                _use(python, source, folder / "try")
                shutil.rmtree(folder / "try")
                print(f"ok: {source} on {_call(python, '--version')}", flush=True)


main(sys.argv[1:])
