"""Damaged requests, replies and event streams. What passes is read by h11 as it was meant, and the rest is refused."""

import contextlib
import re
import socket

import h11
from hypothesis import given
from hypothesis import strategies as st

from enforcer.http.event_stream import EventReader, is_message
from tests.helpers.damage import cut, damaged, seeded
from tests.helpers.hosts import exchanged

WORDS = [
    *(
        b"\r\n",
        b"\n",
        b"\r",
        b"\r\n\r\n",
        b" ",
        b"\t",
        b"\0",
        b"\x7f",
        b"\xff",
        b":",
        b",",
        b";",
        b"-1",
        b"0",
        b"f" * 17,
    ),
    *(b"%", b"/..", b"[", b"#", b"?", b"@", b"\r\nContent-Length: 2", b"\r\nTransfer-Encoding: chunked", b"\r\nA:"),
    *(b"\r\nConnection: close, content-length", b"\r\nExpect: 100-continue", b"\r\nUpgrade: websocket"),
]
ENDS = [
    b"A: b\r\nContent-Length: 5\r\n\r\nhello",
    b"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nT: 1\r\n\r\n",
    b"Connection: upgrade\r\nA: b\r\n\r\n",
]
STARTS = [b"POST http://a.example/a/%62?c HTTP/1.1", b"GET http://a.example HTTP/1.0", b"CONNECT a.example:80 HTTP/1.1"]


def read_by_h11(data, role):
    """The first message's head and body, if it is whole and sound."""
    reader, head, body = h11.Connection(role), None, b""
    if role is h11.CLIENT:
        reader.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    reader.receive_data(data)
    reader.receive_data(b"")
    with contextlib.suppress(h11.RemoteProtocolError):
        while type(event := reader.next_event()) in (h11.Request, h11.Response, h11.InformationalResponse, h11.Data):
            head, body = (head, body + event.data) if type(event) is h11.Data else (event, body)
        if type(event) is h11.EndOfMessage:
            return head, body
    return None


def through(proxy, data, size=1 << 20):
    with proxy.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in cut(data, size):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
        reply = exchanged(connection, "").encode("latin-1")
    assert proxy.faults == []
    return reply


def test_a_damaged_request_is_refused_or_sent_on_with_one_meaning(plain):
    proxy, site = plain()
    token = b"\r\nProxy-Authorization: %b\r\n" % proxy.credentials.encode()

    @seeded(250)
    @given(damaged([b"%b\r\nHost: a.example\r\n%b" % (a, b) for a in STARTS for b in ENDS], WORDS), st.integers(7, 300))
    def check(data, size):
        site.seen.clear()
        reply = through(proxy, data := data.replace(b"\r\nHost", token + b"Host", 1), size)
        assert re.match(rb"HTTP/1.1 (100|200|400|403|407|501|502|505) ", reply)
        # An upload that was cut short may be noted by the host only during a later example.
        whole = [seen for seen in site.seen if len(seen.body) == int(seen.headers["Content-Length"] or 0)]
        if whole and not data.lstrip().startswith(b"CONNECT"):
            sent = whole[0]
            assert sent.headers.get_all("Host") == ["a.example"] and "Transfer-Encoding" not in sent.headers
            assert not sent.headers.defects and re.fullmatch("[!-~]+", sent.target)
            if meant := read_by_h11(data, h11.SERVER):
                assert (sent.method, sent.body) == (meant[0].method.decode(), meant[1])

    check()


def test_a_damaged_reply_is_a_502_or_is_cut_short_or_passes_with_one_meaning(plain):
    def answer(handler):
        handler.wfile.write(site.reply)
        handler.close_connection = True

    proxy, site = plain(answer)
    starts = b"HTTP/1.1 200 OK", b"HTTP/1.0 304 Same", b"HTTP/1.1 103 Hint\r\n\r\nHTTP/1.1 404 "

    @seeded(250)
    @given(damaged([b"%b\r\n%b" % (start, end) for start in starts for end in ENDS], WORDS))
    def check(data):
        site.reply = data
        reply = through(proxy, f"GET http://a.example/ HTTP/1.1\r\n{proxy.head}\r\n".encode())
        head, blank, _ = reply.partition(b"\r\n\r\n")
        assert blank and re.fullmatch(rb"HTTP/1.1 [2-9]\d\d [^\0\r\n]*(\r\n[!-9;-~]+: [^\0\r\n]*)*", head)
        passed, meant = read_by_h11(reply, h11.CLIENT), read_by_h11(data, h11.CLIENT)
        if passed and meant and passed[0].status_code != 502:
            assert (passed[0].status_code, passed[1]) == (meant[0].status_code, meant[1])

    check()


def messages_by_the_standard(stream):
    data, kind, found = [], b"", []
    for line in re.split(b"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        name, _, value = line.partition(b":")
        if not line:
            found += [b"\n".join(data)] * (kind in (b"", b"message"))
            data, kind = [], b""
        data += [value.removeprefix(b" ")] * (name == b"data")
        kind = value.removeprefix(b" ") if name == b"event" else kind
    return found


PARTS = [b"data", b"data: ", b"event", b"event: ", b"message", b"id:", b"retry: 1", b":", b" ", b"x", b"\x0b\0"]


@seeded(200)
@given(
    st.lists(st.sampled_from([*PARTS, b"\n", b"\n\n", b"\r", b"\r\n", b"\xef\xbb\xbf"]), min_size=8), st.integers(1, 9)
)
def test_events_are_read_as_the_standard_says_however_they_are_cut(parts, size):
    stream, reader = b"".join(parts) + b"\n\n", EventReader(1 << 20)
    found = [data for piece in cut(stream, size) for fields, data in reader.feed(piece) if is_message(fields)]
    assert found == messages_by_the_standard(stream)
