"""Recorded histories. Internal: the public API is the `enforcer` package.

- Readers give a trace's events in order: `dogwood_log` (with `dogwood_line`), `json_lines`, and `recorded` for a
  state directory. `files` tells the first two apart.
- `replay` runs events through a `Monitor`, `mismatches` compares them to the schema, and `verdicts` prints.
- `versions` is how a policy's sources are logged, and how a monitor is rebuilt from the log.
- `sql` runs an analyst's query, and `tables` prints its result.

Nothing here enforces anything.
"""
