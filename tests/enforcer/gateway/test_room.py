"""Large messages that are held whole share a limit, and give their room back however they end."""

import asyncio
import contextlib
import http.client
import json
import select
import socket
import threading

import pytest

from enforcer.config.shape import read_egress
from enforcer.tokenise.worker import TokenWorker
from tests.helpers import mcp_mock
from tests.helpers.box import PERMIT_ALL
from tests.helpers.hosts import PUBLIC, Injected, say
from tests.helpers.support import eventually, read

MIB = 1 << 20
FULL = "the large messages that are being held exceed"
CALL = json.dumps(mcp_mock.request(1, "tools/call", name="do", arguments={}))
TABLES = {
    "mcp": '[mcp.far]\ntype = "http"\ndestinations = ["a.example"]\n',
    "protect": '[protect.p]\nfrom = ["a.example"]\ndetect = ["email"]\nresolve.EMAIL = ["a.example"]\n',
}


def answer(handler):
    message = json.loads(handler.body)
    is_list = message["method"] == "tools/list"
    padding = "a" * int(handler.headers["Reply-Size"])
    result = {"tools": mcp_mock.TOOLS} if is_list else {"content": []}
    reply = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result | {"padding": padding}}).encode()
    type_ = handler.headers["Accept"]
    body = reply if "json" in type_ else b"data: %b\n\n" % reply
    stays_open = "Stay-Open" in handler.headers and not is_list
    say(handler, body, Content_Type=type_, Content_Length=len(body) + stays_open)
    if stays_open:
        handler.server.done.wait()


@pytest.fixture(params=TABLES)
def route(request, gateway, host, write, tmp_path):
    site = host(answer, "a.example")
    egress = read_egress(str(write("box.toml", TABLES[request.param].replace(site.name, site.authority))))
    proxy = gateway(PERMIT_ALL, Injected({site.name: [PUBLIC]}, site), servers=egress.servers)
    proxy.shared.protection = TokenWorker(egress.protect, tmp_path) if egress.protect else None
    site.done = threading.Event()
    yield proxy, site
    site.done.set()
    if proxy.shared.protection:
        asyncio.run_coroutine_threadsafe(proxy.shared.protection.close(), proxy.loop).result(60)


def test_an_idle_stream_keeps_no_room_for_an_event_that_has_passed(route):
    proxy, site = route
    with contextlib.closing(proxy.https(site)) as connection:
        connection.request("POST", "/", CALL, {"Accept": "text/event-stream", "Reply-Size": MIB, "Stay-Open": "1"})
        reply = connection.getresponse()
        assert any(len(line) > MIB for line in reply)
        eventually(lambda: proxy.shared.budget.used == 0)


@pytest.mark.parametrize("type_", ["application/json", "text/event-stream"])
def test_a_full_gateway_refuses_only_large_messages(route, type_):
    def post(asked=0, answered=0):
        """Whether the whole reply came, its status, and whether it says that there is no room."""
        connection = proxy.https(site)
        with contextlib.closing(connection):
            connection.request("POST", "/", CALL.ljust(asked), {"Accept": type_, "Reply-Size": answered})
            reply, text = connection.getresponse(), b""
            with contextlib.suppress(OSError, http.client.IncompleteRead):
                text = reply.read()
        return b'"padding"' in text, reply.status, FULL.encode() in text

    proxy, site = route
    (room := proxy.shared.budget).size = 3 * MIB
    assert post(MIB, MIB // 2) == (True, 200, False)
    eventually(lambda: room.used == 0)
    with proxy.tunnel(site) as stalled:
        stalled.sendall(f"POST / HTTP/1.1\r\nHost: {site.authority}\r\nContent-Length: {9 * MIB}\r\n\r\n".encode())
        stalled.sendall(bytes(3 * MIB))
        eventually(lambda: room.used == room.size)
        assert post() == (True, 200, False)
        seen = len(site.seen)
        assert post(asked=MIB) == (False, 503, True) and len(site.seen) == seen
        assert post(answered=MIB) == ((False, 503, True) if "json" in type_ else (False, 200, False))
    eventually(lambda: room.used == 0)
    assert post(MIB, MIB) == (True, 200, False)
    eventually(lambda: room.used == 0)


def test_bodies_that_stall_on_their_way_to_the_api_are_bounded_and_hold_up_no_decision(serve):
    def begun(size, body):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))))
        head = f"POST /v1/decide HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {size}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    def is_allowed(size):
        body = json.dumps({"action": "fs:read", "input": read("/a")}).encode().ljust(size)
        return begun(len(body), body).recv(12) == b"HTTP/1.1 200"

    server = serve(PERMIT_ALL, "--listen", "127.0.0.1:0")
    token = (server.state / "token").read_text()
    with contextlib.ExitStack() as stack:
        stalled = [begun(16 * MIB, bytes(16 * MIB - 1)) for _ in range(9)]
        (refused,) = select.select(stalled, [], [], 60)[0]
        reply = http.client.HTTPResponse(refused)
        reply.begin()
        assert reply.status == 503 and FULL in json.loads(reply.read())["error"]
        assert is_allowed(0)
        stack.close()
        eventually(lambda: is_allowed(MIB // 2))
