"""`enforcer serve`: one decision service, on one event loop, for one state directory.

It is reached in four ways:

- The *agent API* answers requests, outcomes, tool calls and hooks, on a Unix socket and over HTTP.
- The *admin API* is for operators and approvers. It has a socket and a token of its own, so an agent cannot approve.
- A *run* attaches, and asks about what its sandbox does. With no `serve` there, it starts a *transient* one.
- A *handover* gives `serve` descriptors to attend to: a listener in a sandbox's network, or an MCP server's pipes.

The *ledger* appends each event to the *journal* before the answer is sent. The journal is then *synced* to the disk,
and another process *drains* it into the log.
"""
