"""One agent's slowest decision, against the time of a long job that another agent has given the same `serve`."""

import json
import multiprocessing
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.benchmarks.measure import Result, peak_with_workers, seconds
from tests.benchmarks.protecting import TABLE, records
from tests.helpers import mcp_mock
from tests.helpers.mcp_mock import Talk, request
from tests.helpers.serving import TAINT
from tests.helpers.support import ENFORCER, Server, read

_SCAN = 'forbid (principal, action == Box::Action::"fs:read", resource) when { Scan::Bad(context.input.path) };'
_PROVIDER = 'import time\ndef bad(path):\n    time.sleep(3 if path == "/slow" else 0)\n    return False\n'
_DECLARED = {
    "argumentTypes": [{"paramType": "string"}],
    "outputType": {"paramType": "bool"},
    "implementation": {"kind": "python", "callable": "scan:bad"},
}


@contextmanager
def _serving(folder, policy=TAINT, *arguments, tables=""):
    folder.mkdir(exist_ok=True)
    (folder / "policy.dw").write_text(policy)
    (folder / "box.toml").write_text(f'box_dir = "{folder}/state"\n{tables}')
    server = Server(folder / "policy.dw", folder / "state", *arguments, config=folder / "box.toml").ready()
    try:
        yield server
    finally:
        server.stop()


def _keep_asking(server, pipe):
    with server.client() as client:
        assert client.decide("fs:read", read("/first"))
        time.sleep(2)  # The drain loads its libraries with its first batch.
        pipe.send("ready")
        slowest = 0
        while not pipe.poll(0.001):
            started = time.perf_counter()
            assert client.decide("fs:read", read("/other"), session="other")
            slowest = max(slowest, time.perf_counter() - started)
    pipe.send(slowest)


def _beside(server, job):
    """In milliseconds. The other agent has a process of its own, and asks every millisecond."""
    ours, its_end = multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(target=_keep_asking, args=(server, its_end))
    other.start()
    its_end.close()
    try:
        ours.recv()
        took = seconds(job)
        ours.send("stop")
        return 1e3 * ours.recv(), 1e3 * took
    finally:
        other.kill()
        other.join()


def _large_result(folder):
    with _serving(folder, tables=TABLE.format("mcp:crm")) as server:
        (folder / "records").write_bytes(text := records(30, 10**6))
        command = [ENFORCER, "mcp", "--name", "crm", "--state", server.state, "--", *mcp_mock.SERVER]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as broker:
            talk, replies = Talk(broker), []
            assert talk.call("do", what="ready") == "ready"

            def job():
                talk.send(request(1, "tools/call", name="do", arguments={"what": f"read {folder}/records"}))
                replies.append(broker.stdout.readline())

            times = _beside(server, job)
            assert replies[0].count("PATIENT_") == 2 * text.count(b"\n") and "Patient" not in replies[0]
            peak = peak_with_workers(server.process.pid)
    yield Result("A decision beside a 30 MB MCP result of new values under `[protect]`", *times, "ms", faster=50)
    yield Result("The peak memory of `serve` and its workers, against that result", peak, len(text) / 2**20, "MB")


def _slow_provider(folder):
    folder.mkdir()
    (folder / "scan.py").write_text(_PROVIDER)
    (folder / "providers.json").write_text(json.dumps({"availableProviders": {"Scan::Bad": _DECLARED}}))
    with _serving(folder, TAINT + _SCAN, "--providers", folder / "providers.json") as server, server.client() as client:

        def job():
            assert client.decide("fs:read", read("/slow"))

        times = _beside(server, job)
    yield Result("A decision that calls a provider, beside a call that sleeps for 3 s", *times, "ms", faster=50)


def _hook_job(server, answer, event, tool, arguments, **more):
    payload = {"hook_event_name": event, "tool_name": tool, "tool_input": arguments, "cwd": str(server.state.parent)}
    line = b"hook claude-code\0\0\0%b\n" % json.dumps(payload | more).encode()

    def job():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(server.state / "serve.sock"))
            connection.sendall(line)
            assert (found := connection.makefile("rb").readline().lstrip()).startswith(answer), found

    return job


def _hooks(folder):
    rows = [json.loads(line) for line in records(12, 10**6).splitlines()]
    line = "echo " + " ".join(f'"word {number}"' for number in range(8000))
    with _serving(folder) as server:
        _hook_job(server, b"allow", "PreToolUse", "Bash", {"command": "true"})()
        job = _hook_job(server, b"allow", "PostToolUse", "mcp__crm__list", {}, tool_response=rows)
        yield Result("A decision beside a hook's payload of 12 MB", *_beside(server, job), "ms", faster=10)
        job = _hook_job(server, b"allow", "PreToolUse", "Bash", {"command": line})
        yield Result("A decision beside a shell line of 8,000 words", *_beside(server, job), "ms", faster=10)


def isolation(folder):
    yield from _large_result(folder / "large-result")
    yield from _slow_provider(folder / "slow-provider")
    yield from _hooks(folder / "hooks")
