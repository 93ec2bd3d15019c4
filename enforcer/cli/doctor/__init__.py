"""`enforcer doctor`."""
