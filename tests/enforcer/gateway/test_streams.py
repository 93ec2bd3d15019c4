"""Replies and uploads as they come, WebSocket, and taints that arrive while a stream is open."""

import contextlib
import re
import signal
import threading
import time
from pathlib import Path
from socket import SHUT_WR, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET

import pytest
import websockets.sync.client
import websockets.sync.server
from websockets.exceptions import ConnectionClosed

from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.hosts import AUTHORITY, HOST, PUBLIC, Injected, exchanged, say
from tests.helpers.support import eventually, read, sql

TAINTED = 'formerly within 1d Box::Action::"fs:read"::response{ input.path like "*/customers/*" }'
ONE_ONLY = 'count_within(1h, Box::Action::"http:request"::request{ verdict: "allow" }) >= 1'


def taint(gateway, path="~/customers/a"):
    with gateway.server.client() as client:
        client.outcome(client.decide("fs:read", read(path)).request_id, {"result": "completed"})


def test_events_arrive_as_they_are_sent_and_the_reply_is_in_history_first(proxy, host):
    heard = threading.Semaphore(0)

    def events(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        for number in range(3):
            handler.wfile.write(b"data: %d\n" % number)
            assert heard.acquire(timeout=60)
        handler.close_connection = True

    gateway = proxy(PERMIT_ALL)
    connection = gateway.https(host(events))
    connection.request("GET", "/")
    reply = connection.getresponse()
    assert sql(gateway.server.state, "SELECT status FROM requests") == [{"status": 200}]
    for number in range(3):
        assert reply.readline() == b"data: %d\n" % number
        heard.release()
    assert reply.read() == b""


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_event_and_then_a_close_arrives_whole_fifty_times(proxy, host, is_chunked):
    event = b"data: " + b"x" * (2 << 20) + b"\n\n"

    def last_words(handler):
        rest = (
            b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(event), event)
            if is_chunked
            else b"\r\n" + event
        )
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n" + rest)
        handler.close_connection = True

    gateway, site = proxy(PERMIT_ALL), host(last_words)
    assert [gateway.fetch(site).body == event for _ in range(50)] == [True] * 50


