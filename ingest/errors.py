"""The two ways in which a command fails. A message names the place, the cause and, if there is one, the next step."""

from collections.abc import Iterable


class InputError(ValueError):
    """Input that is refused: a policy, a schema, a trace, a request or a query."""


class StateError(RuntimeError):
    """A file or a state directory that cannot be read or written."""


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    import difflib

    spellings = {candidate.lower(): candidate for candidate in sorted(known)}
    found = difflib.get_close_matches(name[:200].lower(), spellings, n=1)
    return spellings[found[0]] if found else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suffix for a one-line message; empty if nothing is close."""
    found = near_miss(name, known)
    return f" (did you mean `{found}`?)" if found else ""
