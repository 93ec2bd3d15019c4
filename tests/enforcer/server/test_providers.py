"""Providers in `serve`. Each test makes one wait for a file, so that none depends on how fast anything is."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from enforcer import Client
from enforcer.base.paths import SOCKET
from enforcer.ipc import link
from enforcer.ipc.messages import VERSION, Attach, Decide, SandboxRequest
from enforcer.server.pulse import pulse
from enforcer.server.unix_address import private_listener
from tests.helpers.admin import answer, awaited
from tests.helpers.box import forbid
from tests.helpers.serving import ALL, BUDGET, workers_of
from tests.helpers.support import assert_replays, eventually, post, read, run, sql

CODE = """
import os, pathlib, re, sqlite3, time
HERE = pathlib.Path(__file__).parent
OF_ONE_THREAD = sqlite3.connect(":memory:")
def bad(path):
    OF_ONE_THREAD.execute("SELECT 1")
    if path.startswith("/wait"):
        (HERE / "begun").write_text(str(os.getpid()))
        while not (HERE / "go").exists():
            time.sleep(0.01)
    elif path == "/spin":
        (HERE / "begun").write_text(str(os.getpid()))
        re.match("(a+)+b", "a" * 99)
    elif path == "/exit":
        os._exit(7)
    return (HERE / "bad").exists()
