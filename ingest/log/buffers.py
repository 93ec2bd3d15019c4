"""A buffer: the rows of requests that a run has decided by itself, until `serve` has put them in the journal.

It is a file of frames. `serve` makes it, locks it and reads it. One run appends to it, before it lets the effect of a
request be seen, so a row outlives both processes. Such a row has no number yet, and so only the random part of its id.

`serve` *seals* a buffer by making the file longer than its capacity. The kernel puts that in order with each append. A
frame that lands beyond the capacity is void, and its writer sees that from the file's offset. So neither process ever
waits for the other, and once a buffer is sealed, all that it will ever hold can be read.

A buffer whose `serve` has died is an *orphan*. Those of its rows that the log lacks come next in the history.
"""

import errno
import fcntl
import heapq
import os
import re
import resource
import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ingest.errors import StateError
from ingest.log.row import Row
from ingest.log.state import BUFFER, FORMAT, private_file, require_format

if TYPE_CHECKING:
    from ingest.log.store import Connection

CAPACITY = 512 << 10
RANDOM_CHARS = 16
"""How long the random part of a request's id is."""

_MAGIC = b"enforcer buffer "
_FILE_HEAD = b"%s%04d\n" % (_MAGIC, FORMAT)
_NAME = re.compile(rf"{BUFFER}\.(\d+)")
_HEAD = struct.Struct("<II")  # A frame's length and checksum.


class Ending(Struct, array_like=True, gc=False):
    """Where an outcome's row differs from its request's, besides having no verdict."""

    kind: str
    output: str | None
    layout: str | None
    error: str | None


class Frame(Struct, array_like=True, gc=False):
    """The requests of one operation, their outcomes, or both. They are recorded together or not at all."""

    time_ns: int
    order: int
    """The monotonic clock's time, by which buffers are merged."""
    ids: list[str]
    """The random part of each request's id."""
    ticket: int
    """The run's number for an operation whose requests and outcomes are in two frames, and otherwise 0."""
    outputs: list[dict[str, Any] | None]
    """In the first of two, each request's output if all goes well, or None where it will have no outcome."""
    endings: list[Ending | None]
    """Unless it is the first of two, each request's, or None where it has no outcome."""
    requests: msgspec.Raw
    """Their rows, packed. These end the frame with a byte that is not zero, so sealing completes no broken frame."""

    @property
    def has_new_requests(self) -> bool:
        return not (self.ticket and self.endings)

    def rows(self) -> list[Row]:
        """With the frame's time, and with the random part for an id."""
        requests = _unpack_rows(self.requests)
        rows = [*requests] if self.has_new_requests else []
        for row, random in zip(requests, self.ids, strict=True):
            row.time_ns, row.request_id = self.time_ns, random
        for row, ending in zip(requests, self.endings, strict=False):
            if ending:
                outcome = replace(row, kind=ending.kind, output=ending.output, layout=ending.layout, error=ending.error)
                outcome.extra = outcome.verdict = outcome.cause = outcome.rules = outcome.reason = outcome.errors = None
                rows.append(outcome)
        return rows


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode
_unpack_rows = msgspec.msgpack.Decoder(list[Row]).decode
by_order = attrgetter("order")


def pack_rows(rows: list[Row]) -> msgspec.Raw:
    return msgspec.Raw(_encode(rows))


def _frames(data: bytes, at: int = 0) -> tuple[list[Frame], int]:
    """The complete frames from `at`, and where they end."""
    frames = []
    while (start := at + _HEAD.size) <= len(data):
        length, checksum = _HEAD.unpack_from(data, at)
        packed = data[start : start + length]
        if not length or len(packed) < length or zlib.crc32(packed) != checksum:
            break
        frames.append(_decode(packed))
        at = start + length
    return frames, at


