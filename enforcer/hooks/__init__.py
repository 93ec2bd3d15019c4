"""Hooks for Claude Code and Codex. They see what a tool call says, and not what it does.

A harness runs a **hook** before and after each tool call, and gives it a **payload**. The **client** is that program.
It passes the payload on unread, and has a twin in bash for use inside `run`. Users' settings hold the paths of both, so
neither may move. `serve` reads the payload by the protocol in the harness's descriptor. **Installation** puts the
client into a harness's settings, and tries it.
"""
