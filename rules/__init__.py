"""The Datalog program, its two evaluators, and the monitor. Internal: the public API is the `enforcer` package.

- `program` is the program as plain data, `terms` its Cedar expressions, and `printing` its readable form.
- `builtins` and `interpret` say what a Cedar expression means.
- `datalog` runs a program in pyDatalog, as clauses over event facts. It is the executable definition.
- `incremental` generates Python from the same program and keeps indexed, expiring windows. It is the default.
  The two share no window code, and are tested against each other.
- `monitor` turns events into decisions with either one. Live enforcement and replay both go through it.
- `simplify` and `needs` analyse a program: which work is redundant, and which past events can matter.
- `later` says when a denial will lapse, and whether a permission still stands.

Nothing here knows Dogwood's syntax, or touches a file, a clock or a socket.
"""
