"""The default evaluator: Python generated from the program, over windows that are indexed and that expire.

A temporal predicate at a position is *this event* or *an earlier one*. This event is tested directly, so deciding
changes nothing and sees no verdict. Earlier ones are in stores, which `commit` fills, keyed by whatever a request will
look them up by.

- `plan` decides which part of a clause can run when an event arrives, before any request is known.
- `stores` holds the windows. `views` keeps joins and aggregates of windows up to date, as `emit_views` wires them.
- `emit_clauses`, `emit_history` and `emit_cedar` write the Python, through `ingest.code`.
- `index` finds the few rules, or stores, that an event can concern.
"""

from rules.incremental.evaluator import IncrementalEvaluator

__all__ = ["IncrementalEvaluator"]
