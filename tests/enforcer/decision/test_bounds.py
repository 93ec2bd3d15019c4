"""`[limits]`, and the budgets in `status`."""

import json
import signal

import pytest

from tests.helpers.box import PERMIT_ALL, PYTHON, forbid
from tests.helpers.support import post, run

OVER = {
    "wall_time = 1": "import time; time.sleep(60)",
    'cpu_time = "1s"': "import os, signal, time\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
    "while os.fork(): time.sleep(0.6)\nwhile time.process_time() < 0.5: pass",
    'memory = "200MB"': "import os, time\nos.fork(), os.fork()\nheld = b'x' * 70_000_000\ntime.sleep(60)",
    "processes = 5": "import os, time\nos.fork(), os.fork(), os.fork()\ntime.sleep(60)",
}


@pytest.mark.parametrize("limit", OVER)
def test_a_run_that_is_over_a_limit_is_stopped_and_told_which(each_mode, limit):
    each_mode.config(f"[limits]\n{limit}\n")
    name = limit.split()[0]
    assert f"the limit `limits.{name}`" in each_mode.python(OVER[limit], status=137).stderr
    assert each_mode.rows("SELECT target FROM events WHERE action = 'limit:hit'") == [(name,)]


def test_a_run_that_has_been_stopped_is_still_held_to_its_limits(each_mode):
    each_mode.config('[limits]\ncpu_time = "2s"\n')
    agent = each_mode.start(PYTHON, "-c", "print(flush=True)\nwhile True: pass")
    agent.stdout.readline()
    agent.send_signal(signal.SIGSTOP)
    assert "`limits.cpu_time`" in agent.communicate(timeout=60)[1] and agent.returncode == 137


def test_a_run_at_its_limits_is_left_alone_and_shared_memory_counts_once(box):
    box.config('[limits]\nwall_time = "10m"\ncpu_time = 60\nmemory = "200 MiB"\nprocesses = 4\nfile_size = "1kB"\n')
    code = "import os, time\nheld = b'x' * 100_000_000\nos.fork(), os.fork()\ntime.sleep(1)\n"
    code += "open('a', 'w').write('x' * 1000)"
    assert "limit" not in box.python(code).stderr


@pytest.mark.parametrize("line", ["head -c 5000 big > a", 'python3 -c \'open("a", "w").write("x" * 5000)\''])
def test_a_file_cannot_outgrow_its_limit(each_mode, line):
    each_mode.config('[limits]\nfile_size = "4KiB"\n')
    each_mode.write("big", "x" * 9000)
    done = each_mode.sh(f"{line}; echo went on")
    assert "`limits.file_size` (4,096 bytes) was hit" in done.stderr and done.stdout == "went on\n"
    assert (each_mode.workspace / "a").stat().st_size <= 4096


@pytest.mark.parametrize("line", ["wall_time = 0", 'memory = "lots"', "processes = true", 'processes = "5"', "cpu = 1"])
def test_a_bad_limit_is_named(write, line):
    config = write("box.toml", f'name = "a"\nbox_dir = "/nowhere"\n[limits]\n{line}\n')
    assert f"`limits.{line.split()[0]}`" in run("run", "--config", config, "--dry-run", status=2).stderr


def test_status_shows_how_much_of_each_budget_is_used(serve):
    per_host = (
        'count_within(10m, Box::Action::"http:request"::request{input.host: context.input.host, verdict: "allow"})'
    )
    sent = 'sum_within(n, 1h, Box::Action::"http:request"::request{input.body_bytes: n, verdict: "allow"})'
    server = serve(
        PERMIT_ALL
        + forbid("per_host", "http:request", 'context.input.host != "free"', f"{per_host} >= 3")
        + forbid("bytes", "http:request", temporal=f"1000 < {sent}")
    )
    with server.client() as client:
        for host in ["a\x1b", "a\x1b", "a\x1b", "a\x1b", "b", "free"]:
            client.decide("http:request", post(host, body_bytes=10), session="s")
    shown = run("status", "--state", server.state).stdout
    assert "3 of 3" in shown and "50 of 1,000" in shown and "\x1b" not in shown
    server.stop()
    found = json.loads(run("status", "--state", server.state, "--format", "json").stdout)
    assert [(one["rule"], one["used"], one["comparison"], one["bound"]) for one in found["budgets"]] == [
        ("per_host", 3, ">=", 3),
        ("per_host", 1, ">=", 3),
        ("bytes", 50, ">", 1000),
    ]
    assert not found["serving"] and [(one["allowed"], one["denied"]) for one in found["sessions"]] == [(5, 1)]
