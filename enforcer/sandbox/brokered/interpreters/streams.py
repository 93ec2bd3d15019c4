"""A command's input and output, which may be real descriptors or bashkit's own.

bashkit takes all of a command's input before it starts most commands, and an alias's input may never end. So a shell's
input is only a *token*, some text that stands for the real one. A command that finds it there reads that instead.
"""

import asyncio
import concurrent.futures
import os
import re
import select
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Write: TypeAlias = Callable[[bytes], Awaitable[None]]

_PIECE_BYTES = 1 << 16
_MARK = os.urandom(6).hex()
_TOKEN = re.compile(rf"#{_MARK}([0-9]+)\n".encode())


async def in_thread(work: Callable[[], T]) -> T:
    """Unlike asyncio's, these are not limited in number, and nothing waits for one that is stuck."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


class Input:
    def __init__(
        self, more: Callable[[int], Awaitable[bytes | None]] | None = None, held: bytes = b"", is_file: bool = False
    ) -> None:
        self._more, self._held, self.is_file = more, held, is_file
        self.descriptor: int | None = None

    @classmethod
    def of(cls, descriptor: int) -> "Input":
        def read(size: int) -> bytes:
            while True:
                with suppress(BlockingIOError):
                    return os.read(descriptor, size)
                select.select([descriptor], [], [])

        async def more(size: int) -> bytes:
            with suppress(OSError):
                return read(size) if select.select([descriptor], [], [], 0)[0] else await in_thread(lambda: read(size))
            return b""

        made = cls(more)
        made.descriptor = descriptor
        return made

    async def read(self, size: int = _PIECE_BYTES) -> bytes:
        """Empty at the end."""
        held = self._held or (self._more and await self._more(size)) or b""
        self._held = held[size:]
        return held[:size]

    async def whole(self) -> bytes:
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        return b"".join(pieces)

    async def line(self, end: bytes = b"\n") -> bytes:
        """It takes no more of a descriptor than that."""
        found = b""
        while not found.endswith(end) and (piece := await self.read(max(1, self._held.find(end) + 1))):
            found += piece
        return found

    async def real(self) -> "Input":
        """What it stands for, if it is a token."""
        if self.descriptor is None:
            self._held = await self.read()
            if found := stood_for(self._held):
                return found
        return self

    @property
    def is_empty(self) -> bool:
        """Once it is known to be `real`."""
        return not self._held if self.descriptor is None else False


_sources: list[Callable[[], Input]] = []


def token_for(source: Callable[[], Input]) -> str:
    """To a shell, it is a comment, which may follow some commands on its line."""
    _sources.append(source)
    return f"#{_MARK}{len(_sources) - 1}\n"


def stood_for(data: bytes) -> Input | None:
    return _sources[int(found[1])]() if (found := _TOKEN.search(data, 0, 10_000)) else None


def writer(descriptor: int) -> Write:
    def write_all(data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(descriptor, view) :]
            except BlockingIOError:
                select.select([], [descriptor], [])

    async def write(data: bytes) -> None:
        if len(data) <= select.PIPE_BUF and select.select([], [descriptor], [], 0)[1]:
            return write_all(data)
        return await in_thread(lambda: write_all(data))

    return write


async def copy(source: Input, write: Write) -> None:
    while piece := await source.read():
        await write(piece)
