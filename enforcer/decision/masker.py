"""Masks secrets of a well-known form before a request is decided, so that rules see what is logged.

An agent can give anything the form of a secret, and an ordinary name may have it by chance. So a mask takes away
nothing that the policy tests:

- Text that the policy spells stays where it is, so each `like` and `==` that held still holds. It is no secret, since
  the policy is logged too.
- In a field that the policy compares with another field, the last mask is followed by a hash of the whole value. So
  values are equal after masking exactly if they were before.
- A field that the policy gives to a provider is not masked, since what the provider looks for is not known.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from compiler import tree
from ingest.secrets import MASK, well_known
from ingest.values import Entity

_COMPARING = ("==", "!=", "contains", "containsAll", "containsAny")
_HASH_BYTES = 12


def _fields(node: tree.Node) -> Iterator[str]:
    """The last name of each path that `node` reads."""
    match node:
        case tree.Attribute(name=name):
            yield name
        case tree.Asked(reference=reference):
            yield from reference.path[-1:]
        case _:
            for child in tree.children(node):
                yield from _fields(child)


class _Tested:
    """What a policy tests. A field is known by its last name, which errs towards hiding less from a rule."""

    def __init__(self, rules: Sequence[tree.Rule]) -> None:
        self.literals: set[str] = set()
        self.pieces: set[str] = set()
        self.compared: set[str] = set()
        self.provided: set[str] = set()
        for rule in rules:
            for node in tree.walk(rule):
                self._note(node)

    def _note(self, node: tree.Node) -> None:
        match node:
            case tree.Literal(value=str(text) | Entity(_, text)):
                self.literals.add(text)
            case tree.Like(pattern=pieces) | tree.Constraint(pattern=tuple(pieces)):
                self.pieces.update(filter(None, pieces))
            case tree.Constraint(path=path, term=tree.Name() | tree.Asked()):
                self.compared.add(path[-1])
            case tree.Asked():
                self.compared.update(_fields(node))
            case tree.Operation(name=name, operands=operands) if name in _COMPARING:
                if all(any(_fields(operand)) for operand in operands):
                    self.compared.update(_fields(node))
            case tree.ProviderCall():
                self.provided.update(_fields(node))


def _hidden(text: str, secrets: list[tuple[int, int]], pieces: set[str]) -> Iterator[tuple[int, int]]:
    """The spans of `secrets`, less each place where `text` has one of `pieces`."""
    is_shown = bytearray(len(text))
    for piece in pieces:
        at, shown = text.find(piece), b"\1" * len(piece)
        while at >= 0:
            is_shown[at : at + len(piece)] = shown
            at = text.find(piece, at + 1)
    for start, end in secrets:
        while (start := is_shown.find(0, start, end)) >= 0:
            stop = is_shown.find(1, start, end)
            yield start, (start := end if stop < 0 else stop)


class FormMasker:
    def __init__(self, rules: Sequence[tree.Rule]) -> None:
        self._rules = rules

    @cached_property
    def _tested(self) -> _Tested:
        return _Tested(self._rules)

    def masked(self, data: Any, *place: str) -> Any:
        """A copy of some JSON. `place` is its path in an event, such as `input`."""
        if isinstance(data, str):
            return self._text(data, place)
        if isinstance(data, dict):
            return {self._key(name): self.masked(item, *place, name) for name, item in data.items()}
        return [self.masked(item, *place) for item in data] if isinstance(data, list) else data

    def _key(self, name: str) -> str:
        """It always gets a hash, so that two keys do not become one."""
        return self._replaced(name, secrets, is_hashed=True) if (secrets := well_known(name)) else name

    def _text(self, text: str, place: tuple[str, ...]) -> str:
        if not (secrets := well_known(text)) or self._tested.provided.intersection(place):
            return text
        return self._replaced(text, secrets, is_hashed=not self._tested.compared.isdisjoint(place))

    def _replaced(self, text: str, secrets: list[tuple[int, int]], is_hashed: bool) -> str:
        if text in self._tested.literals:
            return text
        parts, done = [], 0
        for start, end in _hidden(text, secrets, self._tested.pieces):
            parts += [text[done:start], MASK]
            done = end
        if parts and is_hashed:
            whole = text.encode(errors="surrogatepass")
            parts.append("#" + hashlib.blake2b(whole, digest_size=_HASH_BYTES).hexdigest())
        return "".join([*parts, text[done:]])
