"""`enforcer mcp`."""
