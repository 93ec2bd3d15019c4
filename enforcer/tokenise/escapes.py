"""Text as it reads once its escapes are undone: those of URLs and forms, of HTML, and of JSON within a string."""

import html
import json
import re
from array import array
from bisect import bisect_right
from functools import lru_cache
from itertools import chain

SEPARATOR = b"\n\xff\n"
"""It joins texts that are searched together. No value has it, since it is not UTF-8."""

_HEX = rb"[0-9A-Fa-f]"
_SURE = (
    rb"%(?:@){2}|&(?:#[0-9]{1,7}|#[xX](?:@){1,6}|[A-Za-z][A-Za-z0-9]{1,10});"
    rb"""|\\(?:u[dD][89abAB](?:@){2}\\u(?:@){4}|u(?:@){4}|x(?:@){2}|["'\\/bfnrt])|\xc2\xa0"""
).replace(b"(?:@)", _HEX)
_IN_NO_EMAIL = rb"(?![\w.+-]{1,64}@)"
_PREFILTER = re.compile(_SURE + rb"|\+(?<=[A-Za-z]\+)%b[A-Za-z]" % _IN_NO_EMAIL)
_ESCAPE = re.compile(_SURE + rb"|\+(?<=[\w).,]\+)" + _IN_NO_EMAIL)
_STARTS = b"%&\\\xc2+"
"""To look for these first is much faster."""
_LITERAL = {b"+": b" ", b"\xc2\xa0": b" ", b"\\'": b"'"}


@lru_cache(1024)
def _unescaped(escape: bytes) -> bytes:
    if escape in _LITERAL:
        return _LITERAL[escape]
    if escape.startswith((b"%", b"\\x")):
        return bytes([int(escape[-2:], 16)])
    text: str = html.unescape(escape.decode()) if escape.startswith(b"&") else json.loads(b'"%b"' % escape)
    return text.encode(errors="replace")


def unescaped(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda escape: _unescaped(escape[0]), text)


class Unescaped:
    """Those texts of a block that have an escape, with it undone, and a way back to their places in the block."""

    def __init__(self, block: bytes) -> None:
        self._offsets, self._source_offsets = array("q"), array("q")
        text, end = bytearray(), 0 if any(start in block for start in _STARTS) else len(block)
        while sign := _PREFILTER.search(block, end):
            start = found + len(SEPARATOR) if (found := block.rfind(SEPARATOR, 0, sign.start())) >= 0 else 0
            end = found if (found := block.find(SEPARATOR, start)) >= 0 else len(block)
            for escape in chain(_ESCAPE.finditer(block, start, end), [None]):
                self._offsets.append(len(text))
                self._source_offsets.append(start)
                text += (
                    block[start : escape.start()] + _unescaped(escape[0]) if escape else block[start:end] + SEPARATOR
                )
                start = escape.end() if escape else end
        self.text = bytes(text)

    def source(self, offset: int) -> int:
        """Where in the block this place in the text comes from."""
        index = bisect_right(self._offsets, offset) - 1
        return self._source_offsets[index] + offset - self._offsets[index]
