"""Joins and aggregates of windows, kept up to date as rows enter and leave them.

Each node takes changes, a row with +1 or -1, and passes on the changes to its own result. A row is in a node's input
at most once. Every change can be undone by its opposite, which is how the event in hand is counted and then forgotten.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from ingest.extensions import LONG_MAX, LONG_MIN
from ingest.values import Key
from rules.incremental.stores import Frame, Row, Undoable

Sink = Callable[[Row, int], None]
Pick = Callable[[Row], Any]
Rows = Callable[[Frame], Iterable[Row]]


class Node:
    sink: Sink


class Grouped(dict[Key, set[Row]]):
    def change(self, key: Key, row: Row, sign: int) -> None:
        rows = self.get(key)
        if rows is None:
            self[key] = {row}
        elif sign > 0:
            rows.add(row)
        elif len(rows) > 1:
            rows.remove(row)
        else:
            del self[key]


class Window(Node, Undoable):
    """The rows of the last `keep` seconds, less those that a later event has ended. `ended` gives keys by `pick`."""

    def __init__(self, keep: int, rows: Rows, ended: Rows | None = None, pick: Pick = tuple) -> None:
        self.keep = keep
        self._rows, self._ended, self._pick = rows, ended, pick
        self._times: OrderedDict[Row, int] = OrderedDict()
        self._by_key = Grouped()
        self._safe_until = float("-inf")

    def add(self, frame: Frame) -> None:
        for row in self._rows(frame):
            if row in self._times:
                self._times.move_to_end(row)
            else:
                self._changed(row, 1)
            self._times[row] = frame.time

    def end(self, frame: Frame) -> None:
        for row in self._ending(frame):
            del self._times[row]
            self._changed(row, -1)

    def sweep(self, now: int) -> None:
        if now <= self._safe_until:
            return
        for_all = now + self.keep
        while self._times:
            row, time = next(iter(self._times.items()))
            if time + self.keep >= now:
                for_all = time + self.keep
                break
            if self.swept is not None:
                self.note((row, time))
            del self._times[row]
            self._changed(row, -1)
        if self.swept is None:
            self._safe_until = for_all

    def put_back(self, entry: tuple[Row, int]) -> None:
        row, self._times[entry[0]] = entry
        self._times.move_to_end(row, last=False)
        self._changed(row, 1)

    def pending(self, frame: Frame) -> list[tuple[Sink, Row, int]]:
        """The changes that the event in hand would make."""
        rows = self._rows(frame)
        changes = [(self.sink, row, 1) for row in rows if row not in self._times] if rows else []
        if self._ended:
            changes += [(self.sink, row, -1) for row in self._ending(frame) if row not in rows]
        return changes

    def _ending(self, frame: Frame) -> list[Row]:
        assert self._ended
        return [row for key in self._ended(frame) for row in self._by_key.get(key, ())]

    def _changed(self, row: Row, sign: int) -> None:
        if self._ended:
            self._by_key.change(self._pick(row), row, sign)
        self.sink(row, sign)


class Join(Node):
    def __init__(self, left_key: Pick, right_key: Pick, extra: Pick) -> None:
        self._left_key, self._right_key, self._extra = left_key, right_key, extra
        self._left, self._right = Grouped(), Grouped()

    def left(self, row: Row, sign: int) -> None:
        key = self._left_key(row)
        self._left.change(key, row, sign)
        for extra in self._right.get(key, ()):
            self.sink(row + extra, sign)

    def right(self, row: Row, sign: int) -> None:
        key, extra = self._right_key(row), self._extra(row)
        self._right.change(key, extra, sign)
        for left in self._left.get(key, ()):
            self.sink(left + extra, sign)


class Map(Node):
    """Tests each row, and may add columns to it."""

    def __init__(self, solve: Callable[[Row], Iterable[Row]]) -> None:
        self._solve = solve

    def change(self, row: Row, sign: int) -> None:
        for result in self._solve(row):
            self.sink(result, sign)


class Totals:
    """For each group, the count or sum of its rows. With `distinct`, rows that agree on those columns count once."""

    def __init__(self, group: Pick, distinct: Pick | None, summed: int | None) -> None:
        self._group, self._distinct, self._summed = group, distinct, summed
        self._support: dict[Row, int] = {}
        self.totals: dict[Row, int] = {}
        self.changed: Callable[[Row, int, int], None] | None = None

    def change(self, row: Row, sign: int) -> None:
        if self._distinct:
            seen = self._distinct(row)
            before = self._support.pop(seen, 0)
            if before + sign:
                self._support[seen] = before + sign
                if before:
                    return
        amount = 1 if self._summed is None else row[self._summed] if type(row[self._summed]) is int else 0
        group = self._group(row)
        old = self.totals.pop(group, 0)
        if new := old + sign * amount:
            self.totals[group] = new
        if self.changed:
            self.changed(group, old, new)


class Lookup(Node):
    """Adds its group's total to each row, as a last column; or, if `absent`, keeps the rows whose total is zero."""

    def __init__(self, key: Pick, totals: Totals, absent: bool) -> None:
        self._key, self._totals, self._absent = key, totals.totals, absent
        self._rows = Grouped()
        totals.changed = self._total_changed

    def change(self, row: Row, sign: int) -> None:
        key = self._key(row)
        self._rows.change(key, row, sign)
        self._emit(row, self._totals.get(key, 0), sign)

    def _emit(self, row: Row, total: int, sign: int) -> None:
        if not self._absent:
            self.sink((*row, max(LONG_MIN, min(total, LONG_MAX))), sign)
        elif not total:
            self.sink(row, sign)

    def _total_changed(self, key: Row, old: int, new: int) -> None:
        if old != new and not (self._absent and old and new):
            for row in self._rows.get(key, ()):
                self._emit(row, old, -1)
                self._emit(row, new, 1)


class View:
    def __init__(self, windows: list[Window], totals: Totals) -> None:
        self._windows, self._totals = windows, totals.totals

    def total(self, frame: Frame, group: Row) -> int:
        changes = []
        for window in self._windows:
            window.sweep(frame.time)
            changes += window.pending(frame)
        for sink, row, sign in changes:
            sink(row, sign)
        total = self._totals.get(group, 0)
        for sink, row, sign in changes:
            sink(row, -sign)
        return total