"""
ATTACH = Attach(VERSION, "s", None, None)
SCAN = forbid("scan", "http:request", "Scan::Bad(context.input.path)")


@pytest.fixture
def scanning(serve, write):
    def start(policy, seconds=200):
        made = {"kind": "python", "callable": "scan:bad", "timeoutSeconds": seconds}
        declared = {"argumentTypes": [{"paramType": "string"}], "outputType": {"paramType": "bool"}}
        write("scan.py", CODE)
        text = json.dumps({"availableProviders": {"Scan::Bad": declared | {"implementation": made}}})
        return serve(policy, "--providers", write("providers.json", text))

    return start


@pytest.fixture
def pool(tmp_path):
    with ThreadPoolExecutor() as threads:
        yield threads
        (tmp_path / "go").touch()


def begun(tmp_path):
    """The id of the process in which the provider has begun."""
    return int(eventually(lambda: (tmp_path / "begun").exists() and (tmp_path / "begun").read_text()))


def are_idle(pids):
    return all(psutil.Process(pid).status() == psutil.STATUS_SLEEPING for pid in pids)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_others_are_decided_while_a_provider_waits_and_it_is_then_judged_on_what_they_did(scanning, pool, tmp_path):
    server = scanning(BUDGET + SCAN)
    slow = pool.submit(server.client().decide, "http:request", post(path="/wait"))
    begun(tmp_path)
    assert all(server.client().decide("http:request", post()) for _ in range(3)) and not slow.done()
    (tmp_path / "go").touch()
    assert slow.result(60).rules == ("slack",)
    server.stop()
    provided = sql(server.state, "SELECT extra -> 'provided' AS found FROM logs WHERE kind = 'request'")
    assert [[*row["found"].values()] for row in provided] == [[False]] * 4
    assert_replays(server.state)


def test_a_provider_that_never_returns_or_that_exits_denies_and_is_replaced(scanning, tmp_path):
    server = scanning(ALL + SCAN, seconds=1)
    client = server.client()
    assert "did not finish within 1 seconds" in client.decide("http:request", post(path="/spin")).reason
    eventually(lambda: has_ended(begun(tmp_path)))
    assert "ended with status 7" in client.decide("http:request", post(path="/exit")).reason
    assert client.decide("http:request", post())


def test_a_provider_that_hogs_the_interpreter_holds_up_no_other_call_and_dies_with_serve(scanning, pool, tmp_path):
    server = scanning(ALL + SCAN)
    eventually(lambda: server.client().decide("http:request", post()) and are_idle(workers_of(server.process.pid)))
    pool.submit(server.client().decide, "http:request", post(path="/spin"))
    worker = begun(tmp_path)
    assert worker in workers_of(server.process.pid)
    assert server.client().decide("http:request", post())
    server.kill()
    eventually(lambda: has_ended(worker))


def test_more_calls_than_processes_take_turns(scanning, pool, tmp_path):
    server = scanning(ALL + SCAN)
    with ThreadPoolExecutor(12) as threads:
        asked = [threads.submit(server.client().decide, "http:request", post(path="/wait")) for _ in range(12)]
        try:
            eventually(lambda: len(workers_of(server.process.pid)) == 8)
        finally:
            (tmp_path / "go").touch()
    assert all(one.result() for one in asked) and len(workers_of(server.process.pid)) == 8


def test_serve_stops_while_a_provider_waits_and_logs_the_denial(scanning, pool, tmp_path):
    server = scanning(ALL + SCAN)
    slow = pool.submit(server.client().decide, "http:request", post(path="/wait"))
    worker = begun(tmp_path)
    server.stop()
    assert not slow.result(60) and has_ended(worker)
    assert "is stopping" in sql(server.state, "SELECT reason FROM decisions")[0]["reason"]


def test_a_rule_that_comes_while_a_provider_waits_applies(scanning, pool, tmp_path, write):
    server = scanning(ALL + SCAN)
    slow = pool.submit(server.client().decide, "http:request", post(path="/wait"))
    old = begun(tmp_path)
    write("policy.dw", ALL + SCAN + forbid("new", "http:request", "!Scan::Bad(context.input.host)"))
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.said.count("is in force") == 2)
    (tmp_path / "go").touch()
    assert slow.result(60).rules == ("new",)
    eventually(lambda: has_ended(old))


def test_a_provider_is_asked_again_after_an_approval(scanning, pool, tmp_path):
    server = scanning(ALL + SCAN + "@ask " + forbid("person", "http:request"))
    for verdict in ("allow", "deny"):
        asked = pool.submit(server.client().decide, "http:request", post())
        (request,) = awaited(server.state)
        if verdict == "deny":
            (tmp_path / "bad").touch()
        assert answer(server.state, request).verdict == asked.result(60).verdict == verdict


def test_a_tool_calls_requests_are_decided_together_once_their_providers_have_answered(scanning, pool, tmp_path):
    server = scanning(ALL + forbid("scan", "fs:read", "Scan::Bad(context.input.path)"))
    line = {"command": "cat /first /wait"}
    slow = pool.submit(server.client().decide_tool, "Bash", line, harness="claude-code", cwd=str(tmp_path))
    begun(tmp_path)
    assert server.client().decide("fs:read", read("/other"))
    (tmp_path / "go").touch()
    assert slow.result(60)
    rows = sql(server.state, "SELECT target FROM decisions WHERE action = 'fs:read' ORDER BY seq")
    assert [row["target"] for row in rows] == ["/other", "/first", "/wait"]


def test_a_run_and_a_client_wait_for_a_provider_past_their_time_outs(scanning, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_ANSWER_SECONDS", 3)
    monkeypatch.setattr(link, "_PULSE_SECONDS", 0)
    server = scanning(ALL + SCAN)
    run = link.Link(server.state, "s")
    with run.socket:
        assert not msgspec.json.decode(run.exchange(ATTACH))["error"]
        step = SandboxRequest("http:request", post(path="/wait"), None)
        slow = pool.submit(run.send, Decide([step], "native", False, True))
        also = pool.submit(Client(server.state, timeout=3).decide, "http:request", post(path="/wait"))
        time.sleep(3.5)
        (tmp_path / "go").touch()
        assert slow.result(60).allowed and also.result(60)


def test_a_run_waits_for_a_silent_serve_only_while_that_computes(tmp_path, pool, monkeypatch):
    monkeypatch.setattr(link, "_ANSWER_SECONDS", 2)
    monkeypatch.setattr(link, "_PULSE_SECONDS", 1.9)
    with private_listener(tmp_path, SOCKET) as listener, pulse(tmp_path):
        listener.listen()
        os.utime(tmp_path / SOCKET, (0, 0))
        run = link.Link(tmp_path, "s")
        with run.socket:
            asked, until = pool.submit(run.exchange, ATTACH), time.monotonic() + 2.3
            while time.monotonic() < until:
                pass
            assert not asked.done()
            with pytest.raises(link.Lost, match="has not answered"):
                asked.result(60)


def test_a_kept_connection_is_cut_by_a_reload_only_if_a_providers_code_has_changed(proxy, host, write):
    made = {"kind": "python", "callable": "listed:bad"}
    declared = {"argumentTypes": [{"paramType": "string"}], "outputType": {"paramType": "bool"}, "implementation": made}
    write("listed.py", "bad = lambda host: False")
    providers = write("providers.json", json.dumps({"availableProviders": {"Scan::Bad": declared}}))
    gateway = proxy(
        ALL + forbid("listed", "net:connect", "Scan::Bad(context.input.host)"), "", "--providers", providers
    )
    connection = gateway.https(host())

    def status_after_reload():
        run("reload", "--state", gateway.server.state)
        connection.request("GET", "/")
        (reply := connection.getresponse()).read()
        return reply.status

    assert [status_after_reload(), status_after_reload()] == [200, 200]
    write("listed.py", "bad = lambda host: True")
    assert status_after_reload() == 403


def test_reload_prints_the_error_of_a_bad_policy_and_the_old_one_stays(serve, write):
    server = serve(ALL)
    write("policy.dw", "permit (")
    said = run("reload", "--state", server.state, status=2).stderr
    assert "the old one stays in force" in said and "policy.dw:1" in said
    assert server.client().decide("fs:read", read("/a"))
    server.stop()
    assert "no `enforcer serve` is running" in run("reload", "--state", server.state).stderr
