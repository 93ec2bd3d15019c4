"""The gateway's and the broker's parsers on their worst inputs: ten times the size takes about ten times as much."""

import asyncio
import contextlib
import gc
import socket
import time
import tracemalloc
from functools import partial

from enforcer.gateway.scrubber import Scrubber
from enforcer.http import targets, wire
from enforcer.http.event_stream import EventReader, is_message
from enforcer.http.stream import Stream
from enforcer.mcp import frames
from enforcer.mcp.pending import Pending
from ingest.tools.loose_json import encode
from tests.benchmarks.measure import Result, in_turn
from tests.helpers.damage import cut
from tests.helpers.mcp_mock import request


def _request(data):
    async def read(near):
        (stream := Stream(near)).buffer += data
        stream.ended = True
        head = await wire.read_head(stream, is_request=True)
        targets.canonical(head.target)
        await wire.Body(stream, head.framing(0)).whole()

    with socket.socket() as near:
        asyncio.run(read(near))


def _events(data):
    reader = EventReader(1 << 30)
    for piece in cut(data, 16):
        for fields, _ in reader.feed(piece):
            is_message(fields)


def _scrubbed(data):
    scrubber = Scrubber(frozenset([b"a" * 40 + b"b"]))
    for piece in cut(data, 100):
        scrubber.feed(piece)


def _progress(count):
    pending = Pending(30)
    for id_ in range(count):
        pending.add(id_, "ping", {"_meta": {"progressToken": id_}}, None)
        pending.renew(id_)
        pending.doubt("rubbish")


def _message(**params):
    frames.from_client(encode(request(1, "resources/read", **params)))


_CHUNKED = b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
_WORK = {
    "a path of empty segments, and then an escape": lambda n: _request(b"GET %b%%41 HTTP/1.1\r\n\r\n" % (b"/" * n)),
    "a path of dot segments": lambda n: _request(b"GET %b HTTP/1.1\r\n\r\n" % (b"/a/.." * (n // 5))),
    "blank lines before a head": lambda n: _request(b"\r\n" * (n // 2) + b"GET / HTTP/1.1\r\n\r\n"),
    "a field of spaces": lambda n: _request(b"GET / HTTP/1.1\r\nConnection: a%b,\r\n\r\n" % (b" ," * (n // 2))),
    "chunks of one byte": lambda n: _request(_CHUNKED + b"1\r\na\r\n" * n + wire.LAST_CHUNK),
    "an event of one line, in small pieces": lambda n: _events(b"event:" + b" " * 50 * n + b"\n\n"),
    "an event of many lines": lambda n: _events(b"data\n" * n + b"\n"),
    "near misses of a secret": lambda n: _scrubbed(b"a" * 50 * n),
    "a URI with no colon": lambda n: _message(uri="a" * n),
    "a URI of slashes": lambda n: _message(uri="file:" + "/." * (n // 2)),
    "a message of many names": lambda n: _message(uri="a:", **{f"n{at}": [[]] for at in range(n)}),
    "requests that wait, with progress and rubbish": lambda n: _progress(n // 6),
}


def _milliseconds(work, size):
    """Of processor time, since a busy machine interrupts only the longer run."""
    started = time.process_time()
    with contextlib.suppress(frames.Refused):
        work(size)
    return 1000 * (time.process_time() - started)


def _peak(work, size):
    tracemalloc.start()
    _milliseconds(work, size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1024


def frame_growth(_):
    """Quadratic growth would be 100x."""
    gc.freeze()  # As in `serve`, a collection does not look at what has been imported.
    for name, work in _WORK.items():
        times = in_turn(5, *(partial(_milliseconds, work, size) for size in (60_000, 6000)))
        yield Result(f"ten times the size: {name}", *times, "ms", at_most=20)
        yield Result(f"ten times the size: {name}", _peak(work, 60_000), _peak(work, 6000), "KiB", at_most=20)
    gc.unfreeze()
