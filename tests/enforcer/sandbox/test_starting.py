"""A run that starts its own `serve`."""

import os
import subprocess
from pathlib import Path

import pytest

from ingest.log.state import LOCK, POLICY_CACHE, QUERY_CACHE, take_lock
from tests.helpers.box import PERMIT_ALL, forbid, processes_in
from tests.helpers.support import eventually

pytestmark = pytest.mark.fresh

READ_SECRET = 'formerly within 1d Box::Action::"fs:read"::response{ input.path like "*/secret" }'


def wait_for_serve_to_end(box):
    os.close(take_lock(box.state, lambda: True))


def test_a_second_start_remembers_the_history_without_duckdb_or_cedar(box):
    box.policy(PERMIT_ALL + forbid("tainted", "fs:write", "true", READ_SECRET))
    box.write("secret")
    box.sh("echo > before && cat secret")
    wait_for_serve_to_end(box)

    agent = box.start("sh", "-c", "echo up; read _; echo > after", stdin=subprocess.PIPE)
    assert agent.stdout.readline() == "up\n"
    serve = Path("/proc", (box.state / LOCK).read_text().strip())
    libraries, title = (serve / "maps").read_text(), (serve / "cmdline").read_text()
    assert "tainted" in agent.communicate("\n")[1] and not (box.workspace / "after").exists()
    assert "uvloop" in libraries and "_duckdb" not in libraries and "cedarpy" not in libraries
    assert title.startswith("enforcer serve") and "echo" not in title

    wait_for_serve_to_end(box)
    for name in (POLICY_CACHE, QUERY_CACHE):
        (box.state / name).write_bytes((box.state / name).read_bytes()[:-9])
    assert "tainted" in box.sh("echo > after", status=1).stderr


def test_a_run_that_is_refused_leaves_no_state_and_no_process(box):
    assert "not on the PATH" in box.run("no-such-program", status=2).stderr
    eventually(lambda: not processes_in(box.base))
    assert not box.state.exists()
