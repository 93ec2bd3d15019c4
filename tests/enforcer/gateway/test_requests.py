"""What the gateway decides, records, sends on and refuses."""

import asyncio
import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from enforcer.gateway.authority import Authority
from enforcer.http.refusals import Malformed
from enforcer.http.stream import Stream
from enforcer.http.targets import canonical, origin
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.hosts import HOST, Proxy, exchanged, say
from tests.helpers.support import conformance_cases, run, sql


def test_a_kept_connection_is_decided_once_and_each_request_on_its_canonical_path(proxy, host):
    gateway, site = proxy(PERMIT_ALL + forbid("admin", "http:request", 'context.input.path like "/admin*"')), host()
    connection = gateway.https(site)
    for method, target, body in [("POST", "/a/./%62%2f/../c//?q=%2e", b"12345"), ("HEAD", "/", None)]:
        connection.request(method, target, body, {"Connection": "keep-alive, X-Hop", "X-Hop": "1", "X-Kept": "2"})
        reply = connection.getresponse()
        assert (reply.status, reply.headers["Content-Length"], reply.read()) == (200, "2", b"ok" * (method != "HEAD"))
    connection.request("GET", "/x/%2e%2E/%61dmin")
    reply = connection.getresponse()
    assert (reply.status, reply.headers["x-strands-box-egress"], reply.headers["Retry-After"]) == (403, "refused", None)
    reason = f"http:request gate: policy denied this operation on '{site.authority}/admin' [policy: admin].\n"
    assert reply.read().decode() == reason
    assert [(seen.target, seen.body) for seen in site.seen] == [("/a/c//?q=%2e", b"12345"), ("/", b"")]
    assert (site.connections, site.seen[0].headers["X-Hop"], site.seen[0].headers["X-Kept"]) == (1, None, "2")
    state = gateway.server.state
    assert sql(state, "SELECT session, channel, ip, connected FROM connections ORDER BY seq") == [
        {"session": "tester", "channel": "network", "ip": None, "connected": None},
        {"session": "tester", "channel": "network", "ip": "127.0.0.1", "connected": True},
    ]
    rows = sql(state, "SELECT path, body_bytes, intercepted, status, reply_bytes FROM requests ORDER BY seq")
    assert [tuple(row.values()) for row in rows] == [
        ("/a/c//", 5, True, 200, 2),
        ("/", 0, True, 200, 0),
        ("/admin", 0, True, None, None),
    ]


@pytest.mark.parametrize(
    ("target", "path"),
    [
        *(("/a/../..", "/"), ("/a/b/..", "/a/"), ("/a/.", "/a/"), ("//a//", "//a//"), ("/.a/..b", "/.a/..b")),
        *(("/%7e%2f%41", "/~%2FA"), ("/a\\b", "/a%5Cb"), ("/é", "/%C3%A9"), ("/%252e%252e/", "/%252e%252e/")),
    ],
)
def test_a_path_has_one_spelling(target, path):
    assert canonical(target.encode())[0] == canonical(path.encode())[0] == path


@pytest.mark.parametrize(
    "target", [b"/a/..%2fb", b"/a%2F../b", b"/a\\..\\b", b"/a/..;/b", b"/a/%2e%2e%5cb", b"/%zz", b"/#"]
)
def test_a_path_that_servers_would_read_differently_is_refused(target):
    with pytest.raises(Malformed):
        canonical(target)


def test_a_host_has_one_spelling():
    assert [origin(text, 443) for text in (b"A.Com.", b"[0:0::1]:8", b"1.2.3.4:")] == [
        ("a.com", 443),
        ("::1", 8),
        ("1.2.3.4", 443),
    ]
    for text in (
        b"2130706433",
        b"0x7f.1",
        b"127.1",
        b"010.0.0.1",
        b"a..b",
        b"a@b",
        b"a:0",
        b"a:99999",
        b"[::1%1]",
        b"",
    ):
        with pytest.raises(Malformed):
            origin(text, 443)


