"""What every command has around it: usable standard streams, and a message and an exit status for its failure."""

import io
import os
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_STREAMS = {"stdin": "r", "stdout": "w", "stderr": "w"}
_INTERRUPTED = 130


def guarded(work: Callable[[], T], passed_on: tuple[type[Exception], ...] = ()) -> T:
    """Exits if `work` fails, unless its error is one of those to be `passed_on`."""
    for name, mode in _STREAMS.items():
        if getattr(sys, name) is None:  # Or else some file of ours would get its number.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a character that an agent used.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return work()
        finally:
            sys.stdout.flush()
    except passed_on:
        raise
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if isinstance(error, OSError):  # Or else what could not be written would be tried again at the exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        from enforcer.base.failures import reported

        sys.exit(1 if isinstance(error, BrokenPipeError) else reported(error))