class Writer:
    """A run's end of a buffer."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        self._end = len(_FILE_HEAD)

    def append(self, frame: Frame) -> bool:
        """Whether the frame has been recorded. If not, no later one will be."""
        packed = _encode(frame)
        end, self._end = self._end + _HEAD.size + len(packed), CAPACITY
        try:
            if end <= CAPACITY:
                os.write(self.descriptor, _HEAD.pack(len(packed), zlib.crc32(packed)) + packed)
                if os.lseek(self.descriptor, 0, os.SEEK_CUR) == end:
                    self._end = end
                    return True
        except OSError:
            pass
        return False

    def close(self) -> None:
        os.close(self.descriptor)


class Buffer:
    """The end of the state directory's writer. Its lock tells readers that this is no orphan."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor, self._at = path, descriptor, len(_FILE_HEAD)

    @classmethod
    def create(cls, state: Path, number: int) -> Self:
        if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] <= CAPACITY:  # It could not be sealed.
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        path = state / f"{BUFFER}.{number}"
        buffer = cls(path, descriptor := private_file(path, os.O_EXCL))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.write(descriptor, _FILE_HEAD) < len(_FILE_HEAD):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            buffer.remove()
            raise
        return buffer

    @classmethod
    def take_over(cls, path: Path) -> Self:
        """An orphan, sealed, since its run may not yet know that `serve` has died."""
        buffer = cls(path, descriptor := private_file(path))
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        buffer.seal()
        return buffer

    def read(self) -> list[Frame]:
        """The frames that have come since the last call."""
        unread = min(os.lseek(self._descriptor, 0, os.SEEK_END), CAPACITY) - self._at
        if unread <= 0:
            return []
        frames, length = _frames(os.pread(self._descriptor, unread, self._at))
        self._at += length
        return frames

    def seal(self) -> None:
        os.ftruncate(self._descriptor, CAPACITY + 1)

    def close(self) -> None:
        os.close(self._descriptor)

    def remove(self) -> None:
        with suppress(OSError):  # The next start would find nothing new in it.
            self.path.unlink()
        self.close()


def files(state: Path) -> list[Path]:
    try:
        return sorted(state / name for name in os.listdir(state) if _NAME.fullmatch(name))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StateError(f"cannot read {state}: {error.strerror}") from None


def rows_of(paths: Iterable[Path], *, only_orphans: bool) -> list[Row]:
    """The rows of these buffers, in the order in which they happened."""
    each = []
    for path in paths:
        try:
            with path.open("rb") as file:
                if only_orphans:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                data = file.read(CAPACITY)
        except (FileNotFoundError, BlockingIOError):
            continue
        except OSError as error:
            raise StateError(f"cannot read {path}: {error.strerror}") from None
        if version := re.match(rb"%s(\d{4})\n" % _MAGIC, data):
            require_format(int(version[1]), path)
        each.append(_frames(data, len(_FILE_HEAD))[0])
    return [row for frame in heapq.merge(*each, key=by_order) for row in frame.rows()]


def unrecorded(rows: list[Row], connection: "Connection", log: str) -> list[Row]:
    """Those of `rows` that the query `log` lacks, with the numbers, times and ids that they get as its next rows."""
    ((seq, time_ns),) = connection.execute(f"SELECT coalesce(max(seq), 0), max(time_ns) FROM ({log})").fetchall()
    query = f"""SELECT request_id, verdict IS NULL FROM ({log})
        WHERE right(request_id, {RANDOM_CHARS}) IN (SELECT unnest(string_split(?, ' ')))"""
    found = connection.execute(query, [" ".join(row.request_id or "" for row in rows)]).fetchall()
    ids = {request_id[-RANDOM_CHARS:]: request_id for request_id, _ in found}
    logged = {(request_id[-RANDOM_CHARS:], is_outcome) for request_id, is_outcome in found}
    new = [row for row in rows if (row.request_id, row.verdict is None) not in logged]
    for row in new:
        row.seq, row.time_ns = seq, time_ns = seq + 1, max(row.time_ns, (time_ns or 0) + 1)
        row.request_id = ids.setdefault(row.request_id, f"{seq}-{row.request_id}")
    return new
