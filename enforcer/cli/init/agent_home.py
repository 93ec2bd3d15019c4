"""Writes files in the agent's home, where an agent may have left anything, and may still be at work.

Every name is looked up in a directory that is already open, and no link is followed. So nothing outside the home is
read or written, whatever is swapped meanwhile. Whatever is in the way is unlinked, or else reported.
"""

import os
import stat
from contextlib import ExitStack, suppress

from ingest.errors import StateError
from ingest.harnesses.descriptor import Rewrite

_MAX_BYTES = 16 << 20
_AS_IT_IS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def _entered(folder: int, name: str) -> int:
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            os.unlink(name, dir_fd=folder)
    with suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=folder)
    return os.open(name, _AS_IT_IS | os.O_DIRECTORY, dir_fd=folder)


def _text(folder: int, name: str) -> str:
    """Empty unless it is a regular file."""
    try:
        if not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            return ""
    except FileNotFoundError:
        return ""
    with open(os.open(name, _AS_IT_IS, dir_fd=folder), "rb") as file:
        data = file.read(_MAX_BYTES + 1) or b""
    if len(data) > _MAX_BYTES:
        raise OSError(0, f"it is over the limit of {_MAX_BYTES >> 20} MiB")
    return data.decode(errors="replace")


def rewrite_file(home: str, path: str, rewrite: Rewrite) -> None:
    """`path` is from the home. A text that starts with `#!` is made a program."""
    *folders, name = path.split("/")
    try:
        with ExitStack() as stack:
            stack.callback(os.close, folder := os.open(home, os.O_RDONLY | os.O_DIRECTORY))
            for part in folders:
                stack.callback(os.close, folder := _entered(folder, part))
            text = rewrite(_text(folder, name))
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            mode = 0o700 if text.startswith("#!") else 0o600
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
                file.write(text.encode())
    except OSError as error:
        raise StateError(f"cannot write {home}/{path}: {error.strerror}; remove what is in its way") from None
