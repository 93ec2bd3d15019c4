"""A line for the operator, on standard error."""

import os
from contextlib import suppress

from ingest.text import printable_lines


def say(message: str, prefix: str = "enforcer: ") -> None:
    """The message may quote an agent, so its control characters are escaped."""
    with suppress(OSError):  # Nobody reading is no reason to stop deciding.
        os.write(2, f"{prefix}{printable_lines(message)}\n".encode(errors="replace"))
