"""Whether Git's index has a file's present content. If so, that content is no secret from whoever can run Git there.

Git itself is not asked, since the agent may have written the repository's config. The agent can write the index too,
but it cannot put a hash there without knowing the content.
"""

import hashlib
import os
import stat
from pathlib import Path

_MAX_FILE_BYTES, _MAX_INDEX_BYTES = 1 << 20, 256 << 20
_MAX_PATH, _MAX_COPIES = 4096, 10_000
_SHORTENED_NAMES = b"DIRC\0\0\0\4"
"""How an index of version 4 starts."""


def is_env_file(path: str) -> bool:
    """Only these are looked up, since that takes time."""
    return "/.env" in path and f"{os.path.basename(path)}.".startswith(".env.")


def read_regular(path: str | bytes, limit: int, directory: int | None = None) -> bytes | None:
    """None for what is absent, is not a regular file, or is over `limit`. It never waits, as for a FIFO."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY, dir_fd=directory)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
        is_fit = stat.S_ISREG(status.st_mode) and status.st_size <= limit
        return os.read(descriptor, status.st_size) if is_fit else None
    finally:
        os.close(descriptor)


def _index_for(path: str) -> bytes:
    git = next((git for folder in Path(path).parents if os.path.lexists(git := folder / ".git")), None)
    if git and (pointer := read_regular(str(git), _MAX_FILE_BYTES)) and b"\0" not in pointer:
        git = git.parent / os.fsdecode(pointer.removeprefix(b"gitdir: ").strip())
    return (git and read_regular(str(git / "index"), _MAX_INDEX_BYTES)) or b""


def is_in_index(path: str) -> bool:
    if (content := read_regular(path, _MAX_FILE_BYTES)) is None:
        return False
    index, name, blob = _index_for(path), os.fsencode(os.path.basename(path)), b"blob %d\0%b" % (len(content), content)
    for digest in (hashlib.sha1(blob).digest(), hashlib.sha256(blob).digest()):
        at = 0
        for _ in range(_MAX_COPIES):
            if not (at := index.find(digest, at) + 1):
                break
            # The hash is followed by two bytes of flags, perhaps by two more, and then by the path.
            entry = index[at + len(digest) + 1 : at + len(digest) + _MAX_PATH]
            if index.startswith(_SHORTENED_NAMES) or entry[: entry.find(0, 2)].endswith(name):
                return True
    return False
