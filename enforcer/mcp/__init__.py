"""The MCP broker: it stands between a client and a server, in `serve`, and has each message decided.

- `frames` reads JSON-RPC. What a client sends is written anew, so the server reads it as the policy did.
- `reading` does what grows with a message. For a large or a protected one, it runs in a worker process.
- `conversation` decides, and records each result before the client has it. It knows nothing of transports.
- `pending` keeps the requests that have had no reply, and their deadlines.
- `catalog` gathers a server's tools from its lists.
- `stdio` relays between `pipes` that `handover` has sent to `serve`, for `run` and for `wrapping`, which is
  `enforcer mcp`. The other transport is `gateway.remote_mcp`.
- `schemas` is `enforcer schema`, which asks servers through `discovery`.
"""
