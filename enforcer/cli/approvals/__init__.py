"""`enforcer approvals`."""
