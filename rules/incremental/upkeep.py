"""Keeps the stores: gives each event to those that it can concern, and sweeps each when it is due."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rules import program as p
from rules.incremental.guards import clause_guards
from rules.incremental.index import Index
from rules.incremental.stores import Frame, Store, Undoable

Adder = Callable[[Frame], object]

_SWEEPS_PER_WINDOW = 8  # So a store holds at most an eighth more than its window does.


class Upkeep:
    def __init__(self) -> None:
        self.memo: dict[object, object] = {}
        """Scans that have been done for the event in hand."""
        self.due: float = float("inf")
        self._adders: defaultdict[int | None, list[tuple[int, Sequence[p.Literal], Adder]]] = defaultdict(list)
        self._count = 0
        self._sweeps: list[tuple[float, int, Store]] = []

    def add(self, store: Store | None, sign: int | None, literals: Sequence[p.Literal], adder: Adder) -> None:
        """`adder` runs at each event where `literals` may hold, before all the adders that were added before it.

        It may read their stores, which must not yet have the event.
        """
        self._count += 1
        self._adders[sign].append((self._count, literals, adder))
        if store is not None:
            self.expire(store)

    def expire(self, store: Store) -> None:
        self.due = float("-inf")
        self._sweeps.append((self.due, len(self._sweeps), store))

    def index(self, sign: int) -> Index[Adder]:
        entries = sorted(self._adders[sign] + self._adders[None], key=lambda entry: -entry[0])
        return Index([(adder, clause_guards(literals)) for _, literals, adder in entries])

    @contextmanager
    def supposing(self) -> Iterator[None]:
        stores = [store for _, _, store in self._sweeps if isinstance(store, Undoable)]
        for store in stores:
            store.swept = []
        try:
            yield
        finally:
            for store in stores:
                swept, store.swept = store.swept or [], None
                for entry in reversed(swept):
                    store.put_back(entry)

    def sweep(self, now: int) -> None:
        while self._sweeps[0][0] <= now:
            _, number, store = self._sweeps[0]
            store.sweep(now)
            heapq.heapreplace(self._sweeps, (now + store.keep // _SWEEPS_PER_WINDOW + 1, number, store))
        self.due = self._sweeps[0][0]
