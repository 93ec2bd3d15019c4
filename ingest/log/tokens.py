"""The token table's file: the only place in a state directory that holds protected values.

A token's number is never given out twice, even after a prune, since an agent may still hold the token.

A reply waits until its new entries are on the disk, and a row for each would take most of its time. So they are first
appended as one batch. They get their rows with the next record of their uses, or when the file is next read or pruned.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from ingest.errors import StateError
from ingest.log.reader import history
from ingest.log.state import FORMAT, TOKENS, damaged, drafting, publish, require_format
from ingest.vocabulary import TOKENISE

_TABLES = f"""
    BEGIN;
    CREATE TABLE tokens (token BLOB PRIMARY KEY, used INTEGER NOT NULL, entry BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE kinds (kind TEXT PRIMARY KEY, issued INTEGER NOT NULL);
    PRAGMA user_version = {FORMAT};
    COMMIT"""
_BATCHES = "CREATE TABLE IF NOT EXISTS batches (entries BLOB NOT NULL)"


class Entry(Struct, array_like=True, eq=False, gc=False):
    token: bytes
    kind: str
    key: bytes
    """What all spellings of the value have in common."""
    spellings: tuple[bytes, ...]
    """The token resolves to the first."""
    is_bare: bool
    """Whether it was a JSON number or boolean."""
    tables: frozenset[str]
    """The `[protect]` tables in whose sources it has been seen."""
    used: int


_encode = msgspec.msgpack.Encoder().encode
_SETTINGS = """PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON;
    PRAGMA temp_store = MEMORY"""  # Or else `VACUUM` would copy the values to a file outside the state directory.


@contextmanager
def _opened(state: Path) -> Iterator[sqlite3.Connection]:
    path = state / TOKENS
    try:
        if not path.exists():
            with drafting(path) as draft:
                with closing(sqlite3.connect(draft)) as connection:
                    connection.executescript(_TABLES)
                publish(draft, path)
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(_SETTINGS)
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():  # SQLite takes that for a new one.
                raise damaged(path, "it is empty")
            require_format(connection.execute("PRAGMA user_version").fetchone()[0], path)
            with connection:
                yield connection
    except (OSError, sqlite3.OperationalError) as error:
        raise StateError(f"cannot use {path}: {getattr(error, 'strerror', error)}") from None
    except sqlite3.DatabaseError as error:
        raise damaged(path, error) from None


def require_kept(state: Path) -> None:
    """A new table would start its numbers again."""
    if (state / TOKENS).exists():
        return
    with history(state, float("inf")) as connection:
        if connection.execute("FROM log WHERE action = ? AND verdict = 'allow' LIMIT 1", [TOKENISE]).fetchall():
            raise StateError(
                f"{state / TOKENS} is missing, so a token that an agent holds could come to mean another value. "
                "Put it back; or end those agents' conversations, and prune the log or use a new state directory"
            )


def _put(connection: sqlite3.Connection, entries: Iterable[Entry]) -> None:
    connection.executemany("REPLACE INTO tokens VALUES (?, ?, ?)", ((e.token, e.used, _encode(e)) for e in entries))


def _unbatch(connection: sqlite3.Connection, state: Path) -> None:
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'batches'").fetchone():
        for (batch,) in connection.execute("SELECT entries FROM batches ORDER BY rowid").fetchall():
            with _decoding(state):
                _put(connection, msgspec.msgpack.decode(batch, type=list[Entry]))
        connection.execute("DROP TABLE batches")


@contextmanager
def _decoding(state: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError):
        raise damaged(state / TOKENS, "an entry cannot be read") from None


def read(state: Path) -> tuple[list[Entry], dict[str, int]]:
    """The entries, and how many tokens of each kind there have ever been."""
    decode = msgspec.msgpack.Decoder(Entry).decode
    with _opened(state) as connection, _decoding(state):
        _unbatch(connection, state)
        entries = [decode(entry) for (entry,) in connection.execute("SELECT entry FROM tokens")]
        return entries, dict(connection.execute("SELECT kind, issued FROM kinds"))


def append(state: Path, entries: list[Entry], issued: Mapping[str, int]) -> None:
    """They are on the disk when this returns."""
    with _opened(state) as connection:
        connection.executemany("REPLACE INTO kinds VALUES (?, ?)", issued.items())  # It begins the transaction.
        connection.execute(_BATCHES)
        connection.execute("INSERT INTO batches VALUES (?)", [_encode(entries)])


def write(state: Path, entries: Iterable[Entry], issued: Mapping[str, int]) -> None:
    """As `append`, but each gets its row. All that have been appended since the file was read must be among them."""
    with _opened(state) as connection:
        _put(connection, entries)
        connection.executemany("REPLACE INTO kinds VALUES (?, ?)", issued.items())
        connection.execute("DROP TABLE IF EXISTS batches")


def prune(state: Path, before: int) -> int:
    """Removes those that have not been used since. Returns how many."""
    if not (state / TOKENS).exists():
        return 0
    with _opened(state) as connection:
        _unbatch(connection, state)
        removed = connection.execute("DELETE FROM tokens WHERE used < ?", [min(before, 2**63 - 1)]).rowcount
        connection.commit()
        connection.execute("VACUUM")
        return removed
