"""Finds the values that have been tokenised before, in one pass however many there are."""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

from ingest.log.tokens import Entry

_MIN_BYTES, _MIN_DIGITS, _MAX_BYTES = 2, 4, 16 << 10
_DISTINCT_BYTES = 8
"""A value as long as this is taken even within a longer word."""
_MAX_IN_A_LEVEL = 1 << 16
_BYTES_TO_A_NEEDLE = 300
"""To search this many takes about as long as to index one value, or to start a search."""
_LETTER, _DIGIT = 1, 2
_CLASSES = bytes(_LETTER if bytes([b]).isalpha() else _DIGIT if bytes([b]).isdigit() else 0 for b in range(256))
_ONE_WORD = re.compile(rb"[A-Za-z0-9\x80-\xff]+")
_PLAIN = bytes(range(32, 127)).replace(b"'", b"")
_ONE_FORM = re.compile(rb"(?! )[%b]{%d,%d}+(?<! )" % (re.escape(_PLAIN), _MIN_DIGITS, _MAX_BYTES))

_Automaton = Callable[[bytes], Iterable[tuple[int, int, int]]]
"""It gives each match's number, start and end."""

# The first has no wheel for Python 3.15, and the second none for Linux on ARM.
if sys.version_info < (3, 15):
    from ahocorasick_rs import BytesAhoCorasick, Implementation

    def _automaton(needles: list[bytes]) -> _Automaton:
        built = BytesAhoCorasick(needles, implementation=Implementation.ContiguousNFA)
        return partial(built.find_matches_as_indexes, overlapping=True)
else:
    from daachorse import DoubleArrayAhoCorasick

    def _automaton(needles: list[bytes]) -> _Automaton:
        find = DoubleArrayAhoCorasick(needles).find_overlapping
        return lambda text: ((number, start, end) for start, end, number in find(text))


def _forms(value: bytes) -> Iterator[bytes]:
    yield (value := value.strip())
    if b"'" in value:
        yield value.replace(b"'", "\u2019".encode())
    if not value.isascii():
        text = value.decode(errors="replace")
        cases = text.upper(), text.title(), text.lower() if " " in text else text
        for form in (*cases, *(unicodedata.normalize(name, text) for name in ("NFC", "NFD"))):
            yield form.encode()


def _all_have_one_form(values: Sequence[bytes]) -> bool:
    """As `_ONE_FORM` on each, but several times as fast."""
    sizes, joined = [*map(len, values)], b"'%b'" % b"'".join(values)
    fit = bool(sizes) and min(sizes) >= _MIN_DIGITS and max(sizes) <= _MAX_BYTES
    return (
        fit and joined.translate(None, _PLAIN) == b"'" * (len(sizes) + 1) and not (b"' " in joined or b" '" in joined)
    )


def _is_part_of_more(text: bytes, start: int, end: int) -> bool:
    least = _DIGIT if end - start >= _DISTINCT_BYTES else _LETTER
    if start and _CLASSES[text[start - 1]] == _CLASSES[text[start]] >= least:
        return True
    return end < len(text) and _CLASSES[text[end - 1]] == _CLASSES[text[end]] >= least


class _Level(NamedTuple):
    needles: list[bytes]
    automaton: _Automaton
    searched_before: int


class KnownValues:
    """An automaton cannot grow, so there are several.

    Each costs every search a pass. The smaller ones are merged once those passes have cost as much as the merge will.
    """

    def __init__(self) -> None:
        self.by_spelling: dict[bytes, Entry] = {}
        self._lines: dict[bytes, Entry] = {}
        """Those of longer values. One has no token until it is met alone, and never that of the whole."""
        self._folded: dict[bytes, Entry] = {}
        self._new: list[bytes] = []
        self._levels: list[_Level] = []
        self._searched = 0
        """How many bytes have been."""

    def add_all(self, values: Sequence[bytes], entries: Sequence[Entry]) -> None:
        by_spelling, folded, new = self.by_spelling, self._folded, self._new
        have_one_form: Iterable[object]
        have_one_form = repeat(True) if _all_have_one_form(values) else map(_ONE_FORM.fullmatch, values)
        for value, entry, has_one_form in zip(values, entries, have_one_form, strict=False):
            if not has_one_form:
                self._add_forms(value, entry)
            elif by_spelling.setdefault(value, entry) is entry and (lower := value.lower()) not in folded:
                folded[lower := value if lower == value else lower] = entry
                new.append(lower)

    def _add_forms(self, value: bytes, entry: Entry) -> None:
        self._add(value, entry, self.by_spelling)
        for line in map(bytes.strip, value.split(b"\n")) if b"\n" in value else ():  # A stream may be cut there.
            if len(line) >= _DISTINCT_BYTES:
                self._add(line, Entry(b"", entry.kind, line, (), False, entry.tables, 0), self._lines)

    def _add(self, value: bytes, entry: Entry, by_spelling: dict[bytes, Entry]) -> None:
        for form in _forms(value):
            if (_MIN_DIGITS if form.isdigit() else _MIN_BYTES) <= len(form) <= _MAX_BYTES:
                by_spelling.setdefault(form, entry)
                if (lower := form.lower()) not in self._folded:
                    self._folded[lower] = entry
                    self._new.append(lower)

    def index(self) -> None:
        """Until then, `find` misses what has been added. A `find` in another thread may go on meanwhile."""
        while self._new:
            self._replace(len(self._levels), self._new[-_MAX_IN_A_LEVEL:])
            del self._new[-_MAX_IN_A_LEVEL:]
        levels, size, wasted, first = self._levels, 0, 0, None
        for at in reversed(range(len(levels))):
            if (size := size + len(levels[at].needles)) > _MAX_IN_A_LEVEL:
                break
            if wasted > _BYTES_TO_A_NEEDLE * size:
                first = at
            wasted += self._searched - levels[at].searched_before
        if first is not None:
            self._replace(first, [needle for level in levels[first:] for needle in level.needles])

    def _replace(self, first: int, needles: list[bytes]) -> None:
        self._levels = [*self._levels[:first], _Level(needles, _automaton(needles), self._searched)]

    def find(self, text: bytes) -> Iterator[tuple[int, int, Entry]]:
        """One word must be as it was spelt, or in capitals, since `Will` is a name and `will` is not."""
        lower, by_spelling = text.lower(), self.by_spelling
        self._searched += len(text) + _BYTES_TO_A_NEEDLE
        for needles, automaton, _ in self._levels:
            for number, start, end in automaton(lower):
                if not _is_part_of_more(text, start, end):
                    if entry := by_spelling.get(found := text[start:end]) or self._lines.get(found):
                        yield start, end, entry
                    elif found.isupper() or not _ONE_WORD.fullmatch(found):
                        yield start, end, self._folded[needles[number]]
