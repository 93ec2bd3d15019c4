"""`enforcer serve`: one decision point, on one event loop, for one state directory.

- `main` starts and stops it, and loads the policy again on SIGHUP.
- `service` answers requests and outcomes, for the two transports: `unix` and `http`.
- `ledger` records events in the journal. `durability` syncs the journal, and runs the process that drains it.
- `secrets` holds the HTTP token, and keeps it out of the log.
"""
