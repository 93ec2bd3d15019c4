"""`enforcer check`."""
