"""A replay in parts, on processes and on a real Dask cluster."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.helpers.support import ENFORCER, eventually, post, run
from tests.helpers.workloads import WINDOWED, make_log

pytestmark = pytest.mark.fresh

_CLUSTER = """
import sys
from distributed import LocalCluster
if __name__ == "__main__":
    with LocalCluster(2, 1, host="127.0.0.1", dashboard_address=None, local_directory=sys.argv[1]) as cluster:
        print(cluster.scheduler_address, *(nanny.pid for nanny in cluster.workers.values()), flush=True)
        sys.stdin.read()
"""


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A live log of four sessions, and an import of seven, in which many events share each time."""
    folder = tmp_path_factory.mktemp("parts")
    (folder / "old.dw").write_text(WINDOWED)
    (folder / "new.dw").write_text(WINDOWED.replace(">= 50", ">= 45"))
    make_log(folder / "state", folder / "old.dw", 16_000)
    posts = ({"time": n // 100, "session": str(n % 7), "action": "http:request", "input": post()} for n in range(2100))
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, posts)))
    run("import", "--state", folder / "state", folder / "t.jsonl")
    return ["replay", folder / "new.dw", "--state", folder / "state", "--format", "json"]


@pytest.mark.parametrize("more", [[], ["--per-session"], ["--per-session", "--against", "old.dw"]], ids=str)
def test_jobs_give_what_one_process_does(history, more):
    alone, shared = (run(*history, *more, "--jobs", jobs, cwd=history[1].parent).stdout for jobs in (1, 3))
    assert len(json.loads(alone)["verdicts"]) > 10
    assert shared == alone


def test_a_cluster_does_too_and_survives_the_loss_of_a_worker(history, tmp_path):
    expected, shared = run(*history, "--per-session").stdout, tmp_path / "shared"
    shared.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _CLUSTER, tmp_path], **pipes) as cluster:
        address, *workers = cluster.stdout.readline().split()
        arguments = [*map(str, history), "--per-session", "--scheduler", address, "--shared", str(shared)]

        def busy_worker():
            """One that has a part's file open. It is stopped before that is made sure of."""
            for pid in map(int, workers):
                os.kill(pid, signal.SIGSTOP)
                files = subprocess.run(["ls", "-l", f"/proc/{pid}/fd"], capture_output=True, text=True).stdout
                if any(f"{shared}/replay-" in line and "/tmp" in line[-13:] for line in files.splitlines()):
                    return pid
                os.kill(pid, signal.SIGCONT)
            return None

        assert run(*arguments).stdout == expected
        with subprocess.Popen([ENFORCER, *arguments], **pipes) as replay:
            os.kill(eventually(busy_worker), signal.SIGKILL)
            assert replay.communicate(timeout=120)[0] == expected
    assert not [*shared.iterdir()]
