"""Where `--output` sends a command's result."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ingest.errors import InputError


@contextmanager
def open_output(name: str | None, *, is_binary: bool) -> Iterator[IO[bytes]]:
    """A file is replaced only once all has been written. Like the log, it is for its owner alone."""
    if name is None and is_binary and sys.stdout.isatty():
        raise InputError("this is not for a terminal; give --output FILE")
    if name is None or (os.path.exists(name) and not os.path.isfile(name)):
        with open(name or sys.stdout.fileno(), "wb", closefd=name is not None) as stream:
            yield stream
        return
    path = Path(name).resolve()
    if not path.parent.is_dir():
        raise InputError(f"cannot write {name}: there is no directory {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with open(os.open(draft := Path(folder, "new"), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            yield file
        draft.replace(path)
