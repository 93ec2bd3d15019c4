"""The lines of `run` that are read without click."""

import itertools
import subprocess
import sys

from enforcer.cli import group, run
from tests.helpers.support import ENFORCER

WORDS = ("--config", "--policy", "--", "-", "--shell", "a", "")


def test_click_reads_each_plain_line_alike(monkeypatch):
    lines = [[*words] for count in range(4) for words in itertools.product(WORDS, repeat=count)]
    lines += [["--state", "s", "--policy", "p", "--config", "c", "--", "a", "--", "--state"], ["--state", "s"] * 2]
    plain = [(line, options) for line in lines if (options := run.plain_options(line))]
    assert 100 < len(plain) < len(lines) - 100
    monkeypatch.setattr(run, "start", (started := []).append)
    for line, options in plain:
        group.main(["run", *line], standalone_mode=False)
        assert started.pop() == options, line


def test_a_plain_line_fails_as_any_other_and_loads_no_click(tmp_path):
    command = [sys.executable, "-X", "importtime", ENFORCER, "run", "--", "true"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.splitlines()[-1].startswith("error: there is no policy")
    assert " msgspec" in done.stderr and " click" not in done.stderr
