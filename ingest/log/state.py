"""Where things are in a state directory, and the lock that makes one process its writer."""

import fcntl
import os
from pathlib import Path

from ingest.errors import StateError

FORMAT = 1

LOG, JOURNAL, LOCK = "events.duckdb", "journal", "serve.lock"


def require_format(found: object, path: Path) -> None:
    if found != FORMAT:
        raise StateError(f"{path} has format {found}, and this version of enforcer reads format {FORMAT}")


def damaged(path: Path, cause: object) -> StateError:
    return StateError(f"{path} is damaged, and has been left as it is: {cause}")


def private_file(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def take_lock(state: Path) -> int:
    """Create `state` if need be, and lock it until the returned descriptor is closed or the process ends."""
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A directory that also holds other things keeps its mode. Our files are private either way.
        if all(entry.name.startswith(("events.", "journal.", "serve.", "token")) for entry in state.iterdir()):
            state.chmod(0o700)
        descriptor = private_file(state / LOCK)
    except OSError as error:
        raise StateError(f"cannot use {state} as a state directory: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(descriptor, 32).decode(errors="replace").strip() or "unknown"
        os.close(descriptor)
        message = (
            f"another `enforcer serve` (process {holder}) is already using {state}; stop it, or use another --state"
        )
        raise StateError(message) from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"{os.getpid()}\n".encode())
    return descriptor
