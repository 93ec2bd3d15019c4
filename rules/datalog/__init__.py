"""The executable definition: a program as pyDatalog clauses, and a history as facts.

Each temporal operator is a clause, written as it is defined. `I` is the position at which it is asked, and `X` stands
for its arguments:

    held(J, X)      :- visible(J), p(J, X).
    formerly(I, X)  :- J <= I, held(J, X), near(I, J).
    previous(I, X)  :- J = max({K : K < I, visible(K)}), near(I, J), p(J, X).
    since(I, X)     :- J <= I, held(J, X), near(I, J), not broken(J, I, X).
    broken(J, I, X) :- K = max({K : K <= I, breaks(K, X)}), K > J.
    breaks(K, X)    :- visible(K), not left(K, X).

pyDatalog derives every predicate. It cannot search a range of positions, though, so a built-in chooses the positions at
which to ask it, and remembers the answers. That keeps a decision's time linear in the events in its windows.

- `evaluator` writes the clauses.
- `search` has the built-ins that range over positions.
- `history` holds the facts, and finds the positions that have given ones.
- `engine` is all that touches pyDatalog.
"""

from rules.datalog.evaluator import DatalogEvaluator

__all__ = ["DatalogEvaluator"]
