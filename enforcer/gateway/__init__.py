"""The gateway: an HTTP proxy in `serve` that has each connection and request decided, and attaches the secrets.

Nothing that a client sends is passed on as it came: a head is parsed, made canonical, judged, and written anew, and a
body is framed anew. So the destination cannot read a request otherwise than the policy did.

One request takes these steps, each in a file of its own:

1. `listening` accepts a client, and `client` reads its requests, through a tunnel if it asks for one.
2. `targets` makes the host and the path canonical.
3. `dialling` has the host decided, then each address, which `addresses` may refuse. `network` resolves and connects.
4. `credentials` and `signing` put a secret in its placeholder's place.
5. `exchange` has the request decided, sends it, and relays the reply, which `scrubbing` clears of secrets,
   with `base64_echoes`.
6. `websocket` takes over after an upgrade. For an MCP server, `remote_mcp` reads the bodies, with `event_stream`.
   For a host that `[protect]` names, `protected` swaps values and tokens.

`gate` is the only part that talks to the decision point, `authority` mints the certificates, and `refusals` are the
gateway's own replies. `stream` and `wire` are sockets and HTTP/1.1.
"""
