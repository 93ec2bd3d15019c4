"""Where in the history a predicate holds.

pyDatalog is asked about one position at a time, only about those whose facts could match, and about each only once.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct

from rules.datalog.engine import FREE, Row, ask
from rules.datalog.history import Fact, History

Amount: TypeAlias = Callable[[Row], int]


class Sought(Struct, frozen=True, eq=False):
    """A predicate whose first argument is a position. It holds only at visible ones."""

    name: str
    reach: int
    """How many seconds before the request it can matter."""
    implied: Callable[[Row], Sequence[Fact]] = lambda _: ()
    """The facts that a position must have, for it to hold there with these other arguments."""


class Search:
    """The searches for one request, which is at the last position. It sees positions that have all of `visible`."""

    def __init__(self, history: History, visible: Sequence[Fact]) -> None:
        self._history, self._visible = history, visible
        self._rows: dict[tuple[Sought, int, Row], list[Row]] = {}
        self._lasts: dict[tuple[Sought, Row], dict[int, int | None]] = {}
        self._running: dict[tuple[Amount, Row], tuple[list[tuple[int, int]], list[int]]] = {}

    def _candidates(self, sought: Sought, values: Row, last: int, earliest: float) -> Iterator[int]:
        return self._history.back_from(last, earliest, [*self._visible, *sought.implied(values)])

    def _earliest(self, sought: Sought) -> float:
        history = self._history
        return history[history.now].time - sought.reach if history.ordered else float("-inf")

    def _rows_at(self, sought: Sought, position: int, values: Row) -> list[Row]:
        # A request reaches a predicate only through its arguments, and through what is visible, which is the same for
        # all requests that see this position. So an answer is true for later requests too. It is kept for them only if
        # its arguments are the event's own values, which are few.
        moment = self._history[position]
        if (sought, values) in moment.derived:
            return moment.derived[sought, values]
        if (sought, position, values) not in self._rows:
            self._rows[sought, position, values] = ask(sought.name, position, *values)
            if {FREE, *(fact[-1] for fact in moment.facts)}.issuperset(values):
                moment.derived[sought, values] = self._rows[sought, position, values]
        return self._rows[sought, position, values]

    def every(self, sought: Sought, at: int, window: int, values: Row) -> Iterator[Row]:
        """Its rows at `at` and at earlier positions, as far back as `window` seconds."""
        for position in self._candidates(sought, values, at, self._history[at].time - window):
            yield from self._rows_at(sought, position, values)

    def last(self, sought: Sought, at: int, values: Row) -> list[Row]:
        """Its row at the last position, up to `at`, at which it holds; or no row. None of `values` is `FREE`."""
        known, passed, found = self._lasts.setdefault((sought, values), {}), [], None
        for position in self._candidates(sought, values, at, self._earliest(sought)):
            if position in known or self._rows_at(sought, position, values):
                found = known.get(position, position)
                break
            passed.append(position)
        known.update(dict.fromkeys(passed, found))
        return [] if found is None else [(found, *values)]

    def running_total(self, sought: Sought, at: int, window: int, values: Row, amount: Amount) -> int:
        """The total `amount` of the different rows that `every` gives, less their positions, in an ordered history.

        One pass finds it for all positions: a row enters the total where it holds, and leaves when `window` has passed.
        """
        history = self._history
        if (amount, values) not in self._running:
            changes = []
            for position, *row in self.every(sought, history.now, sought.reach, values):
                time = history[position].time
                changes += [((time, position), 1, tuple(row)), ((time + window + 1, -1), -1, tuple(row))]
            changes.sort(key=lambda change: change[0])
            occurrences, totals = Counter[Row](), [0]
            for _, step, changed in changes:
                was_counted = occurrences[changed] > 0
                occurrences[changed] += step
                totals.append(totals[-1] + amount(changed) * ((occurrences[changed] > 0) - was_counted))
            self._running[amount, values] = [when for when, _, _ in changes], totals
        whens, totals = self._running[amount, values]
        return totals[bisect_right(whens, (history[at].time, at))]
