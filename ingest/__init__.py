"""What an event is, and the log that keeps it. Internal: the public API is the `enforcer` package.

- `values` and `extensions`: Cedar's values, as plain Python objects.
- `event`: the one record that everything else passes around.
- `schema` and `conform`: what events may look like, and whether a value or an event does.
- `requests`: plain JSON to a typed event.
- `vocabulary`: the built-in actions.
- `tools`: tool calls as those actions, and tools' own typed actions.
- `harnesses`: one descriptor for each harness.
- `paths` and `urls`: how events spell them.
- `links`, `git_index` and `git_parts`: a file's other names, whether Git has its content, and what it is to Git.
- `text` and `toml`: reading files, quoting strings, and making them safe to show.
- `code`: generated Python that no text from a policy or an event can get into.
- `log`: the state directory, with its journal and its DuckDB log.

Nothing here knows about policies.
"""
