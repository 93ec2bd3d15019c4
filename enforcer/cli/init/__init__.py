"""`enforcer init`."""
