"""`make bench`: each piece of work is done by us and by its peer in turn, and their verdicts must agree.

A benchmark is a generator of `Result`s. `docs/performance.md` has the method and the current figures.
"""
