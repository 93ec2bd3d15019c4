"""Which files `find` deletes or hands to a command. A test that is not followed here may hold, so its files count."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

from ingest.tools.machine import Kind
from ingest.tools.words import Word

Truth: TypeAlias = bool | None
"""None is maybe."""

_STARTING = ("-exec", "-execdir", "-ok", "-okdir")
_BY_NAME = ("-name", "-iname", "-path", "-ipath", "-wholename")
_WITHOUT_VALUE = re.compile(
    r"-(d|depth|delete|empty|true|false|print0?|prune|quit|ls|xdev|mount|follow|daystart|no\w+|\w+able|\w+_race)"
)
_TYPES: dict[Kind, str] = {"file": "f", "directory": "d", "link": "l"}


class Node(NamedTuple):
    name: str
    words: tuple[Word, ...] = ()
    parts: tuple["Node", ...] = ()


class Found(NamedTuple):
    path: str
    """As `find` would print it."""
    kind: Kind
    is_empty: Callable[[], bool]


class Find:
    def __init__(self, arguments: list[Word]) -> None:
        self._rest, self.starts, self.primaries = deque(arguments), list[Word](), list[Node]()
        while self._rest and re.fullmatch(r"-[HLPEXsx]|-O\d|--", self._rest[0].text):
            self._rest.popleft()
        while self._rest and not re.fullmatch(r"-.+|[(!]", self._rest[0].text):
            self.starts.append(self._rest.popleft())
        self.starts = self.starts or [Word(".")]
        self._root = self._alternatives()
        while self._rest:  # After a `,`, or what `find` would reject, everything is taken to be reached.
            self._rest.popleft()
            self._root = Node(",", parts=(self._root, self._alternatives()))
        self.commands = [node for node in self.primaries if node.name in _STARTING]
        names = {node.name for node in self.primaries}
        self.deletes, self.picks_by_name = "-delete" in names, not names.isdisjoint(_BY_NAME)
        self._can_prune = names.isdisjoint(("-delete", "-depth", "-d"))
        self.least_depth, self.most_depth = self._depth("-mindepth") or 0, self._depth("-maxdepth")

    def _depth(self, name: str) -> int | None:
        given = [word.text for node in self.primaries if node.name == name for word in node.words]
        return int(given[-1]) if given and re.fullmatch(r"[0-9]{1,9}", given[-1]) else None

    def _takes(self, *texts: str) -> bool:
        if is_next := bool(self._rest) and self._rest[0].text in texts:
            self._rest.popleft()
        return is_next

    def _alternatives(self) -> Node:
        parts = [self._conjunction()]
        while self._takes("-o", "-or"):
            parts.append(self._conjunction())
        return Node("-o", parts=tuple(parts))

    def _conjunction(self) -> Node:
        parts = []
        while self._rest and self._rest[0].text not in ("-o", "-or", ")", ","):
            if not self._takes("-a", "-and"):
                parts.append(self._primary())
        return Node("-a", parts=tuple(parts))

    def _primary(self) -> Node:
        name, words = self._rest.popleft().text, list[Word]()
        if name in ("!", "-not") and self._rest:
            return Node("!", parts=(self._primary(),))
        if name == "(":
            inner = self._alternatives()
            self._takes(")")
            return inner
        if name in _STARTING:
            while self._rest and not self._takes(";") and not (words and words[-1].text == "{}" and self._takes("+")):
                words.append(self._rest.popleft())
        elif self._rest and name.startswith("-") and not _WITHOUT_VALUE.fullmatch(name):
            words.append(self._rest.popleft())
        self.primaries.append(node := Node(name, tuple(words)))
        return node

    def actions(self, files: Iterator[tuple[Found, int]]) -> Iterator[tuple[Node, Found]]:
        """Each `-delete` and command that may be reached. `files` have their depths, and parents come first."""
        pruned = set[str]()
        for found, depth in files:
            if depth and os.path.dirname(found.path) in pruned:
                pruned.add(found.path)
            elif depth >= self.least_depth:
                reached: list[tuple[Node, bool]] = []
                _evaluate(self._root, found, reached, is_sure=True)
                if self._can_prune and (Node("-prune"), True) in reached:
                    pruned.add(found.path.rstrip("/"))
                yield from ((node, found) for node, _ in reached if node.name != "-prune")


def _evaluate(node: Node, found: Found, reached: list[tuple[Node, bool]], is_sure: bool) -> Truth:
    """Adds to `reached` each action that may be, and whether it surely is."""
    if node.name == "!" and node.parts:
        truth = _evaluate(node.parts[0], found, reached, is_sure)
        return None if truth is None else not truth
    if node.name in ("-a", "-o", ","):
        deciding, is_doubtful = node.name == "-o", False
        for part in node.parts:
            truth = _evaluate(part, found, reached, is_sure and not is_doubtful)
            if truth is deciding and node.name != ",":
                return deciding
            is_doubtful |= truth is None
        return None if is_doubtful else not deciding
    if node.name in ("-delete", "-prune", *_STARTING):
        reached.append((node, is_sure))
        return True if node.name == "-prune" else None
    return _test(node, found)


def _test(node: Node, found: Found) -> Truth:
    text = node.words[0].text if node.words and node.words[0].is_known else None
    if node.name in _BY_NAME and text is not None and not re.search(r"\\|\[[:=.]", text):
        subject = os.path.basename(found.path.rstrip("/")) if node.name in ("-name", "-iname") else found.path
        if node.name.startswith("-i"):
            subject, text = subject.lower(), text.lower()
        return fnmatchcase(subject, text.replace("[^", "[!"))
    if node.name == "-type" and text is not None:
        return _TYPES[found.kind] in text
    if node.name == "-empty":
        return found.is_empty()
    return True if node.name in ("-maxdepth", "-mindepth", "-depth", "-print", "-print0", "-true") else None
