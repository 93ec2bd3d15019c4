"""Lines from and to pipes, by callbacks."""

import asyncio
import io
from collections import deque
from collections.abc import Callable
from typing import cast

from enforcer.base.workers import LARGE_BYTES


class LineReader(asyncio.Protocol):
    """It gives one line in a turn of the loop, so that a flood cannot hold up decisions."""

    def __init__(self, limit: int, line: Callable[[bytes | None], None], ended: Callable[[], None]) -> None:
        """None stands for a line that is over the `limit`."""
        self._limit, self._line, self._ended = limit, line, ended
        self._start: io.BytesIO | None = io.BytesIO()
        """Of the line that has not ended, unless that has been refused. It gives its bytes without a copy."""
        self._jobs = 0
        self._lines: deque[bytes | None] = deque()
        self._is_over = self._is_held = self._is_paused = self._is_due = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.ReadTransport, transport)

    def data_received(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._extend(end)
            if self._start and (line := self._start.getvalue()) and not line.isspace():
                self._lines.append(line)
            self._start = io.BytesIO()
        self._extend(rest)
        if not self._is_due:
            self._work()

    def _extend(self, piece: bytes) -> None:
        if piece and self._start is not None:
            self._start.write(piece)
            if self._start.tell() > self._limit:
                self._start = None
                self._lines.append(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._is_over = True
        self.data_received(b"\n")

    def hold(self, is_held: bool) -> None:
        self._is_held = is_held
        self._plan()

    def count_jobs(self, change: int) -> None:
        """While a worker has one of its lines, neither a later line nor the end overtakes that."""
        self._jobs += change
        self._plan()

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    def _plan(self) -> None:
        if not (self._is_due or self._is_held or self._jobs):
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._work)

    def _work(self) -> None:
        self._is_due = False
        if self._lines and not (self._is_held or self._jobs):
            self._line(self._lines.popleft())
        if self._lines:
            self._plan()
        elif self._is_over and not self._jobs:
            ended, self._ended = self._ended, lambda: None
            ended()
        if bool(self._lines) != self._is_paused and not self._transport.is_closing():
            self._is_paused = bool(self._lines)
            (self._transport.pause_reading if self._lines else self._transport.resume_reading)()

    def close(self) -> None:
        self._line, self._ended = lambda _: None, lambda: None
        self._transport.close()


class LineWriter(asyncio.Protocol):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.is_full = False
        """Whether more than `limit` bytes are waiting for the other end to read them."""
        self.changed: Callable[[bool], None] = lambda _: None
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.WriteTransport, transport)
        self.transport.set_write_buffer_limits(self._limit)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()

    def pause_writing(self) -> None:
        self.is_full = True
        self.changed(True)

    def resume_writing(self) -> None:
        self.is_full = False
        self.changed(False)

    def write(self, line: bytes | None) -> None:
        if line and not self.transport.is_closing():
            self.transport.writelines((line, b"\n") if len(line) > LARGE_BYTES else (line + b"\n",))
