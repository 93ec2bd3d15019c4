"""A program's start as a request: `shell:exec` for the system's own standard utilities, `shell:spawn` for the rest."""

import os
import re
from functools import lru_cache

from ingest.event import Channel
from ingest.vocabulary import UTILITIES

_MANY_IN_ONE = ("busybox", "toybox", "coreutils")
_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")


@lru_cache(1024)
def _is_systems_own(name: str, resolved: str) -> bool:
    """Hard links count, but only among the system's own files."""
    own = [os.path.realpath(path) for folder in ("/usr/bin", "/bin") if os.path.exists(path := f"{folder}/{name}")]
    return any(os.path.dirname(path) == os.path.dirname(resolved) and os.path.samefile(path, resolved) for path in own)


def utility(executed: str, resolved: str, first_word: str) -> str | None:
    """Which of the system's utilities this is, however it was reached."""
    called, own = os.path.basename(executed), os.path.basename(resolved)
    # Such a program does what its first word says, so only that can name it.
    if own in _MANY_IN_ONE or "/coreutils/" in resolved:
        names = [os.path.basename(first_word).removeprefix("-")]
    else:
        names = [called, own, own.partition(".")[0]]
    return next((name for name in names if name in UTILITIES and _is_systems_own(name, resolved)), None)


@lru_cache(1024)
def channel_of(program_path: str) -> Channel:
    """The channel of what a process does, given its binary."""
    if _PYTHON.fullmatch(os.path.basename(program_path)):
        return "python"
    is_utility = os.path.basename(program_path) in _MANY_IN_ONE or utility(program_path, program_path, program_path)
    return "shell" if is_utility else "native"


def program_name(executed: str, first_word: str) -> str:
    """For a program that is no utility. `executed` is its path as the caller gave it.

    A caller chooses `argv[0]` freely, so that names the program only where it agrees with `executed`.
    """
    return first_word if os.path.basename(first_word) == os.path.basename(executed) else executed
