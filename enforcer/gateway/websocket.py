"""A WebSocket, after its upgrade: bytes both ways, with the client's reviewed and the server's scrubbed."""

import asyncio
import struct
from collections.abc import Callable

from enforcer.gateway.refusals import Malformed
from enforcer.gateway.scrubbing import Scrubber
from enforcer.gateway.stream import Stream
from enforcer.gateway.wire import Body, Head

_FINAL, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80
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


async def _copy(source: Stream, sink: Stream, check: Callable[[], None]) -> None:
    while data := await source.read():
        check()
        await sink.write(data)


async def _scrub(server: Stream, client: Stream, scrubber: Scrubber) -> None:
    """A secret may lie across frames, and its mask has another length, so each message is cut into frames anew."""
    kind = frames = 0
    while server.buffer or await server.more():
        first, second = await Body(server, 2).whole()
        size = second if second < 126 else int.from_bytes(await Body(server, 2 if second == 126 else 8).whole())
        if first & _RESERVED or second & _MASKED or (first & _CONTROL and size > _MAX_CONTROL_BYTES):
            raise Malformed("a frame is compressed, masked or too long, so it cannot be scrubbed")
        payload = Body(server, size)
        if first & _CONTROL:
            await client.write(_frame(first, scrubber.whole(await payload.whole())[:_MAX_CONTROL_BYTES]))
        else:
            kind = first & 0x0F or kind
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
        if down in done or isinstance(up.exception(), OSError):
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
