"""A line for the operator, on standard error."""

import os
from contextlib import suppress

from ingest.text import printable


def say(message: str) -> None:
    with suppress(OSError):  # Nobody reading is no reason to stop deciding.
        os.write(2, ("enforcer: " + "\n".join(map(printable, message.split("\n"))) + "\n").encode(errors="replace"))
