import cedarpy

from ingest.vocabulary import ACTION_SCHEMA


def test_cedar_takes_the_built_in_schema():
    """So the compiler need not ask it each time."""
    assert cedarpy.validate_policies("permit (principal, action, resource);", ACTION_SCHEMA).validation_passed
