"""`enforcer demo`."""
