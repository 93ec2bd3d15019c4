"""Decompresses a body as it comes, so that it can be searched.

Servers send `deflate` both with zlib's header and without it. zlib tells its own header from gzip's, but refuses data
that has neither, so it is asked about the first two bytes. urllib3's decoders take all three forms, but they give a
body that was cut off as if it were whole.
"""

import zlib
from collections.abc import Iterator

from enforcer.tokenise import Unprotectable

PIECE_BYTES = 256 << 10

_GZIP_OR_ZLIB, _NO_HEADER = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS


def _format_of(start: bytes) -> int:
    try:
        zlib.decompressobj(_GZIP_OR_ZLIB).decompress(start)
    except zlib.error:
        return _NO_HEADER
    return _GZIP_OR_ZLIB


class Inflater:
    def __init__(self, codings: list[bytes]) -> None:
        codings = [coding for coding in codings if coding != b"identity"]
        if codings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise Unprotectable("it is compressed, and not once with gzip or deflate")
        self._is_compressed, self._start = bool(codings), b""
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes, is_last: bool) -> Iterator[bytes]:
        """In pieces of a bounded size, however well it was compressed."""
        if not self._is_compressed:
            yield data
            return
        data, self._start, piece = self._start + data, b"", b""
        while data or (len(piece) == PIECE_BYTES and self._member):
            if self._member is None:
                if len(data) < 2:
                    self._start = data
                    break
                self._member = zlib.decompressobj(_format_of(data[:2]))
            try:
                piece = self._member.decompress(data, PIECE_BYTES)
            except zlib.error:
                raise Unprotectable("it is not compressed as it says") from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            self._member = None if self._member.eof else self._member
            yield piece
        if is_last and (self._member or self._start):
            raise Unprotectable("its compressed data is cut off")
