"""`enforcer serve`: one decision point, on one event loop, for one state directory.

- `main` starts and stops it, and loads the policy again on SIGHUP.
- `service` answers requests and outcomes, for the two transports: `unix` and `http`. `depth` limits their JSON.
- `ledger` records events in the journal. `durability` syncs the journal, and runs the process that drains it.
- `runs` answers the attached sandboxes. `transient` is the `serve` that `run` starts.
- `handovers` takes descriptors: for `gateways`, for the MCP broker, and for `inside`, where an agent raises tool calls.
- `admin` carries out what operators and approvers ask.
- `telemetry` exports decisions, and what the `collector` takes from an agent.
- `tools` decides tool calls and hooks' payloads.
- `secrets` holds the HTTP tokens, and keeps those and the gateway's secrets out of the log.
"""
