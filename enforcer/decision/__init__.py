"""The decision point, which `serve` and `Engine` share.

- `loading` makes a policy's files into something that can decide, with its `providers`.
- `point` decides and records one request. `recent` pairs it with its outcome, and `denials` words a denial.
- `calls` raises the requests of a tool call, and `toolbox` keeps the tools' own actions.
- `masking` keeps secrets of a well-known form out of what is decided and logged.
- `holds` keeps the requests that wait, and `waiting` runs them on an event loop.
"""
