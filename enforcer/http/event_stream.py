"""Server-sent events, taken out of a body that comes in pieces."""

import io
import re
from collections.abc import Iterator

from enforcer.http.refusals import Malformed

_KEPT = re.compile(rb"event(?::.*)?|id(?::[^\0]*)?|retry: ?[0-9]+")
_OTHER_TYPE = re.compile(rb"(?m)^event:(?! ?(?:message)?$)")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def is_message(fields: bytes) -> bool:
    """Whether an event is of the default type."""
    return not _OTHER_TYPE.search(fields)


class EventReader:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line, self._data = io.BytesIO(), io.BytesIO()  # Unlike a `bytearray`, each gives its bytes with no copy.
        self._fields: dict[bytes, bytes] = {}
        self._after_return, self._mark = False, _BYTE_ORDER_MARK

    @property
    def held(self) -> int:
        return self._line.tell() + self._data.tell() + sum(map(len, self._fields.values()))

    def feed(self, piece: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Each event that is now complete: its other fields as lines, and its data."""
        if piece:
            follows_return, self._after_return = self._after_return, piece.endswith(b"\r")
            if follows_return:  # A line's end may be cut between its CR and its LF.
                piece = piece.removeprefix(b"\n")
        for part in piece.splitlines(keepends=True):
            self._line.write(text := part.rstrip(b"\r\n"))
            if self.held > self._limit:
                raise Malformed(f"an event is larger than the limit of {self._limit:,} bytes")
            if len(text) == len(part):
                return
            line, self._line, self._mark = self._line.getvalue().removeprefix(self._mark), io.BytesIO(), b""
            if line.startswith(b"data:") or line == b"data":
                self._data.writelines((memoryview(line)[5 + line.startswith(b" ", 5) :], b"\n"))
            elif _KEPT.fullmatch(line):
                self._fields[line.partition(b":")[0]] = line + b"\n"
            elif not line:
                fields, data, self._fields, self._data = self._fields, self._data, {}, io.BytesIO()
                data.truncate(max(0, data.tell() - 1))
                yield b"".join(fields.values()), data.getvalue()
