"""The journal: rows that have been answered for, until they are in the log.

A commit is a write to SQLite's write-ahead log, so it outlives the process at once, and the machine after `sync`.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from ingest.errors import StateError
from ingest.log.state import FORMAT, JOURNAL, damaged, private_file, require_format, sync_file

Entry = tuple[int, bytes, bytes]
"""A sequence number, its packed row, and its hash."""


def _failure(path: Path, error: sqlite3.Error) -> StateError:
    return (
        StateError(f"cannot use {path}: {error}")
        if isinstance(error, sqlite3.OperationalError)
        else damaged(path, error)
    )


def _is_set_up(connection: sqlite3.Connection, path: Path) -> bool:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version or connection.execute("SELECT 1 FROM sqlite_schema").fetchone():
        require_format(version, path)
    return bool(version)


class Journal:
    """The writer's connection. Only the holder of the state directory's lock may make one."""

    def __init__(self, state: Path) -> None:
        self._path = path = state / JOURNAL
        try:
            os.close(private_file(path))
            self._connection = sqlite3.connect(path, isolation_level=None)
            if not _is_set_up(self._connection, path):
                self._connection.executescript(
                    "PRAGMA journal_mode = WAL; BEGIN;"
                    "CREATE TABLE journal (seq INTEGER PRIMARY KEY, row BLOB NOT NULL, hash BLOB NOT NULL);"
                    f"PRAGMA user_version = {FORMAT}; COMMIT;"
                )
            self._connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 16777216;")
            sync_file(state)
        except sqlite3.Error as error:
            raise _failure(path, error) from None
        except OSError as error:
            raise StateError(f"cannot write {path}: {error.strerror}") from None
        self._cursor = self._connection.cursor()

    def append(self, entry: Entry) -> None:
        try:
            self._cursor.execute("INSERT INTO journal VALUES (?, ?, ?)", entry)
        except sqlite3.Error as error:
            raise StateError(f"cannot write {self._path}: {error}") from None

    def trim(self, before: int, at_most: int) -> bool:
        """Delete the oldest rows below `before`, and say whether there may be more."""
        try:
            query = "DELETE FROM journal WHERE seq < min(?, (SELECT min(seq) FROM journal) + ?)"
            return self._connection.execute(query, (before, at_most)).rowcount > 0
        except sqlite3.Error as error:
            raise StateError(f"cannot write {self._path}: {error}") from None

    def sync(self) -> None:
        """Put every commit so far on the disk. Any thread may call this."""
        # SQLite holds no lock on this file, so closing a descriptor of it releases none.
        try:
            sync_file(Path(f"{self._path}-wal"))
        except OSError as error:
            raise StateError(f"cannot sync {self._path}: {error.strerror}") from None

    def close(self) -> None:
        self._connection.close()


def snapshot(state: Path, after: int = 0, room: float = float("inf")) -> list[Entry]:
    """The journal's entries past `after`, in order, until they fill `room` bytes. This never makes the writer wait."""
    path = state.absolute() / JOURNAL
    if not path.exists():
        return []
    # Reading a database in WAL mode creates files beside it, unless SQLite is told that nothing can change it.
    frozen = not os.access(state, os.W_OK) and not Path(f"{path}-wal").exists()
    try:
        with closing(
            sqlite3.connect(f"{path.as_uri()}?{'immutable=1' if frozen else 'mode=ro'}", uri=True)
        ) as connection:
            if not _is_set_up(connection, path):
                return []
            entries = []
            for entry in connection.execute("SELECT seq, row, hash FROM journal WHERE seq > ? ORDER BY seq", (after,)):
                entries.append(entry)
                if (room := room - len(entry[1])) <= 0:
                    break
            return entries
    except sqlite3.Error as error:
        raise _failure(path, error) from None
