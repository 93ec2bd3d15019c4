"""The Unix socket: a line of JSON in, `{"decide": body}` or `{"outcome": body}`, and a line out, in the same order."""

import asyncio
import os
import socket
from collections import deque
from pathlib import Path
from typing import cast

import msgspec

from enforcer.places import SOCKET, socket_address
from enforcer.server.service import MAX_BODY_BYTES, Reply, Service, failure
from ingest.errors import StateError
from ingest.requests import Outcome, Request

_TOO_LONG = failure(413, f"the line is longer than the limit of {MAX_BODY_BYTES:,} bytes")
_LINES_PER_TURN = 64  # So that one client's burst does not keep the others waiting.


class _Message(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    decide: Request | None = None
    outcome: Outcome | None = None


_decode_message = msgspec.json.Decoder(_Message).decode


def _decode(line: bytes) -> Request | Outcome:
    message = _decode_message(line)
    found = message.decide or message.outcome
    if found is None or (message.decide and message.outcome):
        raise ValueError('it is either {"decide": {...}} or {"outcome": {...}}')
    return found


class _Outbox:
    """Waking a client can cost more than deciding for it. So when several are asking, their replies go out together."""

    def __init__(self) -> None:
        self._replies: list[tuple[asyncio.Transport, bytes]] = []
        self._last: asyncio.Transport | None = None
        self._loop = asyncio.get_running_loop()

    def send(self, transport: asyncio.Transport, reply: bytes) -> None:
        if transport is self._last and not self._replies:
            transport.write(reply)
            return
        if not self._replies:
            self._loop.call_soon(self.flush)
        self._last = transport
        self._replies.append((transport, reply))

    def flush(self) -> None:
        replies, self._replies = self._replies, []
        for transport, reply in replies:
            if not transport.is_closing():
                transport.write(reply)


class _Connection(asyncio.Protocol):
    def __init__(self, service: Service, outbox: _Outbox) -> None:
        self._service = service
        self._outbox = outbox
        self._partial = bytearray()
        self._oversized = False
        self._lines: deque[bytes | None] = deque()
        self._waiting: asyncio.Future[Reply] | asyncio.Handle | None = None
        self._congested = self._paused = self._ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        if lines and (self._partial or self._oversized):
            self._lines.append(None if self._oversized else bytes(self._partial) + lines[0])
            self._partial, self._oversized = bytearray(), False
            del lines[0]
        self._lines.extend(lines)
        if rest and not self._oversized:
            self._partial += rest
            if len(self._partial) > MAX_BODY_BYTES:
                self._partial, self._oversized = bytearray(), True
        self._work()

    def eof_received(self) -> bool:
        self._ended = True
        if self._partial or self._oversized:
            self.data_received(b"\n")
        self._work()
        return True

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._work()

    def _work(self) -> None:
        lines, transport, turn = self._lines, self._transport, _LINES_PER_TURN
        while lines and not (self._waiting or self._congested or transport.is_closing()):
            line = lines.popleft()
            answer = _TOO_LONG if line is None else self._service.receive(line, _decode, "a message")
            if isinstance(answer, tuple):
                self._outbox.send(transport, answer[1])
                turn -= 1
                if not turn:
                    self._waiting = asyncio.get_running_loop().call_soon(self._resume)
            else:
                self._waiting = asyncio.ensure_future(answer)
                self._waiting.add_done_callback(self._resume)
        if self._ended:
            if not lines and not self._waiting:
                self._outbox.flush()
                transport.close()
        elif bool(lines) != self._paused and not transport.is_closing():
            self._paused = bool(lines)
            (transport.pause_reading if lines else transport.resume_reading)()

    def _resume(self, finished: "asyncio.Future[Reply] | None" = None) -> None:
        self._waiting = None
        if finished and (finished.cancelled() or finished.exception()):
            self._transport.close()
        elif finished and not self._transport.is_closing():
            self._outbox.send(self._transport, finished.result()[1])
        self._work()


async def listen(service: Service, state: Path) -> asyncio.Server:
    """The caller holds the state directory's lock, so a socket that is already there has no server."""
    listener, mask = socket.socket(socket.AF_UNIX), os.umask(0o177)
    try:
        (state / SOCKET).unlink(missing_ok=True)
        with socket_address(state) as address:
            listener.bind(address)
    except OSError as error:
        listener.close()
        raise StateError(f"cannot listen on {state / SOCKET}: {error}") from None
    finally:
        os.umask(mask)
    outbox = _Outbox()
    return await asyncio.get_running_loop().create_server(
        lambda: _Connection(service, outbox), sock=listener, backlog=1024
    )
