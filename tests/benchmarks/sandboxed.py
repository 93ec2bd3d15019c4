"""Work under `enforcer run`, against the same work with no sandbox."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.measure import Result, in_turn, resident_peak, seconds
from tests.helpers.box import PREFIXES
from tests.helpers.support import ENFORCER, ROOT, SHARED, sql

POLICY = """
permit (principal, action, resource);
forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.path like "*/.env" };
forbid (principal, action == Box::Action::"net:connect", resource)
when temporal { formerly within 1d Box::Action::"fs:read"::response{ input.path like "*/customers/*" } };
"""


def project(folder, name, workspace=None):
    """The `run` command for a workspace, that workspace, and its state directory."""
    (base := folder / name).mkdir()
    (workspace := workspace or base / "project").mkdir(exist_ok=True)
    (base / "policy.dw").write_text(POLICY)
    reads = [prefix for prefix in PREFIXES if not Path(prefix).is_relative_to(workspace)]
    reads += [str(SHARED.resolve())] if SHARED.exists() else []  # The compiler's tests read it.
    (base / "box.toml").write_text(
        f'name = "bench"\nbox_dir = "{base}/state"\npolicy = "policy.dw"\nagent.filesystem.read = {reads}\n'
    )
    return [ENFORCER, "run", "--config", str(base / "box.toml"), "--"], workspace, base / "state"


_ALIAS = """
import subprocess, sys, time
for line in sys.stdin:
    started = time.perf_counter()
    subprocess.run(["bash", "-c", line], check=True, stdout=subprocess.DEVNULL)
    print(time.perf_counter() - started, flush=True)
"""


def alias(folder):
    run, workspace, _ = project(folder, "alias")
    command = [*run[:2], "--mediation", "brokered", *run[2:], sys.executable, "-c", _ALIAS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, cwd=workspace, **pipes) as agent:

        def ours(line):
            print(line, file=agent.stdin, flush=True)
            return float(agent.stdout.readline())

        def peer():
            return seconds(lambda: subprocess.run([sys.executable, "-c", "pass"], check=True))

        for line, target in (("true", 3), ("ls | wc -l", None), ("git --version", None)):
            times = (
                1e3 * statistics.median(column)
                for column in zip(*((ours(line), peer()) for _ in range(40)), strict=True)
            )
            yield Result(f"A brokered `bash -c '{line}'` against `python -c pass`", *times, "ms", at_most=target)


@contextlib.contextmanager
def _shell(prefix, workspace):
    """Gives a function that runs a line in a shell that is up already, and the shell's process."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    bare = {"PATH": "/usr/bin:/bin", "HOME": os.path.expanduser("~")}
    with subprocess.Popen([*prefix, "bash"], cwd=workspace, text=True, env=bare, **streams) as shell:

        def do(line):
            shell.stdin.write(f"{line} </dev/null; echo status $?\n")
            shell.stdin.flush()
            *printed, status = _until_status(shell.stdout)
            assert status == "status 0\n", (line, printed, status)
            return printed

        do("true")
        yield do, shell


def _until_status(lines):
    for line in lines:
        yield line
        if line.startswith("status "):
            return


def _compared(run, workspace, rounds, line):
    with _shell(run, workspace) as (inside, _), _shell([], workspace) as (outside, _):
        untimed = [re.sub(r" in [\d.]+s", "", "".join(do(line))) for do in (inside, outside)]
        assert untimed[0] == untimed[1], untimed
        return [
            1e3 * best
            for best in in_turn(rounds, *(lambda do=do: seconds(lambda: do(line)) for do in (inside, outside)))
        ]


def work(folder):
    run, workspace, state = project(folder, "work")
    sources = sorted(ROOT.glob("[cir]*/*.py"))
    for number in range(2000):
        (path := workspace / f"package{number % 40}" / f"module{number}.py").parent.mkdir(exist_ok=True)
        path.write_text(sources[number % len(sources)].read_text())
        os.utime(path, (1e9, 1e9))  # Git reads again any file that is as new as its index.
    script = "git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm all"
    subprocess.run(script, shell=True, cwd=workspace, check=True)
    yield Result("`git status`, 2,000 files", *_compared(run, workspace, 30, "git status"), "ms", at_most=2)
    grep = "grep -r --exclude-dir=.git -c 'def near_miss' . | sort | cksum"
    yield Result("`grep -r`, 2,000 files", *_compared(run, workspace, 10, grep), "ms", at_most=25)
    logged = sql(state, "SELECT count(*) AS n FROM files WHERE path LIKE '%.py' AND result = 'descriptor_issued'")
    assert logged == [{"n": 11 * 2000}]
    run, workspace, _ = project(folder, "tests", ROOT)
    tests = f"{sys.executable} -B -m pytest -q -p no:cacheprovider tests/compiler"
    yield Result("This project's compiler tests", *_compared(run, workspace, 5, tests), "ms", at_most=1.3)


def opens(folder):
    run, workspace, _ = project(folder, "opens")
    for number in range(1000):
        (workspace / str(number)).touch()
    loop = f"{sys.executable} -c 'import os; [os.close(os.open(str(n %% 1000), 0)) for n in range(%d)]'"
    with _shell(run, workspace) as (inside, supervisor):
        inside(loop % 10_000)
        early = resident_peak(supervisor.pid)
        inside(loop % 990_000)
        yield Result(
            "The supervisor's peak memory, 1,000,000 decided opens against 10,000",
            resident_peak(supervisor.pid),
            early,
            "MB",
            at_most=1.1,
        )
