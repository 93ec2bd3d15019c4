"""`box.toml`, as Strands Box defines it, with the added key `[agent.filesystem] governed`.

- `table` reads TOML so that every error names its key, and no key goes unread.
- `shape` turns a file into a `Config`, and `routes` and `protect` do so for egress. None looks at the file system.
- `locating` finds the config and the state directory that a command should use.

Whether the paths in a config exist and may be granted is for `enforcer.sandbox.plan.grants` to say.
"""
