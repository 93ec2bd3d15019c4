"""`enforcer schema`."""
