"""The events as pyDatalog facts, with an index from each fact to the positions that have it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from rules.datalog import engine

Fact: TypeAlias = tuple[Any, ...]
"""A predicate's name, and its arguments but for the position."""

POSITION: Fact = ("position",)
"""Every position has this one."""


class Moment(Struct):
    time: int
    """In seconds."""
    facts: frozenset[Fact]
    derived: dict[object, list[engine.Row]] = {}
    """The answers to some questions about this position, which no later event can change."""


class History:
    """Unless it is `ordered`, time may go back from one position to the next."""

    def __init__(self, ordered: bool) -> None:
        self.ordered = ordered
        self.now = -1
        """The last position."""
        self._moments: dict[int, Moment] = {}
        self._positions: dict[Fact, list[int]] = {}

    def __getitem__(self, position: int) -> Moment:
        return self._moments[position]

    def append(self, time: int, facts: Sequence[Fact]) -> None:
        self.now += 1
        self._moments[self.now] = moment = Moment(time, frozenset([POSITION, *facts]))
        for fact in moment.facts:
            engine.define(engine.literal(fact[0], self.now, *fact[1:]))
            self._positions.setdefault(fact, []).append(self.now)

    def pop(self) -> None:
        self._retract(self.now)
        self.now -= 1

    def drop_before(self, time: int) -> None:
        while self._moments and self[oldest := self._positions[POSITION][0]].time < time:
            self._retract(oldest)

    def _retract(self, position: int) -> None:
        """The first position or the last."""
        for fact in self._moments.pop(position).facts:
            engine.retract(engine.literal(fact[0], position, *fact[1:]))
            self._positions[fact].pop(-1 if position == self.now else 0)
            if not self._positions[fact]:
                del self._positions[fact]

    def back_from(self, last: int, earliest: float, facts: Sequence[Fact]) -> Iterator[int]:
        """The positions, from `last` back, that have all of `facts` and a time no earlier than `earliest`."""
        rarest = min((self._positions.get(fact, []) for fact in (POSITION, *facts)), key=len)
        for place in reversed(range(bisect_right(rarest, last))):
            moment = self[rarest[place]]
            if moment.time < earliest and self.ordered:
                return
            if moment.time >= earliest and moment.facts.issuperset(facts):
                yield rarest[place]
