"""`enforcer run`."""
