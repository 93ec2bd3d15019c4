"""Wires views, for conjunctions of temporal predicates that would otherwise be enumerated at every decision.

A join is kept only if it cannot be much larger than its inputs. Every row starts with its slice.
"""

from collections.abc import Callable, Sequence, Set
from operator import itemgetter

from ingest.code import tuple_of
from rules import program as p
from rules.incremental.emit_clauses import ClauseEmitter, Emitted, call, names
from rules.incremental.plan import Cost, variables_of
from rules.incremental.upkeep import Upkeep
from rules.incremental.views import Join, Lookup, Map, Node, Pick, Rows, Totals, View, Window


def _pick(wanted: Sequence[p.Var], columns: Sequence[p.Var], with_slice: bool = True) -> Pick:
    places = [0] * with_slice + [1 + columns.index(variable) for variable in wanted]
    # `itemgetter` gives a tuple for several places, and for a slice.
    return (
        itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    )


class _Wiring:
    """One view under construction."""

    def __init__(self) -> None:
        self.windows: list[Window] = []
        self.cost = Cost()


class ViewEmitter:
    def __init__(self, clauses: ClauseEmitter, upkeep: Upkeep) -> None:
        self._clauses = clauses
        self._planner = clauses.planner
        self._code = clauses.code
        self._upkeep = upkeep
        self._views: dict[object, Emitted] = {}
        self._orders: dict[str, list[p.Literal] | None] = {}

    def joined(self, literals: Sequence[p.Literal], bound: Set[p.Var]) -> Emitted | None:
        group, order = sorted(variables_of(literals) & bound), self._order(literals)
        if order is None:
            return None
        view = self._view((tuple(order), tuple(group)), lambda wiring: self._totals(wiring, order, group, None, None))
        return Emitted(call(view.text, "f", tuple_of(["f.slice", *names(group)])), view.cost)

    def total(self, literal: p.Aggregate) -> Emitted | None:
        if self._order_of(literal.atom) is None:
            return None
        numbered = {variable: p.Var(index) for index, variable in enumerate((*literal.atom.arguments, literal.result))}
        view = self._view(p.renamed(literal, numbered.__getitem__), lambda wiring: self._totals_of(wiring, literal))
        return Emitted(call(view.text, "f", tuple_of(["f.slice", *names(p.variables(literal)[:-1])])), view.cost)

    def _view(self, identity: object, wire: Callable[[_Wiring], Totals]) -> Emitted:
        if identity not in self._views:
            wiring = _Wiring()
            totals = wire(wiring)
            self._views[identity] = Emitted(self._code.constant(View(wiring.windows, totals).total), wiring.cost)
        return self._views[identity]

    # Whether there can be a view, and in which order its literals are joined.

    def _is_window(self, literal: p.Literal) -> bool:
        if isinstance(literal, p.Since) and not (
            literal.negated and set(literal.left.arguments) <= set(literal.atom.arguments)
        ):
            return False
        splits = (self._planner.split(atom.predicate, frozenset(), deduplicated=True) for atom in p.atoms(literal))
        return isinstance(literal, p.Formerly | p.Since) and not any(split.late or split.guard for split in splits)

    def _order_of(self, atom: p.Atom) -> list[p.Literal] | None:
        if atom.predicate not in self._orders:
            self._orders[atom.predicate] = self._order(self._planner.clauses[atom.predicate].body)
        return self._orders[atom.predicate]

    def _order(self, literals: Sequence[p.Literal]) -> list[p.Literal] | None:
        windows = [literal for literal in literals if isinstance(literal, p.Temporal)]
        if not windows or not all(map(self._is_window, windows)):
            return None
        order: list[p.Literal] = [max(windows, key=lambda window: len(window.atom.arguments))]
        pending = list(literals)
        pending.remove(order[0])
        while pending:
            columns = variables_of(order)
            following = next((literal for literal in pending if self._can_follow(literal, columns)), None)
            if following is None:
                return None
            pending.remove(following)
            order.append(following)
        return order

    def _can_follow(self, literal: p.Literal, columns: set[p.Var]) -> bool:
        if isinstance(literal, p.Temporal):
            own = set(literal.atom.arguments)
            return own <= columns or columns <= own or not self._planner.identifying(literal.atom).isdisjoint(columns)
        if not self._planner.ready(literal, columns):
            return False
        nested = isinstance(literal, p.Not | p.Aggregate) and self._order_of(literal.atom) is not None
        return nested or self._planner.is_pure(literal)

    # The nodes.

    def _rows(self, wiring: _Wiring, atom: p.Atom) -> tuple[Rows, Sequence[p.Literal]]:
        """A function from a frame to the rows of `atom` there, and the literals that it runs."""
        body = self._planner.clauses[atom.predicate].body
        solver, sign = self._clauses.solver(atom.predicate, frozenset(), past=False), self._clauses.sign(body)
        wiring.cost |= Cost(upkeep=solver.cost.worst)
        guard = "f.visible" if sign is None else f"f.sign == {sign} and f.visible"
        rows = (
            f"{{(f.slice, *row) for row in {solver.text}(f)}}"
            if atom.arguments
            else f"{{(f.slice,)}} if {solver.text}(f) else ()"
        )
        return self._code[self._code.function(["f"], [f"if not ({guard}): return ()", f"return {rows}"])], body

    def _window(self, wiring: _Wiring, literal: p.Temporal) -> Window:
        rows, body = self._rows(wiring, literal.atom)
        if isinstance(literal, p.Since):
            ended, left = self._rows(wiring, literal.left)
            window = Window(literal.window, rows, ended, _pick(literal.left.arguments, literal.atom.arguments))
            self._upkeep.add(window, self._clauses.sign(body), body, window.add)
            # Added last, so it runs first: an event does not end the rows that it starts.
            self._upkeep.add(None, self._clauses.sign(left), left, window.end)
        else:
            window = Window(literal.window, rows)
            self._upkeep.add(window, self._clauses.sign(body), body, window.add)
        wiring.windows.append(window)
        return window

    def _totals_of(self, wiring: _Wiring, literal: p.Not | p.Aggregate) -> Totals:
        order = self._order_of(literal.atom)
        assert order is not None
        inner = {variable: p.Var(index) for index, variable in enumerate(literal.atom.arguments)}
        if isinstance(literal, p.Not):
            return self._totals(wiring, order, list(inner.values()), None, None)
        group = [inner[variable] for variable in p.variables(literal)[:-1]]
        return self._totals(
            wiring, order, group, list(inner.values()), inner[literal.summed] if literal.summed else None
        )

    def _totals(
        self,
        wiring: _Wiring,
        order: list[p.Literal],
        group: list[p.Var],
        kept: list[p.Var] | None,
        summed: p.Var | None,
    ) -> Totals:
        assert isinstance(order[0], p.Temporal)
        node: Node = self._window(wiring, order[0])
        columns = list(order[0].atom.arguments)
        for literal in order[1:]:
            shared = [variable for variable in p.variables(literal) if variable in columns]
            added = [variable for variable in p.variables(literal) if variable not in columns]
            if not self._planner.is_pure(literal) and not self._is_narrow(order, shared, columns):
                wiring.cost |= Cost(upkeep=1)
            node = self._extended(wiring, node, literal, columns, shared, added)
            columns += added
        distinct = _pick(kept, columns) if kept is not None and len(kept) < len(columns) else None
        totals = Totals(_pick(group, columns), distinct, 1 + columns.index(summed) if summed else None)
        node.sink = totals.change
        return totals

    def _is_narrow(self, order: list[p.Literal], shared: list[p.Var], columns: list[p.Var]) -> bool:
        """Whether few of the rows so far can have the same values of `shared`."""
        windows = [literal.atom for literal in order if isinstance(literal, p.Temporal)]
        free = {variable for atom in windows for variable in atom.arguments if variable in columns}
        return free <= set(shared) or any(not self._planner.identifying(atom).isdisjoint(shared) for atom in windows)

    def _extended(
        self,
        wiring: _Wiring,
        node: Node,
        literal: p.Literal,
        columns: list[p.Var],
        shared: list[p.Var],
        added: list[p.Var],
    ) -> Node:
        if isinstance(literal, p.Temporal):
            right = literal.atom.arguments
            join = Join(_pick(shared, columns), _pick(shared, right), _pick(added, right, with_slice=False))
            node.sink, self._window(wiring, literal).sink = join.left, join.right
            return join
        if isinstance(literal, p.Not | p.Aggregate) and not self._planner.is_pure(literal):
            absent = isinstance(literal, p.Not)
            key = p.variables(literal) if absent else p.variables(literal)[:-1]
            lookup = Lookup(_pick(key, columns), self._totals_of(wiring, literal), absent)
            node.sink = lookup.change
            if absent or added:
                return lookup
            # The aggregate's result already has a column, which the total must equal.
            place = 1 + columns.index(p.variables(literal)[-1])
            equal = Map(lambda row: [row[:-1]] if row[place] == row[-1] else [])
            lookup.sink = equal.change
            return equal
        solve = self._code[self._clauses.function([literal], columns, added, past=False).text]
        if added:
            mapped = Map(lambda row: [row + new for new in solve(None, *row[1:])])
        else:
            mapped = Map(lambda row: [row] if solve(None, *row[1:]) else [])
        node.sink = mapped.change
        return mapped
