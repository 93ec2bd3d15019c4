"""The executable definition: a program as pyDatalog clauses, and a history as facts.

Clauses are built as objects, under generated names, so no text from a policy or an event is ever parsed by pyDatalog.
What it gets wrong or cannot say (`True` is not 1, a count can be 0, an error is not a value) is left to built-ins.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pyDatalog import pyEngine as engine
from pyDatalog.Logic import Logic

from ingest.event import SECOND, Event, Verdict
from ingest.extensions import LONG_MAX, LONG_MIN
from ingest.schema import Reference
from ingest.values import Key, Path, Record, at_path, key
from rules import program as p
from rules.builtins import ORDERINGS, World, like
from rules.interpret import Environment, Results, judge
from rules.terms import leaves

Row = tuple[Any, ...]
_FREE = object()


def _term(value: Any) -> Any:
    if isinstance(value, p.Var):
        return engine.Var(f"V{value.number}")
    return value if isinstance(value, engine.Term) else engine.Const(value.key if isinstance(value, p.Const) else value)


def _literal(name: str, *values: Any) -> Any:
    return engine.Literal(name, list(map(_term, values)))


def _absent(name: str, *values: Any) -> Any:
    return _literal(f"~{name}", *values)


def _clause(head: Any, *body: Any) -> Any:
    return engine.assert_(engine.Clause(head, list(body)))


def _ask(name: str, *values: Any) -> list[Row]:
    rows: list[Row] = _literal(name, *values).ask()
    return rows


def _compare(operator: str, left: Key, right: Key) -> Iterator[Row]:
    if left is p.MISSING or right is p.MISSING:
        return
    if operator == "==":
        if left is _FREE or right is _FREE or left == right:
            yield (right, right) if left is _FREE else (left, left)
    elif left != right if operator == "!=" else type(left) is type(right) is int and ORDERINGS[operator](left, right):
        yield left, right


class DatalogEvaluator:
    def __init__(self, program: p.Program, ordered: bool) -> None:
        self._program = program
        self._names = (f"n{number}" for number in itertools.count())
        self._fields: dict[Path, str] = {}
        self._signatures: dict[p.Happened, str] = {}
        self._history: deque[list[Any]] = deque()
        self._times: dict[int, int] = {}
        self._next = 0
        self._totals: dict[Row, int] = {}
        self._horizon = self._longest_horizon() if ordered else float("inf")
        self._logic = Logic()
        engine.insert(engine.Pred("result", 3))
        self._define_visible()
        for name, clause in program.clauses.items():
            self._define_predicate(name, clause)
        for index, rule in enumerate(program.rules):
            self._define_rule(index, rule)

    def evaluate(self, event: Event, provided: Record) -> Results:
        self._provided = provided
        return tuple(result for _, _, result in self._ask_at(event, "result", event.action, engine.Var("Result")))

    def holds(self, event: Event, leaf: str) -> bool:
        return bool(self._ask_at(event, leaf))

    def supposing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _ask_at(self, event: Event, predicate: str, *arguments: Any) -> list[Row]:
        self._enter()
        self._event = event
        self._totals.clear()
        facts = self._assert(event, None)
        try:
            return [*_ask(predicate, self._next, *arguments)]
        finally:
            for fact in facts:
                engine.retract(fact)

    def commit(self, event: Event, verdict: Verdict | None) -> None:
        self._enter()
        now = event.time // SECOND
        self._history.append(self._assert(event, verdict))
        self._next += 1
        while self._history and now - self._times[oldest := self._next - len(self._history)] > self._horizon:
            del self._times[oldest]
            for fact in self._history.popleft():
                engine.retract(fact)

    def _enter(self) -> None:
        """pyDatalog keeps its database in a thread-local, and this evaluator may be one of several, on any thread."""
        Logic.tl.logic = self._logic
        engine.Fresh_var.tl.counter = 0

    def _assert(self, event: Event, verdict: Verdict | None) -> list[Any]:
        at = self._next
        self._times[at] = event.time // SECOND
        facts = [_literal("position", at)]
        if (event.action, event.kind) in self._program.schema.signatures:
            facts.append(_literal("declared", at))
        if name := self._signatures.get(p.Happened(event.action, event.kind)):
            facts.append(_literal(name, at))
        for path, name in self._fields.items():
            value = verdict if path == p.VERDICT else at_path(event.fields, path)
            if value is not None:
                facts.append(_literal(name, at, key(value)))
        return [_clause(fact) for fact in facts]

    def _longest_horizon(self) -> int:
        horizons: dict[str, int] = {}
        for name, clause in self._program.clauses.items():
            spans = (
                (max(literal.window, 0) if isinstance(literal, p.Temporal) else 0) + horizons[atom.predicate]
                for literal in clause.body
                for atom in p.atoms(literal)
            )
            horizons[name] = max(spans, default=0)
        return max(horizons.values(), default=-1)

    def _builtin(self, solve: Callable[..., Iterable[Row]], *values: Any) -> Any:
        """A literal whose rows come from `solve`, which is given `_FREE` for each variable that has no value yet."""

        def resolve(literal: Any, subgoal: Any) -> None:
            for row in solve(*(term.id if term.is_const() else _FREE for term in literal.terms)):
                fact = engine.Literal(literal.pred, [engine.Const(value) for value in row])
                if literal.unify(fact) is not None:
                    subgoal.fact(fact)

        name = next(self._names)
        engine.insert(engine.Pred(name, len(values))).prim = resolve
        return _literal(name, *values)

    def _test(self, test: Callable[..., bool], *values: Any) -> Any:
        return self._builtin(lambda *row: [row] if test(*row) else [], *values)

    def _field(self, path: Path, at: Any, value: Any) -> Any:
        return _literal(self._fields.setdefault(path, next(self._names)), at, value)

    def _asked(self, reference: Reference, value: Any) -> Any:
        def solve(_: Key) -> list[Row]:
            found = reference.resolve(self._event)
            return [(p.MISSING if found is None else key(found),)]

        return self._builtin(solve, value)

    def _fresh(self) -> Any:
        return engine.Var(next(self._names))

    def _equal(self, left: Any, right: Any) -> Any:
        return self._builtin(lambda one, other: _compare("==", one, other), left, right)

    def _define_visible(self) -> None:
        j = self._fresh()
        in_slice = [_literal("declared" if self._program.schema.keys else "position", j)]
        for pin in self._program.schema.keys:
            logged = self._fresh()
            in_slice += [self._field(pin.field, j, logged), self._asked(pin.source, logged)]
        _clause(_literal("visible", j), *in_slice)

    def _near(self, i: Any, j: Any, window: int) -> Any:
        return self._test(lambda i, j: j <= i and 0 <= self._times[i] - self._times[j] <= window, i, j)

    def _candidates(self, atom: p.Atom, j: Any) -> Any:
        """A literal that follows from `atom` at `j`, and whose facts are few, to give `j` its values."""
        clause = self._program.clauses[atom.predicate]
        fields = [item for item in clause.body if isinstance(item, p.Field)]
        for field in fields:
            if isinstance(field.value, p.Var) and field.value in clause.head:
                return self._field(field.path, j, atom.arguments[field.value.number])
        happened = [item for item in clause.body if isinstance(item, p.Happened)]
        return self._translate(happened[0], j)[0] if happened else _literal("position", j)

    def _before(self, at: int, _: Key) -> Iterable[Row]:
        earlier = range(at - 1, self._next - len(self._history) - 1, -1)
        return itertools.islice(((at, position) for position in earlier if _ask("visible", position)), 1)

    def _define_predicate(self, name: str, clause: p.Clause) -> None:
        i = engine.Var("I")
        body: list[Any] = []
        live: dict[p.Var, None] = {}
        for index, literal in enumerate(clause.body):
            body += self._translate(literal, i)
            live |= dict.fromkeys(p.variables(literal))
            if isinstance(literal, p.Temporal):
                # Project away what is not read again, or the rest would run once for each combination of its values.
                read = {
                    *clause.head,
                    *(variable for later in clause.body[index + 1 :] for variable in p.variables(later)),
                }
                live = {variable: None for variable in live if variable in read}
                body = [self._projected(body, i, *live)]
        _clause(_literal(name, i, *clause.head), *body)

    def _translate(self, literal: p.Literal, i: Any) -> list[Any]:
        j = self._fresh()
        match literal:
            case p.Happened():
                return [_literal(self._signatures.setdefault(literal, next(self._names)), i)]
            case p.Visible():
                return [_literal("visible", i)]
            case p.Field(path, value):
                return [self._field(path, i, j), self._equal(j, value)]
            case p.Position(value):
                return [self._builtin(lambda at, _: [(at, (at,))], i, value)]
            case p.Asked(reference, value):
                return [self._asked(reference, value)]
            case p.Compare(operator, left, right):
                return [self._builtin(lambda one, other: _compare(operator, one, other), left, right)]
            case p.Matches(value, pattern):
                return [self._test(lambda text: isinstance(text, str) and like(text, pattern), value)]
            case p.Not(atom):
                return [_absent(atom.predicate, i, *atom.arguments)]
            case p.Formerly():
                return self._earlier(literal, i, j)
            case p.Previous(window, atom):
                holds = _literal(atom.predicate, j, *atom.arguments)
                return [self._builtin(self._before, i, j), self._near(i, j, window), holds]
            case p.Since(_, _, left, negated):
                k, broken = self._fresh(), next(self._names)
                between = self._builtin(lambda j, i, _: ((j, i, k) for k in range(j + 1, i + 1)), j, i, k)
                breaks = (_literal if negated else _absent)(left.predicate, k, *left.arguments)
                _clause(_literal(broken, j, i, *left.arguments), between, _literal("visible", k), breaks)
                unbroken = _absent(broken, j, i, *left.arguments)
                return [*self._earlier(literal, i, j), unbroken]
            case p.Aggregate():
                return [self._aggregate(literal, i)]

    def _earlier(self, literal: p.Formerly | p.Since, i: Any, j: Any) -> list[Any]:
        atom = literal.atom
        holds = _literal(atom.predicate, j, *atom.arguments)
        return [self._candidates(atom, j), self._near(i, j, literal.window), _literal("visible", j), holds]

    def _projected(self, body: list[Any], *kept: Any) -> Any:
        name = next(self._names)
        _clause(_literal(name, *kept), *body)
        return _literal(name, *kept)

    def _aggregate(self, literal: p.Aggregate, i: Any) -> Any:
        arguments, group = literal.atom.arguments, p.variables(literal)[:-1]

        def solve(at: int, _: Key, *values: Key) -> list[Row]:
            if (solve, at, values) not in self._totals:
                known = dict(zip(group, values, strict=True))
                rows = _ask(literal.atom.predicate, at, *(known.get(variable, variable) for variable in arguments))
                amounts = (row[1 + arguments.index(literal.summed)] if literal.summed else 1 for row in rows)
                total = sum(amount for amount in amounts if type(amount) is int)
                self._totals[solve, at, values] = max(LONG_MIN, min(total, LONG_MAX))
            return [(at, self._totals[solve, at, values], *values)]

        return self._builtin(solve, i, literal.result, *group)

    def _define_rule(self, index: int, rule: p.Rule) -> None:
        now, action, result = engine.Var("Now"), engine.Var("Action"), engine.Var("Result")
        names = leaves(rule.condition)
        truths = [self._fresh() for _ in names]
        body = [self._test(lambda asked: rule.actions is None or asked in rule.actions, action)]
        for name, truth in zip(names, truths, strict=True):
            _clause(_literal(f"truth_{name}", now, "true"), _literal(name, now))
            _clause(_literal(f"truth_{name}", now, "false"), _absent(name, now))
            body.append(_literal(f"truth_{name}", now, truth))

        def solve(_: Key, *values: str) -> list[Row]:
            holding = {name for name, truth in zip(names, values, strict=True) if truth == "true"}
            world = World(self._event.entities, self._program.schema.actions)
            env = Environment(self._event, world, self._provided, holding.__contains__)
            return [(found, *values) for found in judge(index, rule.condition, env)]

        _clause(_literal("result", now, action, result), *body, self._builtin(solve, result, *truths))
