"""Remarks on a command's result. Unlike `say`, they do not name enforcer, since no agent's output is beside them."""

import sys

from ingest.text import printable


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def warn_of_error(rendered: str) -> None:
    """Prints the compiler's error as a warning, for a policy that is used in spite of it."""
    print("warning" + rendered.removeprefix("error"), end="\n\n", file=sys.stderr)
