"""JSON text whose strings and numbers can be replaced without walking it, and without its ceasing to be JSON.

Valid JSON has no control characters but its white space, so three of them can stand for other things meanwhile.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from enforcer.tokenise import Unprotectable

PIECE_BYTES = 512 << 10

_COMMA_OR_QUOTE = re.compile(rb'[,"]')
_TOKEN_QUOTE, _BACKSLASH, _QUOTE = b"\x01", b"\x02", b"\x03"
_NUMBER = re.compile(rb"[-0-9](?<![\w.+-].)[-+.0-9eE]{3,}")
_SURROGATES = re.compile(rb"(?i)\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))")


class Fraction(float):
    """It is written again as it came."""

    text: str


def _fraction(text: str) -> Fraction:
    number = Fraction(text)
    number.text = text
    return number


_decoder = msgspec.json.Decoder(float_hook=_fraction)
_encoder = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.text))
encode, encode_lines = _encoder.encode, _encoder.encode_lines


def _whole_characters(data: bytes) -> bytes:
    """JavaScript leaves half a surrogate pair when it cuts a string."""
    return _SURROGATES.sub(lambda found: b"\\ufffd" if found[1] else found[0], data)


def documents(data: bytes) -> list[Any] | None:
    """None unless it is nothing but whole JSON values."""
    try:
        try:
            return _decoder.decode_lines(data)
        except ValueError:
            return _decoder.decode_lines(_whole_characters(data)) if re.search(rb"\\u[dD]", data) else None
    except ValueError:
        return None
    except RecursionError:
        raise Unprotectable("its JSON is nested too deeply") from None


def is_container(data: bytes) -> bool:
    return data.lstrip()[:1] in (b"[", b"{") and documents(data) is not None


def string_of(literal: bytes) -> bytes:
    return msgspec.json.decode(_whole_characters(literal), type=str).encode()


def escaped(text: bytes) -> bytes:
    return encode(text.decode(errors="replace"))[1:-1]


def placed(token: bytes) -> msgspec.Raw:
    """To put in a document. Once that is encoded, a `JsonText` does not take it for text of the reply's own."""
    return msgspec.Raw(_TOKEN_QUOTE + token + _TOKEN_QUOTE)


def _restored(data: bytes) -> bytes:
    return data.replace(_BACKSLASH, b"\\\\").replace(_QUOTE, b'\\"')


class JsonText:
    """It is searched a piece at a time, since a piece that is split takes many times its size."""

    def __init__(self, valid: bytes) -> None:
        self.has_escapes = b"\\" in valid
        if self.has_escapes:
            valid = valid.replace(b"\\\\", _BACKSLASH).replace(b'\\"', _QUOTE)
        self.pieces: list[bytes] = []
        """No cut is within a string or a number."""
        start = 0
        while start < len(valid):
            end = _cut(valid, start, start + PIECE_BYTES)
            self.pieces.append(valid[start:end])
            start = end


def _cut(valid: bytes, start: int, least: int) -> int:
    """The first place from `least` that follows a string or a comma. `start` is outside any string."""
    if valid.count(b'"', start, least) % 2:
        return valid.index(b'"', least) + 1
    if not (found := _COMMA_OR_QUOTE.search(valid, least)):
        return len(valid)
    return found.end() if found[0] == b"," else valid.index(b'"', found.end()) + 1


class Piece:
    def __init__(self, piece: bytes, has_escapes: bool) -> None:
        self._has_escapes, self._parts = has_escapes, piece.split(b'"')
        self._strings, self._rest = self._parts[1::2], b'"'.join(self._parts[::2])
        self._numbers = dict.fromkeys(_NUMBER.findall(self._rest))
        self._escaped: dict[bytes, bytes] = {}
        strings = dict.fromkeys(self._strings)
        if self._has_escapes:
            found = filter(re.compile(rb"[\\\x02\x03]").search, strings)
            self._escaped = {raw: string_of(b'"%b"' % _restored(raw)) for raw in found}
        self.texts = [*map(self._escaped.get, strings, strings), *self._numbers]
        """Each string, keys included, and each number of some length."""

    def changed(self, changes: Mapping[bytes, bytes]) -> bytes:
        """A number that changes becomes a string."""
        parts, strings = self._parts, self._strings
        if not self._numbers.keys().isdisjoint(changes):
            rest = _NUMBER.sub(lambda n: bytes(placed(changes[n[0]])) if n[0] in changes else n[0], self._rest)
            parts[::2] = rest.split(b'"')
        if self._escaped:
            spelt = {raw: escaped(changes[text]) if text in changes else raw for raw, text in self._escaped.items()}
            changes = {**changes, **spelt}
        parts[1::2] = map(changes.get, strings, strings)
        data = b'"'.join(parts).replace(_TOKEN_QUOTE, b'"')
        return _restored(data) if self._has_escapes else data
