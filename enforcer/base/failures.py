"""How a command that fails says so."""

from enforcer.base.logging import say
from enforcer.base.types import PolicyError
from ingest.errors import InputError, StateError


def reported(error: Exception) -> int:
    """Say what went wrong, and return the exit status. An error that nobody expected is raised again."""
    if not isinstance(error, PolicyError | InputError | StateError | OSError):
        raise error
    say(str(error), prefix="" if isinstance(error, PolicyError) else "error: ")
    return 2 if isinstance(error, PolicyError | InputError) else 1
