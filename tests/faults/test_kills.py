"""`kill -9` and SIGTERM, whatever `serve` is doing."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import duckdb
import psutil
import pytest

from enforcer import Client
from enforcer.ipc import admin_requests
from enforcer.ipc.admin_client import send
from ingest.errors import StateError
from ingest.log import journal
from ingest.log.drain import drain
from ingest.log.reader import history, last_seq
from ingest.log.recorder import Recorder
from ingest.log.row import unpack
from tests.helpers.admin import answer_next, awaited
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.hosts import TOKEN
from tests.helpers.load import HTTP, POLICY, ROUNDS, SEED, Load, audit, connected, drainer
from tests.helpers.support import eventually, post, run, sql

pytestmark = pytest.mark.fresh


def has_open(process, name):
    with suppress(psutil.Error):
        return any(name in file.path for file in process.open_files())


def caught(condition):
    """As `eventually`, for a state that lasts a few milliseconds."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def starting(server, chance):
    caught(lambda: has_open(psutil.Process(server.process.pid), "serve.lock"))
    time.sleep(chance.random() / 5)


def deciding(server, chance):
    server.ready()
    time.sleep(chance.random() / 2)


def reloading(server, chance):
    server.ready().process.send_signal(signal.SIGHUP)
    time.sleep(chance.random() / 5)


def draining(server, chance):
    """The process that drains is killed too, as by the end of a container, or else it is left to notice."""
    child = drainer(server.ready())
    pattern = chance.choice((None, "events.duckdb.wal", "events.duckdb", "journal.*"))

    def written(pattern):
        with suppress(FileNotFoundError, ValueError):
            return pattern and (oldest := min(server.state.glob(pattern)), oldest.stat().st_mtime_ns)

    before, log = written(pattern), written("events.duckdb")
    caught(lambda: has_open(child, "events.duckdb") or written("events.duckdb") != log)
    # As it opens the log, commits, makes a checkpoint, or trims the journal.
    caught(lambda: not pattern or written(pattern) != before or (pattern[0] == "e" and not has_open(child, "duckdb")))
    time.sleep(chance.random() ** 3 / 50)
    assert child.is_running()
    if chance.random() < 0.7:
        child.kill()


def test_no_kill_loses_or_doubles_an_event_or_restores_a_budget(serve, tmp_path):
    chance = random.Random(SEED)
    with Load(tmp_path / "state") as load:
        for moment in (starting, draining, deciding, reloading, draining) * ROUNDS:
            server = serve(POLICY, *["--sync"] * (chance.random() < 0.3), wait=False)
            moment(server, chance)
            assert server.process.poll() is None, server.said
            server.kill()
        server = serve(POLICY)
        load.goes_on()
        server.stop()
    load.audit()
    with duckdb.connect(server.state / "events.duckdb", read_only=True) as log:
        assert not journal.snapshot(server.state, last_seq(log))
    assert {path.name.partition(".0")[0] for path in server.state.iterdir()} == {
        *("events.duckdb", "journal", "serve.lock")
    }


def stop(server):
    server.stop()
    assert server.said.endswith("enforcer: stopped\n")


def test_sigterm_ends_a_start_that_waits_for_the_log(serve, tmp_path):
    Recorder(tmp_path / "state", print).close()
    with duckdb.connect(tmp_path / "state/events.duckdb"):
        server = serve(POLICY, wait=False)
        eventually(lambda: "waiting: another process holds" in server.said)
        stop(server)


@pytest.fixture
def long_history(serve):
    """A state directory that takes a while to rebuild from, and to prune."""
    server = serve(POLICY)
    server.client().decide("http:request", post())
    server.kill()
    row, recorder = unpack(journal.snapshot(server.state)[-1][1]), Recorder(server.state, print)
    for _ in range(40_000):
        row.time_ns += 1
        recorder.append(row)
    recorder.close()
    while drain(server.state, 0)[1] and drain(server.state, 30_000)[1]:
        pass
    return server.state, row.time_ns - 39_000


def reading(server, loads):
    """Until it has the log open for that policy, unless the moment has been missed."""
    process = psutil.Process(server.process.pid)
    caught(lambda: has_open(process, "events.duckdb") or server.said.count("is in force") == loads)


