"""pyDatalog's engine, given clauses as objects, so that it never parses text from a policy or an event."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from pyDatalog import pyEngine
from pyDatalog.Logic import Logic

from rules import program as p

Row: TypeAlias = tuple[Any, ...]
Literal: TypeAlias = Any
Variable = pyEngine.Var

FREE = object()
"""Stands in a row for a variable that has no value yet."""


class Database:
    """pyDatalog keeps its database in a thread-local, and this may be one of several, on any thread.

    The functions of this module work on the one that was made or entered last.
    """

    def __init__(self) -> None:
        self._logic = Logic()

    def enter(self) -> None:
        Logic.tl.logic = self._logic
        pyEngine.Fresh_var.tl.counter = 0


def _term(value: Any) -> Any:
    if isinstance(value, pyEngine.Term):
        return value
    if isinstance(value, p.Var):
        return Variable(f"V{value.number}")
    return pyEngine.Const(value.key if isinstance(value, p.Const) else value)


def literal(name: str, *values: Any) -> Literal:
    return pyEngine.Literal(name, list(map(_term, values)))


def absent(name: str, *values: Any) -> Literal:
    return literal(f"~{name}", *values)


def declare(name: str, arity: int) -> None:
    """A predicate that may be asked though it has no clause."""
    pyEngine.insert(pyEngine.Pred(name, arity))


def define(head: Literal, *body: Literal) -> None:
    pyEngine.assert_(pyEngine.Clause(head, list(body)))


def retract(fact: Literal) -> None:
    pyEngine.retract(pyEngine.Clause(fact, []))


def ask(name: str, *values: Any) -> list[Row]:
    terms = (Variable(f"A{place}") if value is FREE else value for place, value in enumerate(values))
    rows: list[Row] = literal(name, *terms).ask()
    return rows


def builtin(name: str, solve: Callable[..., Iterable[Row]], *values: Any) -> Literal:
    """A literal whose rows come from `solve`, which is given each argument's value or `FREE`."""

    def resolve(goal: Literal, subgoal: Any) -> None:
        for row in solve(*(term.id if term.is_const() else FREE for term in goal.terms)):
            fact = pyEngine.Literal(goal.pred, [pyEngine.Const(value) for value in row])
            if goal.unify(fact) is not None:
                subgoal.fact(fact)

    pyEngine.insert(pyEngine.Pred(name, len(values))).prim = resolve
    return literal(name, *values)
