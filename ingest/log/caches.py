"""Files in a state directory that only save time. One that is stale, damaged or absent is a miss, and nothing more."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ingest.log.state import private_file

MAX_BYTES = 8 << 20
_CHECKSUM_BYTES = 32


def signature(statuses: Iterable[os.stat_result]) -> bytes:
    """It changes if one of these files is written or replaced, even if its old times are then put back."""
    return repr([(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in statuses]).encode()


def _checksum(key: bytes, value: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key).digest() + value).digest()


def read(path: Path, key: bytes) -> bytes | None:
    """What this user has written there under this key."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and status.st_size:
            checksum, value = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES)
            return value if checksum == _checksum(key, value) else None
    return None


def write(path: Path, key: bytes, value: bytes) -> None:
    """Only the holder of the state directory's lock may. A file that was cut off fails its checksum."""
    with suppress(OSError):
        path.unlink(missing_ok=True)
        if len(value) <= MAX_BYTES:
            with open(private_file(path, os.O_EXCL), "wb") as file:
                file.write(_checksum(key, value) + value)
