"""What bash makes of a word: quotes, `~`, braces, patterns, and those variables whose values the line itself gives."""

import codecs
import glob
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from ingest.tools.call import MAX_EFFECTS, NotUnderstood

_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|\$'(?P<ansi>(?:[^'\\]|\\.)*+)'|\$?"(?P<double>(?:[^"\\]|\\.)*+)"|\\(?P<escaped>.)"""
    r"|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)\}|(?P<bare>[^\s'\"$`\\<>();&|]+|\$(?=\Z|[/.,:=%]))",
    re.DOTALL | re.ASCII,
)
_IN_DOUBLE = re.compile(
    r"""\\(?P<escaped>[$`"\\\n])|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)\}"""
    r"|(?P<bare>[^$`\\]+|\\|\$(?![\w{(\[@*#?$!-]))",
    re.ASCII,
)
_SIMPLE_ESCAPES = re.compile(r"(?:[^\\]|\\[abfnrtv\\'\"]|\\x(?!00)[0-7][0-9a-fA-F]|\\(?!000)[01][0-7]{2})*+")
_MAX_PIECES, _MAX_BRACED_CHARS = 1000, 16_384

Char = tuple[str, bool]
"""Some text, and whether it is quoted."""


class Word(NamedTuple):
    text: str
    is_known: bool = True
    """If not, its value is known only when the line runs, and `text` is how it is written."""


class _Unknown(Exception):
    pass


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(text):
        if not (found := pattern.match(text, at)) or not found.lastgroup:
            raise _Unknown
        yield found.lastgroup, found[found.lastgroup]
        at = found.end()


def _pieces(written: str, variables: Mapping[str, str], in_double: bool = False) -> Iterator[Char]:
    for kind, text in _matches(_IN_DOUBLE if in_double else _PIECE, written):
        if kind == "double":
            yield from (("", True), *_pieces(text, variables, in_double=True))
        elif kind in ("name", "braced"):
            # Outside quotes a value is split and matched, which is followed only where it changes nothing.
            if text not in variables or not (in_double or re.fullmatch(r"[^\s*?\[\\]+", variables[text])):
                raise _Unknown
            yield variables[text], True
        elif kind == "ansi":
            if not _SIMPLE_ESCAPES.fullmatch(text):
                raise _Unknown
            yield codecs.decode(text.encode("latin-1", "backslashreplace"), "unicode_escape"), True
        elif kind == "bare" and not in_double:
            yield from ((part, False) for part in re.split(r"([{},])", text) if part)
        elif text != "\n" or kind != "escaped":
            yield text, True


def _without_braces(pieces: list[Char], room: list[int]) -> list[list[Char]]:
    marks: list[list[int]] = []
    groups = []
    for at, piece in enumerate(pieces):
        if piece == ("{", False):
            marks.append([at])
        elif marks and piece in ((",", False), ("}", False)):
            marks[-1].append(at)
            groups += [marks.pop()] if piece[0] == "}" else []
    if len(groups) > _MAX_PIECES:
        raise _Unknown
    if any(len(group) == 2 and ".." in "".join(t for t, _ in pieces[group[0] : group[1]]) for group in groups):
        raise _Unknown
    if ("}", False) in pieces and (",", False) in pieces and any(len(group) == 2 for group in groups):
        raise _Unknown
    if not (group := min((group for group in groups if len(group) > 2), default=None)):
        return [pieces]
    room[0] -= len(group)
    if room[0] < 0 or len(pieces) > _MAX_PIECES:
        raise _Unknown
    if sum(len(text) for text, _ in pieces) > _MAX_BRACED_CHARS:
        raise NotUnderstood(f"A word with braces is over the limit of {_MAX_BRACED_CHARS:,} characters")
    before, after = pieces[: group[0]], pieces[group[-1] + 1 :]
    options = (pieces[start + 1 : end] for start, end in pairwise(group))
    return [word for option in options for word in _without_braces(before + option + after, room)]


def alternatives(pattern: str) -> list[str]:
    """The patterns that a search tool's braces stand for."""
    parts = re.findall(r"\\.|[{},]|[^{},\\]+|\\", pattern, re.DOTALL)
    try:
        found = _without_braces([(part, False) for part in parts], [MAX_EFFECTS])
    except _Unknown:
        raise NotUnderstood("The braces of the pattern cannot be followed. Write it more plainly") from None
    return ["".join(text for text, _ in pieces) for pieces in found]


def _with_home(pieces: list[Char], home: str | None) -> list[Char]:
    first, is_quoted = pieces[0]
    if is_quoted or not first.startswith("~"):
        return pieces
    if home is None or not (first.startswith("~/") or (first == "~" and len(pieces) == 1)):
        raise _Unknown
    return [(home, True), (first[1:], False), *pieces[1:]]


def expanded(written: str, variables: Mapping[str, str], matches: Callable[[str], list[str] | None]) -> list[Word]:
    """`matches` gives the files that fit a pattern, or None if it cannot tell."""
    with suppress(_Unknown):
        if re.search(r"\$\w+\{|^\w+=(.*:)?~", written):  # Braces would lengthen the name, and this `~` may expand.
            raise _Unknown
        words: list[Word] = []
        for pieces in filter(None, _without_braces([*_pieces(written, variables)], [MAX_EFFECTS])):
            pieces, found = _with_home(pieces, variables.get("HOME")), list[str]()
            if any(not is_quoted and re.search(r"[*?\[]", text) for text, is_quoted in pieces):
                pattern = "".join(glob.escape(text) if is_quoted else text for text, is_quoted in pieces)
                listed = None if "[[:" in pattern else matches(pattern.replace("[^", "[!"))
                if listed is None or len(listed) > MAX_EFFECTS:
                    raise _Unknown
                found = listed
            words += map(Word, found or ["".join(text for text, _ in pieces)])
        return words
    return [Word(written, is_known=False)]
