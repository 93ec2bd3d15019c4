"""The two ways in which a command fails. A message names the place, the cause and, if there is one, the next step."""

from collections.abc import Iterable
from functools import lru_cache

_COMPARED = 200


class InputError(ValueError):
    """Input that is refused: a policy, a schema, a trace, a request or a query."""


class StateError(RuntimeError):
    """A file or a state directory that cannot be read or written."""


@lru_cache(64)  # A long trace makes the same mistake at every line.
def _nearest(name: str, known: frozenset[str], likeness: float) -> str | None:
    import difflib

    spellings = {candidate[:_COMPARED].lower(): candidate for candidate in sorted(known)}
    found = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=likeness)
    return spellings[found[0]] if found else None


def near_miss(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that `name` is most likely a misspelling of. With a `likeness` of 1, only case may differ."""
    return _nearest(name[:_COMPARED], frozenset(known), likeness)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suffix for a one-line message; empty if nothing is close."""
    found = near_miss(name, known)
    return f" (did you mean `{found}`?)" if found else ""
