"""A WebSocket, after its upgrade: bytes both ways, with the client's reviewed and the server's scrubbed."""

import asyncio
import struct
from collections.abc import Callable

from enforcer.gateway.scrubber import Scrubber
from enforcer.http.refusals import Malformed
from enforcer.http.stream import Stream
from enforcer.http.wire import Body, Head

_FINAL, _CONTROL = 0x80, 0x08
_CLOSE, _PING, _PONG = 0x88, 0x89, 0x8A
_MAY_COME = {False: (0x01, 0x02, 0x81, 0x82, _CLOSE, _PING, _PONG), True: (0x00, 0x80, _CLOSE, _PING, _PONG)}
"""A frame's first byte, by whether a message has begun and not ended."""
_MAX_CONTROL_BYTES = 125
_FRAMES_IN_A_TURN = 64


def is_asked_for(head: Head) -> bool:
    return (
        head.tokens(b"upgrade") == [b"websocket"]
        and b"upgrade" in head.tokens(b"connection")
        and (head.method, head.version, head.framing(0)) == ("GET", "1.1", 0)
    )


def _frame(first: int, payload: bytes) -> bytes:
    size = len(payload)
    if size <= _MAX_CONTROL_BYTES:
        return struct.pack("!BB", first, size) + payload
    return (
        struct.pack("!BBH", first, 126, size) if size < 1 << 16 else struct.pack("!BBQ", first, 127, size)
    ) + payload


def _control(first: int, scrubbed: bytes) -> bytes:
    """A mask may make it too long. The reason for a close must stay UTF-8."""
    cut = scrubbed[:_MAX_CONTROL_BYTES]
    return cut[:2] + cut[2:].decode(errors="ignore").encode() if first == _CLOSE and cut != scrubbed else cut


async def _copy(source: Stream, sink: Stream, check: Callable[[], None]) -> None:
    while data := await source.read():
        check()
        await sink.write(data)


async def _scrub(server: Stream, client: Stream, scrubber: Scrubber) -> None:
    """A secret may lie across frames, and its mask has another length, so each message is cut into frames anew."""
    kind, frames, is_within = 0, 0, False
    while server.buffer or await server.more():
        first, second = await Body(server, 2).whole()
        if first not in _MAY_COME[is_within] or second > (_MAX_CONTROL_BYTES if first & _CONTROL else 127):
            raise Malformed("a frame is compressed, masked, too long or out of turn, so it cannot be scrubbed")
        size = second if second < 126 else int.from_bytes(await Body(server, 2 if second == 126 else 8).whole())
        payload = Body(server, size)
        if first & _CONTROL:
            await client.write(_frame(first, _control(first, scrubber.whole(await payload.whole()))))
        else:
            kind, is_within = first & 0x0F or kind, not first & _FINAL
            while True:
                data, is_last = scrubber.feed(await payload.read()), payload.is_over and first & _FINAL
                if data or is_last:
                    await client.write(_frame(kind | _FINAL, data + scrubber.rest()) if is_last else _frame(kind, data))
                    kind = 0
                if payload.is_over:
                    break
        if not (frames := frames + 1) % _FRAMES_IN_A_TURN:
            await asyncio.sleep(0)


async def relay(client: Stream, server: Stream, review: Callable[[], None], scrubber: Scrubber | None) -> None:
    """Until the server has ended, or the client has been refused."""
    down = asyncio.create_task(_scrub(server, client, scrubber) if scrubber else _copy(server, client, lambda: None))
    up = asyncio.create_task(_copy(client, server, review))
    try:
        done, _ = await asyncio.wait((down, up), return_when=asyncio.FIRST_COMPLETED)
        # A server that has gone may have left its last words to be read.
        if down in done or (isinstance(error := up.exception(), OSError) and not isinstance(error, TimeoutError)):
            await down
        else:
            up.result()
            down.cancel()
            await asyncio.wait([down])
            await server.finish()  # The client's last words may still be on their way.
    finally:
        for task in (down, up):
            task.cancel()
        await asyncio.gather(down, up, return_exceptions=True)
