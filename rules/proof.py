"""Why a temporal condition holds, or does not: the clauses solved top down, keeping the events that each step used.

It decides nothing. It keeps only the events that some pattern could match, and gives up past a number of steps.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from ingest.event import SECOND, Event, Verdict
from ingest.extensions import LONG_MAX, LONG_MIN
from ingest.values import Entity, at_path, key
from rules import program as p
from rules.builtins import ORDERINGS, like

_MAX_KEPT = 200_000
_ALL = ""

Bound: TypeAlias = dict[p.Var, Any]


class Past(Struct, gc=False):
    number: int
    event: Event
    verdict: Verdict | None


class Fact(Struct, frozen=True):
    kind: Literal["matched", "count", "sum", "absent", "broken", "previous"]
    """`broken` has the event from which a `since` would hold, and the one that ended that."""
    events: tuple[Past, ...] = ()
    number: int = 0
    """The total, or for `absent` the window."""


Facts: TypeAlias = tuple[Fact, ...]
Solutions: TypeAlias = Iterator[tuple[Bound, Facts]]


class TooLong(Exception):
    pass


def _could_match(clause: p.Clause, past: Past) -> bool:
    values, is_unlike = {}, False
    for literal in clause.body:
        if isinstance(literal, p.Field):
            found = values[literal.value] = _field(past, literal.path)
            if found is None or (isinstance(literal.value, p.Const) and key(found) != literal.value.key):
                return False
        elif isinstance(literal, p.Matches) and isinstance(text := values.get(literal.value), str):
            is_unlike = is_unlike or not like(text, literal.pattern)
    return not is_unlike


def _field(past: Past, path: tuple[str, ...]) -> Any:
    return past.verdict if path == p.VERDICT else at_path(past.event.fields, path)


def _value(term: p.Var | p.Const, bound: Bound) -> Any:
    return term.key if isinstance(term, p.Const) else bound.get(term)


def _unified(term: p.Var | p.Const, value: Any, bound: Bound) -> Solutions:
    if (known := _value(term, bound)) is None and isinstance(term, p.Var):
        yield bound | {term: value}, ()
    elif known == value:
        yield bound, ()


def _compared(literal: p.Compare, bound: Bound) -> Solutions:
    left, right = _value(literal.left, bound), _value(literal.right, bound)
    if p.MISSING in (left, right):
        return
    if literal.operator == "==":
        yield from _unified(literal.left, right, bound) if left is None else _unified(literal.right, left, bound)
    elif (literal.operator == "!=" and left != right) or (
        literal.operator in ORDERINGS and type(left) is type(right) is int and ORDERINGS[literal.operator](left, right)
    ):
        yield bound, ()


class Prover:
    """It is given each event after its decision, and can then be asked about that decision."""

    def __init__(self, program: p.Program) -> None:
        self._program, self._count = program, 0
        self._lists = {name: name if self._happened(name) else _ALL for name in program.clauses}
        self._reach: dict[str, int] = {}
        """For each list of events, how far back it is read."""
        depths: defaultdict[str, int] = defaultdict(int)
        for name, clause in reversed(program.clauses.items()):
            for literal in clause.body:
                depth = depths[name] + (literal.window if isinstance(literal, p.Temporal) else 0)
                for atom in p.atoms(literal):
                    depths[atom.predicate] = max(depths[atom.predicate], depth)
                    for read in (self._lists[atom.predicate], self._lists_between(literal)):
                        if isinstance(literal, p.Temporal):
                            self._reach[read] = max(self._reach.get(read, 0), depth)
        self._kept: dict[str, deque[Past]] = {name: deque(maxlen=_MAX_KEPT) for name in self._reach}
        self._fed: defaultdict[tuple[Entity, str] | None, list[str]] = defaultdict(list)
        for name in self._kept:
            happened = self._happened(name) if name else None
            self._fed[(happened.action, happened.kind) if happened else None].append(name)

    def _happened(self, name: str) -> p.Happened | None:
        return next((item for item in self._program.clauses[name].body if isinstance(item, p.Happened)), None)

    def _lists_between(self, literal: p.Literal) -> str:
        """The events that could come between a `previous` or a `since` and what it looks for."""
        if isinstance(literal, p.Since) and literal.negated:
            return self._lists[literal.left.predicate]
        return self._lists[literal.atom.predicate] if isinstance(literal, p.Formerly) else _ALL

    def commit(self, event: Event, verdict: Verdict | None) -> None:
        self._count += 1
        self._last = past = Past(self._count, event, verdict)
        for name in (*self._fed.get((event.action, event.kind), ()), *self._fed.get(None, ())):
            if name == _ALL or _could_match(self._program.clauses[name], past):
                (kept := self._kept[name]).append(past)
                while event.time // SECOND - kept[0].event.time // SECOND > self._reach[name]:
                    kept.popleft()

    def prove(self, leaf: str, steps: int) -> tuple[bool, Facts]:
        """At the last event. If it does not hold, the facts are those of the attempt that got furthest."""
        self._now, self._steps = Past(self._last.number, self._last.event, None), steps
        body, furthest = self._program.clauses[leaf].body, list[tuple[int, Bound, Facts]]()
        try:
            for _, facts in self._solve(body, 0, self._now, {}, (), furthest):
                return True, facts
            at, bound, facts = furthest[0]
            return False, facts + self._why_not(body[at], bound)
        except RecursionError:
            raise TooLong from None

    def total(self, name: str, aggregate: p.Aggregate, event: Event, steps: int) -> int:
        """What `aggregate`, in the clause `name`, comes to for a request that is still to be made."""
        self._now, self._steps = Past(self._count + 1, event, None), steps
        body = self._program.clauses[name].body
        asking = tuple(item for item in body[: body.index(aggregate)] if isinstance(item, p.Asked))
        solutions = self._solve((*asking, aggregate), 0, self._now, {}, (), None)
        return next((int(bound[aggregate.result]) for bound, _ in solutions), 0)

    def _why_not(self, literal: p.Literal, bound: Bound) -> Facts:
        now = self._now
        match literal:
            case p.Not(atom):
                return next(self._atom(atom, now, bound))[1]
            case p.Since(window, atom):
                for anchor in self._window(self._lists[atom.predicate], now, window):
                    for found, _ in self._atom(atom, anchor, bound):
                        return (Fact("broken", (anchor, *filter(None, [self._breaker(literal, anchor, now, found)]))),)
            case p.Previous(window) if before := self._before(now, window):
                return (Fact("previous", (before,)),)
        return (Fact("absent", (), literal.window),) if isinstance(literal, p.Temporal) else ()

    def _why_negated(self, atom: p.Atom, past: Past) -> Facts:
        """For an atom that does not hold. If that is `!A && !B`, as in `changed`, then A or B does."""
        clause = self._program.clauses[atom.predicate]
        if isinstance(clause.body[-1], p.Formerly):
            return self._why_not(clause.body[-1], {})
        cases = (case for case in p.negated_atoms(clause) if not case.arguments)
        return next((facts for case in cases for _, facts in self._atom(case, past, {})), ())

    def _solve(
        self, body: tuple[p.Literal, ...], at: int, past: Past, bound: Bound, facts: Facts, furthest: list[Any] | None
    ) -> Solutions:
        if at == len(body):
            yield bound, facts
            return
        if furthest is not None and not (furthest and furthest[0][0] >= at):
            furthest[:] = [(at, bound, facts)]
        for found, more in self._literal(body[at], past, bound):
            yield from self._solve(body, at + 1, past, found, facts + more, furthest)

    def _atom(self, atom: p.Atom, past: Past, bound: Bound) -> Solutions:
        given = {p.Var(at): bound[variable] for at, variable in enumerate(atom.arguments) if variable in bound}
        for found, facts in self._solve(self._program.clauses[atom.predicate].body, 0, past, given, (), None):
            yield bound | {variable: found[p.Var(at)] for at, variable in enumerate(atom.arguments)}, facts

    def _is_visible(self, event: Event) -> bool:
        schema = self._program.schema
        pairs = ((at_path(event.fields, pin.field), pin.source.resolve(self._now.event)) for pin in schema.keys)
        is_declared = not schema.keys or (event.action, event.kind) in schema.signatures
        return is_declared and all(
            own is not None and asked is not None and key(own) == key(asked) for own, asked in pairs
        )

    def _window(self, name: str, end: Past, seconds: int) -> Iterator[Past]:
        """The visible events of a list, from `end` back."""
        last = end.event.time // SECOND
        if end is self._now and self._is_visible(end.event):
            yield end
        for past in reversed(self._kept[name]):
            self._steps -= 1
            if self._steps < 0:
                raise TooLong
            if last - past.event.time // SECOND > seconds:
                return
            if past.number <= end.number and past.number != self._now.number and self._is_visible(past.event):
                yield past
        if len(self._kept[name]) == _MAX_KEPT:
            raise TooLong

    def _before(self, past: Past, window: int) -> Past | None:
        return next((other for other in self._window(_ALL, past, window) if other.number < past.number), None)

    def _breaker(self, literal: p.Since, anchor: Past, end: Past, bound: Bound) -> Past | None:
        for past in self._window(self._lists_between(literal), end, literal.window):
            if past.number <= anchor.number:
                break
            if any(True for _ in self._atom(literal.left, past, bound)) == literal.negated:
                return past
        return None

    def _literal(self, literal: p.Literal, past: Past, bound: Bound) -> Solutions:
        match literal:
            case p.Happened(action, kind) if (past.event.action, past.event.kind) == (action, kind):
                yield bound, (Fact("matched", (past,)),)
            case p.Visible() if self._is_visible(past.event):
                yield bound, ()
            case p.Field(path, term) if (value := _field(past, path)) is not None:
                yield from _unified(term, key(value), bound)
            case p.Position(variable):
                yield from _unified(variable, (past.number,), bound)
            case p.Asked(reference, variable):
                asked = reference.resolve(self._now.event)
                yield from _unified(variable, p.MISSING if asked is None else key(asked), bound)
            case p.Compare():
                yield from _compared(literal, bound)
            case p.Matches(term, pattern) if isinstance(text := _value(term, bound), str) and like(text, pattern):
                yield bound, ()
            case p.Not(atom) if not any(True for _ in self._atom(atom, past, bound)):
                yield bound, self._why_negated(atom, past)
            case p.Previous(window, atom) if before := self._before(past, window):
                yield from self._atom(atom, before, bound)
            case p.Formerly(window, atom) | p.Since(window, atom):
                for earlier in self._window(self._lists[atom.predicate], past, window):
                    for found, facts in self._atom(atom, earlier, bound):
                        if isinstance(literal, p.Formerly) or not self._breaker(literal, earlier, past, found):
                            yield found, facts
            case p.Aggregate():
                yield from self._total(literal, past, bound)

    def _total(self, literal: p.Aggregate, past: Past, bound: Bound) -> Solutions:
        rows: dict[tuple[Any, ...], tuple[Any, Facts]] = {}
        for found, facts in self._atom(literal.atom, past, {v: x for v, x in bound.items() if v not in literal.over}):
            amount = found[literal.summed] if literal.summed else 1
            rows.setdefault(tuple(found[variable] for variable in literal.atom.arguments), (amount, facts))
        total = max(LONG_MIN, min(sum(amount for amount, _ in rows.values() if type(amount) is int), LONG_MAX))
        used = {one.number: one for _, facts in rows.values() for fact in facts for one in fact.events}
        fact = Fact("sum" if literal.summed else "count", tuple(used[number] for number in sorted(used)), total)
        yield from ((found, (fact,)) for found, _ in _unified(literal.result, total, bound))
