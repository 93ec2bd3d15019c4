"""Hooks for Claude Code and Codex. They see what a tool call says, and not what it does.

- `client` is what a harness runs, and `client.bash` its twin inside `run`. They pass the payload on unread.
- `payloads` reads it, in `serve`, by the protocol in the harness's descriptor. `ingest.tools` makes the requests.
- `installing` is `enforcer hook install`, with `codex_trust` for what Codex needs besides.
"""
