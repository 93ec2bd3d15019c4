"""`enforcer explain`."""