def test_sigterm_ends_a_rebuild_a_reload_and_a_prune_and_the_log_is_whole(serve, long_history):
    (state, early), chance = long_history, random.Random(SEED)
    for turn in range(1 + ROUNDS // 8):
        server = serve(POLICY, wait=False)
        reading(server, 1)
        time.sleep(chance.random() / 5 * bool(turn))
        stop(server)

        server = serve(PERMIT_ALL)
        server.policy.write_text(POLICY)
        server.process.send_signal(signal.SIGHUP)
        reading(server, 2)
        stop(server)

        server = serve(PERMIT_ALL)
        with ThreadPoolExecutor() as pool, suppress(StateError):
            pruning = pool.submit(send, state, admin_requests.Prune(early + turn, True), admin_requests.Done)
            caught(lambda: pruning.done() or any(path.is_dir() for path in state.iterdir()))  # noqa: B023
            stop(server)
            pruning.result()
    (state / "events.duckdb.draft-left").mkdir()
    Recorder(state, print).close()
    assert not any(path.is_dir() for path in state.iterdir())
    run("verify", "--state", state)
    with history(state) as connection:
        assert (
            connection.execute("SELECT count(*) FROM log WHERE time_ns >= ?", [early + ROUNDS]).fetchone()[0] > 38_000
        )


def test_sigterm_with_streams_open_and_requests_held_ends_each_and_records_it(proxy, host):
    ended = threading.Event()

    def stream(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
        ended.wait(60)

    site = host(stream)
    gateway = proxy(POLICY + "@ask " + forbid("ask", "http:request", 'context.input.host == "ask"'), "", *HTTP)
    server, tunnel = gateway.server, gateway.https(site)
    tunnel.request("GET", "/stream")
    reply = tunnel.getresponse()
    assert reply.readline() == b"data: 1\n"
    idle = [connected(server.state), connected(server.state, "desk.sock"), gateway.connect(), gateway.tunnel(site)]
    with ThreadPoolExecutor() as pool:
        clients = server.client(), Client(url=server.url, token=TOKEN)
        held = [pool.submit(client.decide, "http:request", post("ask", path="/held")) for client in clients]
        awaited(server.state, 2)
        assert server.client().decide_tool("search", {})
        child = drainer(server)
        stop(server)
    ended.set()
    assert all("`enforcer serve` is stopping" in decision.result().reason for decision in held)
    assert not child.is_running() and not [*server.state.glob("*.sock")] and idle[0].recv(1) == b""
    query = """SELECT action, count(*) FILTER (verdict = 'allow'), count(*) FILTER (kind <> 'request') FROM log
        WHERE action IN ('http:request', 'tool:call') GROUP BY ALL ORDER BY ALL"""
    with duckdb.connect(server.state / "events.duckdb", read_only=True) as log:
        assert log.execute(query).fetchall() == [("http:request", 1, 1), ("tool:call", 1, 1)]
    reply.close()


def test_a_request_that_was_waiting_at_a_kill_is_withdrawn_once_at_the_next_start(serve):
    policy = PERMIT_ALL + "@ask " + forbid("ask", "http:request")
    server = serve(policy)
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(server.client().decide, "http:request", post(path="/answered"))]
        answer_next(server.state)
        asked.append(pool.submit(server.client().decide, "http:request", post(path="/reloaded")))
        awaited(server.state)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.said.count("is in force") == 2)
        asked.append(pool.submit(server.client().decide, "http:request", post(path="/last")))
        awaited(server.state, 2)
        server.kill()
    assert [decision.result().allowed for decision in asked] == [True, False, False]
    serve(PERMIT_ALL).kill()
    recorder = Recorder(server.state, print)
    recorder.close()
    assert not recorder.left_waiting
    assert sql(server.state, "SELECT input ->> 'path' AS path, cause FROM holds ORDER BY seq") == [
        {"path": "/answered", "cause": "permitted"},
        {"path": "/reloaded", "cause": "withdrawn"},
        {"path": "/last", "cause": "withdrawn"},
    ]
    audit(server.state)
