"""How a command that fails says so."""

import sys

from enforcer.base.types import PolicyError
from ingest.errors import InputError, StateError
from ingest.text import printable


def reported(error: Exception) -> int:
    """Say what went wrong, and return the exit status. An error that nobody expected is raised again."""
    if not isinstance(error, PolicyError | InputError | StateError | OSError):
        raise error
    text = str(error) if isinstance(error, PolicyError) else f"error: {error}"
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)
    return 2 if isinstance(error, PolicyError | InputError) else 1
