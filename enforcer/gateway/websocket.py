"""A WebSocket, after its upgrade: bytes both ways, with the client's reviewed and the server's scrubbed."""

import asyncio
from collections.abc import Callable

from enforcer.gateway.scrubber import Scrubber
from enforcer.http.stream import Stream
from enforcer.http.wire import Head

_FRAMES_PER_TURN = 64


def is_asked_for(head: Head) -> bool:
    return (
        head.tokens(b"upgrade") == [b"websocket"]
        and b"upgrade" in head.tokens(b"connection")
        and (head.method, head.version, head.framing(0)) == ("GET", "1.1", 0)
    )


async def _copy(source: Stream, sink: Stream, check: Callable[[], None]) -> None:
    while data := await source.read():
        check()
        await sink.write(data)


async def _copy_scrubbed(server: Stream, client: Stream, scrubber: Scrubber) -> None:
    from enforcer.gateway.websocket_frames import FrameScrubber  # wsproto is slow to load, and seldom needed.

    frames, count = FrameScrubber(scrubber), 0
    while data := await server.read():
        for frame in frames.feed(data):
            await client.write(frame)
            count += 1
            if not count % _FRAMES_PER_TURN:  # A buffer of tiny frames must not hold up decisions.
                await asyncio.sleep(0)
    frames.require_whole()


async def relay(client: Stream, server: Stream, review: Callable[[], None], scrubber: Scrubber | None) -> None:
    """Until the server has ended, or the client has been refused."""
    down = asyncio.create_task(
        _copy_scrubbed(server, client, scrubber) if scrubber else _copy(server, client, lambda: None)
    )
    up = asyncio.create_task(_copy(client, server, review))
    try:
        done, _ = await asyncio.wait((down, up), return_when=asyncio.FIRST_COMPLETED)
        # A server that has gone may have left something still to be read.
        if down in done or (isinstance(error := up.exception(), OSError) and not isinstance(error, TimeoutError)):
            await down
        else:
            up.result()
            down.cancel()
            await asyncio.wait([down])
            await server.finish()  # What the client last sent may still be on its way.
    finally:
        for task in (down, up):
            task.cancel()
        await asyncio.gather(down, up, return_exceptions=True)
