"""Tool calls as the built-in actions, whichever harness, framework or transcript they come from.

- `call`: a tool call, the requests that it raises, and how it ended. `results` and `loose_json` read what servers send.
- `table`: the requests of a call, by its harness's descriptor, which is built from `mappers`.
- `shell` turns a line of bash into requests, with `grammar`, `words` and `programs`. `effects` makes each.
- `operands`, `options`, `finding` and `globs` read which files a command names, and `files` what it does to them.
- `machine` looks at those files, and `budget` bounds all this work.
- `typed`: a tool's own action, with types from `json_schema` and values from `fitting`.
"""