@pytest.mark.parametrize("flags", [[], ["--sync"], ["--engine", "pydatalog"]])
def test_of_twenty_at_once_three_pass_and_the_rest_are_told_when_to_retry(proxy, host, flags):
    spent = 'count_within(10m, Box::Action::"http:request"::request{ verdict: "allow" }) >= 3'
    gateway, site = proxy(PERMIT_ALL + forbid("budget", "http:request", temporal=spent), "", *flags), host()
    started = time.time()
    with ThreadPoolExecutor(20) as threads:
        replies = [*threads.map(lambda _: gateway.fetch(site, "/", "POST", bytes(3 << 20)), range(20))]
    assert sorted(reply.status for reply in replies) == [200] * 3 + [403] * 17
    assert [len(seen.body) for seen in site.seen] == [3 << 20] * 3
    for reply in (reply for reply in replies if reply.status == 403):
        assert 600 - (time.time() - started) <= int(reply.headers["Retry-After"]) <= 601


def test_waiting_as_long_as_retry_after_says_is_enough(proxy, host):
    recent = 'formerly within 2s Box::Action::"http:request"::response{}'
    gateway, site = proxy(PERMIT_ALL + forbid("pace", "http:request", temporal=recent)), host()
    while (reply := gateway.fetch(site)).status == 200:
        pass
    time.sleep(int(reply.headers["Retry-After"]))
    assert gateway.fetch(site).status == 200


@pytest.mark.parametrize("budget", conformance_cases("box/policies/egress-byte-budget.dw"))
def test_a_chunked_body_counts_for_its_true_size(proxy, host, budget):
    connects = 'permit (principal, action == Box::Action::"net:connect", resource);'
    gateway, site = proxy(connects + budget.read_text().replace("60s", "1h")), host()
    statuses = [gateway.fetch(site, "/", "POST", iter([b"a" * 20] * 3)).status for _ in range(3)]
    assert statuses == [200, 200, 403]
    assert [(seen.body, seen.headers["Transfer-Encoding"]) for seen in site.seen] == [(b"a" * 60, None)] * 2


BAD = {
    "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": (400, "Content-Length"),
    "Content-Length: 1\r\nContent-Length: 1\r\n\r\na": (400, "Duplicate Content-Length"),
    "Content-Length: +1\r\n\r\na": (400, "Content-Length"),
    "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n": (501, "other than `chunked`"),
    "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n": (400, "header"),
    "A: b\r\n c\r\n\r\n": (400, ""),
    "A: b\nContent-Length: 1\r\n\r\na": (400, ""),
    "Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n": (400, "longer than it says"),
    "Transfer-Encoding: chunked\r\n\r\n0x1\r\na\r\n0\r\n\r\n": (400, "its size"),
    "Transfer-Encoding: chunked\r\n\r\n1\na\r\n0\r\n\r\n": (400, "carriage return"),
    f"Transfer-Encoding: chunked\r\n\r\n1;{'a' * 9000}": (400, "limit of 8,192"),
    f"A: {'a' * 70_000}\r\n\r\n": (431, "limit of 65,536"),
    "Host: other.example\r\n\r\n": (400, "one host"),
}


def test_ambiguous_or_oversized_requests_are_refused_with_the_cause(proxy, host):
    gateway, site = proxy(PERMIT_ALL), host()
    for rest, (status, cause) in BAD.items():
        with gateway.tunnel(site) as tunnel:
            head, _, body = exchanged(tunnel, f"POST / HTTP/1.1\r\nHost: {site.authority}\r\n{rest}").partition(
                "\r\n\r\n"
            )
        assert (head.split()[1], cause in body) == (str(status), True), (rest[:60], body)
    for request in (
        "GET / HTTP/1.1\r\nHost: other.example",
        f"GET https://other.example/ HTTP/1.1\r\nHost: {site.authority}",
    ):
        with gateway.tunnel(site) as tunnel:
            assert "request authority rejected: it names other.example:443" in exchanged(tunnel, f"{request}\r\n\r\n")
    assert "must be an absolute URL" in gateway.raw("GET / HTTP/1.1")
    assert "before its tunnel is open" in gateway.raw(f"CONNECT {site.authority} HTTP/1.1", "\r\nearly")
    assert site.seen == []
    assert len(sql(gateway.server.state, "FROM decisions WHERE rules = ['enforcement:authority']")) == 2


