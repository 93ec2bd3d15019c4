"""What tests share. A test module imports from here, and never from another test module.

A test's file lies where its source does: `tests/enforcer/gateway` tests `enforcer/gateway`. The other folders cut
across packages: `conformance`, `differential`, `faults`, `fuzz` and `stored`.
"""
