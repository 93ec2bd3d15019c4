"""`[protect]`: sensitive values become tokens on their way to the agent, and real again only where they are needed.

`guards` says what applies to one host or MCP server. It is all that the gateway and the broker know of the rest.

- On the way in, `bodies` cuts a stream into records and `messages` takes an MCP message apart. `tokenising` has values
  found by `fields`, `detectors` and `phones`, and by `known` if they have been seen before, also behind `escapes`.
  `json_text` keeps JSON valid.
- On the way out, `resolving` puts each value in, escaped for where it stands.
- `vault` is the token table.

No error's text may quote what was being read. Nothing here decides: a guard only describes what is to be decided.
"""

GATE = "enforcement:protect"


class Unprotectable(Exception):
    """The content goes no further. The text says why, after "since"."""