def test_the_proxy_needs_its_token_and_passes_it_to_nobody(proxy, host):
    gateway, site = proxy(PERMIT_ALL), host(secure=False)
    request = f"GET {site.url}/a HTTP/1.1", f"Host: {site.authority}\r\nConnection: close\r\n\r\n"
    assert Proxy(gateway.port, None, "wrong").raw(*request).startswith("HTTP/1.1 407")
    assert sql(gateway.server.state, "FROM decisions") == []
    assert gateway.raw(*request).endswith("\r\n\r\nok")
    assert [(seen.target, [*seen.headers]) for seen in site.seen] == [("/a", ["Host"])]
    assert sql(gateway.server.state, "SELECT intercepted FROM requests") == [{"intercepted": False}]


def test_requests_sent_ahead_are_each_decided_and_a_half_closed_client_is_answered(proxy, host):
    gateway, site = proxy(PERMIT_ALL + forbid("no", "http:request", 'context.input.path == "/3"')), host(secure=False)
    head = f"HTTP/1.1\r\nHost: {site.authority}\r\nProxy-Authorization: {gateway.credentials}\r\n"
    with gateway.connect() as connection:
        posts = (f"POST {site.url}/{n} {head}Content-Length: 1\r\n\r\n{n}" for n in range(1, 5))
        connection.sendall("".join(posts).encode())
        connection.shutdown(socket.SHUT_WR)
        assert [part[:3] for part in exchanged(connection, "").split("HTTP/1.1 ")[1:]] == ["200", "200", "403"]
    assert [seen.body for seen in site.seen] == [b"1", b"2"]


def test_a_host_that_fails_gives_a_502_and_an_outcome_that_says_whether_anything_was_sent(proxy, host):
    def rude(handler):
        handler.wfile.write({"/rubbish": b"rubbish\r\n\r\n", "/mute": b""}[handler.path])
        handler.close_connection = True

    gateway, site = proxy(PERMIT_ALL), host(rude)
    impostor, misnamed, closed = host(authority=Authority()), host(name="other.example"), host()
    misnamed.name = HOST
    closed.close()
    for bad in (impostor, misnamed):
        reply = gateway.fetch(bad, "/untrusted")
        assert (reply.status, reply.headers["x-strands-box-egress"], bad.seen) == (502, None, [])
        assert b"its certificate is not trusted" in reply.body
    assert [gateway.fetch(site, path, "POST", b"abc").status for path in ("/rubbish", "/mute")] == [502, 502]
    assert f"cannot connect to {closed.authority}" in gateway.raw(f"CONNECT {closed.authority} HTTP/1.1")
    rows = sql(gateway.server.state, "SELECT outcome, status FROM requests ORDER BY seq")
    assert [tuple(row.values()) for row in rows] == [("error", None)] * 2 + [("response", None)] * 2
    assert sql(
        gateway.server.state, f"SELECT ip FROM connections WHERE outcome = 'error' AND port = {closed.port}"
    ) == [
        {"ip": "127.0.0.1"},
        {"ip": "::1"},
    ]


def test_a_reply_that_is_cut_short_does_not_pass_for_whole(proxy, host):
    def cut(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
        handler.close_connection = True

    with pytest.raises(Exception, match="IncompleteRead"):
        proxy(PERMIT_ALL).fetch(host(cut))


def test_a_host_that_closes_a_kept_connection_is_dialled_again(proxy, host):
    def once(handler):
        say(handler)
        handler.close_connection = True

    gateway, site = proxy(PERMIT_ALL), host(once)
    connection = gateway.https(site)
    for _ in range(2):
        connection.request("GET", "/")
        assert connection.getresponse().read() == b"ok"
        sql(gateway.server.state, "SELECT 1")  # Time enough for the close to arrive.
    replayed = json.loads(
        run("replay", "--recorded-policy", "--state", gateway.server.state, "--format", "json").stdout
    )
    assert [found["action"].count("connect") for found in replayed["verdicts"]] == [1, 1, 0] * 2


def test_what_a_host_says_before_its_handshake_is_not_taken_for_its_reply():
    async def attempt(near, far):
        far.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        await (stream := Stream(near)).more()
        await stream.secure(ssl.create_default_context(), HOST)

    near, far = socket.socketpair()
    with near, far, pytest.raises(ConnectionError, match="before the TLS handshake"):
        asyncio.run(attempt(near, far))
