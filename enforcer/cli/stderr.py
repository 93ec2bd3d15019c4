"""Remarks on a command's result. They do not name enforcer, since no agent's output is beside them."""

from enforcer.base.logging import say
from ingest.text import printable


def note(message: str) -> None:
    """One line, whatever names it quotes."""
    say(printable(message), prefix="")


def warn(message: str) -> None:
    note(f"warning: {message}")


def warn_of_error(rendered: str) -> None:
    """Prints the compiler's error as a warning, for a policy that is used in spite of it."""
    say(rendered.removeprefix("error") + "\n", prefix="warning")
