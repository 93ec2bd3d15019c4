"""`enforcer run`: an agent in a sandbox, with its file accesses and its programs decided by `serve`.

What a sandbox is, on any platform:

- `layout` says what may be done at each path: freely, by a decision, or not at all.
- `plan` makes the agent's and each tool's from a config, with `grants`, `installations` and `places`.
- `aliases` says which start is a tool's or an MCP server's.

What happens in one:

- `judge` turns `operations` on files, and `commands`, into requests, and asks over its link to `serve`. It adds the
  `facts` that the run knows of a file, its names through links, and the keys that a change to `git_settings` touches.
- `notices` tells the agent and the operator what was denied, and `disclosure` what is granted, with any `misspellings`.
- `accesses` says what a rename or a link needs. `services` and `brokers` connect it to the gateway and to MCP servers.
- `running` puts these together.

In kernel mediation, `linux/` builds the sandbox and intercepts the system calls. In `brokered/` mediation, each sandbox
is `static`, from `linux/` or `macos/`, and the `interpreters/` ask instead.
"""