def test_a_side_that_does_not_read_holds_the_other_back(proxy, host):
    piece, sent = bytes(1 << 20), []

    def flood(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        handler.connection.settimeout(2)
        sent.append(pushed(handler.connection))

    def pushed(connection):
        for count in range(1024):
            try:
                connection.sendall(piece)
            except TimeoutError:
                return count
        return 1024

    gateway, site = (
        proxy(PERMIT_ALL),
        host(lambda handler: flood(handler) if handler.command == "GET" else done.wait(), reads=False),
    )
    done = threading.Event()
    with gateway.tunnel(site) as down, gateway.tunnel(site) as up:
        down.sendall(f"GET / HTTP/1.1\r\nHost: {site.authority}\r\n\r\n".encode())
        up.sendall(f"PUT / HTTP/1.1\r\nHost: {site.authority}\r\nContent-Length: {1 << 30}\r\n\r\n".encode())
        up.settimeout(2)
        assert pushed(up) < 100
        assert eventually(lambda: sent)[0] < 100
    done.set()


def test_slow_and_abandoned_clients_hold_up_nobody_and_are_cleared_away(proxy, host):
    done = threading.Event()
    gateway, site = (
        proxy(PERMIT_ALL),
        host(lambda handler: done.wait() if handler.path == "/hang" else say(handler), reads=False),
    )
    assert gateway.fetch(site).status == 200
    descriptors = Path(f"/proc/{gateway.server.process.pid}/fd")
    before, head = len([*descriptors.iterdir()]), f"HTTP/1.1\r\nHost: {site.authority}\r\n"
    starts = [f"GET / {head}", f"GET /hang {head}\r\n", f"PUT /hang {head}Content-Length: 999999\r\n\r\na"]
    starts.append(f"PUT / {head}Transfer-Encoding: chunked\r\n\r\n5\r\na")
    with contextlib.ExitStack() as clients:
        for _ in range(40):
            clients.enter_context(gateway.connect()).sendall(b"CONN")
            for start in starts:
                clients.enter_context(gateway.tunnel(site)).sendall(start.encode())
        assert gateway.fetch(site).status == 200
        assert gateway.server.client().decide("fs:read", read("~/a")).allowed
    eventually(lambda: len([*descriptors.iterdir()]) <= before + 2)
    done.set()
    assert sql(gateway.server.state, "FROM requests WHERE outcome IS NULL") == []


@pytest.mark.parametrize("action", ["http:request", "net:connect"])
def test_an_upload_that_was_open_before_a_taint_goes_no_further(proxy, host, action):
    got, over = bytearray(), threading.Event()

    def store(handler):
        with contextlib.suppress(OSError):
            while data := handler.rfile.read1(65536):
                got.extend(data)
        over.set()

    policy = PERMIT_ALL + forbid("taint", action, temporal=TAINTED) + forbid("once", "http:request", temporal=ONE_ONLY)
    gateway, site = proxy(policy), host(store, reads=False)
    with gateway.tunnel(site) as tunnel, gateway.tunnel(site) as idle:
        tunnel.sendall(f"PUT / HTTP/1.1\r\nHost: {site.authority}\r\nContent-Length: 999999\r\n\r\nfirst".encode())
        eventually(lambda: got == b"first")
        taint(gateway, "~/harmless")
        tunnel.sendall(b" second")  # The budget that admitted it does not stop it.
        eventually(lambda: got == b"first second")
        taint(gateway)
        assert re.match(r"HTTP/1.1 403 .*\[policy: taint\]", exchanged(tunnel, " customer data"), re.DOTALL)
        assert "[policy: taint]" in exchanged(idle, f"GET /data HTTP/1.1\r\nHost: {site.authority}\r\n\r\n")
    assert over.wait(60)
    assert (got, len(site.seen)) == (b"first second", 1)
    query = "SELECT input ->> 'body_bytes' AS sent FROM events WHERE action = 'http:request' AND kind = 'response'"
    assert sql(gateway.server.state, query) == [{"sent": "12"}]
    assert sql(gateway.server.state, "FROM decisions WHERE cause = 'revoked' AND rules = ['taint']")


def test_a_client_that_expects_100_sends_nothing_that_is_denied(proxy, host):
    gateway, site = proxy(PERMIT_ALL + forbid("no", "http:request", 'context.input.path == "/no"')), host()
    head = f"HTTP/1.1\r\nHost: {site.authority}\r\nContent-Length: 100000\r\n"
    head += "Expect: 100-continue\r\nConnection: close\r\n\r\n"
    with gateway.tunnel(site) as denied, gateway.tunnel(site) as allowed:
        assert exchanged(denied, f"PUT /no {head}").startswith("HTTP/1.1 403")
        allowed.sendall(f"PUT /yes {head}".encode())
        assert allowed.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert exchanged(allowed, "a" * 100_000).endswith("ok")


SECRET = "a-secret-for-the-websocket"


@pytest.fixture
def chat():
    heard = []

    def converse(socket):
        with contextlib.suppress(ConnectionClosed):
            for message in socket:
                heard.append(message)
                token = socket.request.headers.get("Authorization", "")
                socket.send([token[:12], token[12:], "!"] if message == "token?" else message)

    with websockets.sync.server.serve(
        converse, "127.0.0.1", 0, ssl=AUTHORITY.context_for(HOST), max_size=None
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        server.name, server.port, server.heard = HOST, server.socket.getsockname()[1], heard
        yield server


def talking(gateway, chat, **headers):
    (connection := gateway.connect()).sendall(
        f"CONNECT {HOST}:{chat.port} HTTP/1.1\r\nProxy-Authorization: {gateway.credentials}\r\n\r\n".encode()
    )
    assert b" 200 " in connection.recv(999)
    options = {"sock": connection, "ssl": gateway.trust, "additional_headers": headers, "max_size": None}
    return websockets.sync.client.connect(f"wss://{HOST}:{chat.port}/chat", **options)


def test_a_websocket_carries_messages_both_ways_with_echoes_scrubbed(proxy, chat):
    gateway = proxy(
        PERMIT_ALL, f'[egress.a]\ndestinations = ["{HOST}:{chat.port}"]\nsecret.ref = "env://KEY"', KEY=SECRET
    )
    with talking(gateway, chat, Authorization=f"Bearer {gateway.variables['KEY']}") as socket:
        for message in ("", "héllo" * 100, bytes(range(256)) * 8192):
            socket.send(message)
            assert socket.recv(60) == message
        assert socket.ping().wait(60)
        socket.send("token?")
        assert socket.recv(60) == "Bearer [REDACTED]!"
    assert socket.close_code == 1000
    assert sql(gateway.server.state, "SELECT path, status FROM requests") == [{"path": "/chat", "status": 101}]


@pytest.mark.parametrize("change", ["taint", "policy"])
def test_a_websocket_is_no_way_round_a_later_taint_or_policy(proxy, chat, change):
    gateway = proxy(
        PERMIT_ALL
        + forbid("taint", "http:request", temporal=TAINTED)
        + forbid("once", "http:request", temporal=ONE_ONLY)
    )
    with talking(gateway, chat) as socket:
        for _ in range(2):
            socket.send("before")
            assert socket.recv(60) == "before"
            taint(gateway, "~/harmless")
        if change == "taint":
            taint(gateway)
        else:
            gateway.server.policy.write_text("")
            gateway.server.process.send_signal(signal.SIGHUP)
            eventually(lambda: gateway.server.said.count("is in force") == 2)
        socket.send("after")
        with pytest.raises(ConnectionClosed):
            socket.recv(60)
    assert chat.heard == ["before"] * 2
    causes = [
        row["cause"] for row in sql(gateway.server.state, "FROM decisions WHERE channel = 'network' ORDER BY seq")
    ]
    assert causes == ["permitted"] * 3 + ["revoked"]


LOCKOUTS = {
    "http:request": 'formerly within 1h Box::Action::"http:request"::request{ verdict: "deny" }',
    "net:connect": 'formerly within 1h Box::Action::"http:request"::request{ input.path like "/customers/*" }',
}


@pytest.mark.parametrize("action", LOCKOUTS)
def test_a_taint_from_another_request_ends_a_websocket(proxy, host, chat, action):
    private = forbid("private", "http:request", 'context.input.path like "/customers/*"')
    gateway = proxy(PERMIT_ALL + private + forbid("lockout", action, temporal=LOCKOUTS[action]))
    with talking(gateway, chat) as socket:
        assert gateway.fetch(host(), "/customers/a").status == 403
        socket.send("after")
        with pytest.raises(ConnectionClosed):
            socket.recv(60)
    assert chat.heard == []


def test_what_a_websockets_client_sent_before_closing_arrives_at_a_slow_host(proxy, host):
    sizes = []

    def slowly(handler):
        handler.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        size = 0
        with contextlib.suppress(OSError):
            while data := handler.rfile.read1(32768):
                size += len(data)
                handler.wfile.write(b"\x89\x00")
                time.sleep(0.005)
        sizes.append(size)

    gateway, site = proxy(PERMIT_ALL), host(slowly, secure=False)
    with gateway.connect() as connection:
        upgrade = f"Connection: Upgrade\r\nUpgrade: websocket\r\nProxy-Authorization: {gateway.credentials}\r\n"
        connection.sendall(f"GET {site.url}/ HTTP/1.1\r\nHost: {site.authority}\r\n{upgrade}\r\n".encode())
        assert b" 101 " in connection.recv(999)
        connection.sendall(bytes(2 << 20))
        connection.shutdown(SHUT_WR)
        assert eventually(lambda: sizes) == [2 << 20]


def test_a_connection_whose_upload_was_answered_early_is_not_used_again(gateway, host):
    class Narrow(Injected):
        async def dial(self, address, port):
            (connection := await super().dial(address, port)).setsockopt(SOL_SOCKET, SO_SNDBUF, 4096)
            return connection

    def early(handler):
        handler.rfile.peek(1)  # The upload has begun.
        say(handler, b"")
        assert answered.wait(60)
        rest.append(handler.rfile.read())

    rest, answered, site = [], threading.Event(), host(early, "a.example", secure=False, reads=False)
    site.socket.setsockopt(SOL_SOCKET, SO_RCVBUF, 4096)
    proxy = gateway(PERMIT_ALL, Narrow({site.name: [PUBLIC]}, site))
    head = f"HTTP/1.1\r\nHost: {site.authority}\r\nProxy-Authorization: {proxy.credentials}\r\n"
    with proxy.connect() as connection:
        # A spooled body of this size is sent as one piece, which does not fit.
        first = f"PUT {site.url}/ {head}Transfer-Encoding: chunked\r\n\r\n30000\r\n{'a' * 0x30000}\r\n0\r\n\r\n"
        connection.sendall(f"{first}GET {site.url}/second {head}\r\n".encode())
        assert connection.recv(999).startswith(b"HTTP/1.1 200")
        answered.set()
        connection.settimeout(10)
        assert connection.recv(999) == b""
    assert set(eventually(lambda: rest)[0]) == {ord("a")}
