"""`enforcer status`."""
