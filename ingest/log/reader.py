"""The whole history, for reading: the log together with the journal's tail."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ingest.errors import StateError
from ingest.event import Event
from ingest.log import buffers, journal, store
from ingest.log.row import OWN_COLUMNS, SHARED_COLUMNS, chained, pack, to_events
from ingest.log.state import LOG
from ingest.log.store import Connection

TIMEOUT_SECONDS = 60
_OWN = ", ".join("coalesce(reason, error) AS why" if name == "reason" else name for name in OWN_COLUMNS)
EVENT_SELECTION = f"concat({', chr(10), '.join(SHARED_COLUMNS)}) AS shared, {_OWN}"

PAGE = 122_880  # One of DuckDB's row groups.
_BATCH = 32_768
# Closing any descriptor of a file releases all of a process's locks on it, so its threads take turns.
_TURN = threading.Lock()


@contextmanager
def turn(timeout: float) -> Iterator[None]:
    if not _TURN.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
        raise store.Busy("the log is being read for a reload")
    try:
        yield
    finally:
        _TURN.release()


@contextmanager
def with_tail(
    connection: Connection, state: Path, timeout: float, waiting: Callable[[str], None] | None, name: str
) -> Iterator[str]:
    """Attaches the log as `name`, and gives a query for every row so far."""
    if not (state / LOG).exists() and not journal.files(state):
        raise StateError(f"there is no log in {state}; `enforcer serve` makes one, and --state says where")
    orphaned = buffers.rows_of(buffers.files(state), only_orphans=True)  # First, since a start moves them on.
    newest, entries = max(journal.files(state), default=0), journal.snapshot(state)
    with store.attached(connection, state, False, timeout, waiting, LOG, name):
        last, _, digest = store.head(connection, name)
        tail = store.continuation(entries, last, digest, state)
        store.require_next(newest, tail[-1][0] if tail else last, state)
        if tail or orphaned:
            connection.execute(f"CREATE TABLE {name}_tail {store.TABLE}")
        for start in range(0, len(tail), _BATCH):  # It is long if someone has held the log.
            store.insert(connection, f"{name}_tail", tail[start : start + _BATCH])
        log = f"FROM {name}.log UNION ALL FROM {name}_tail" if tail or orphaned else f"FROM {name}.log"
        if orphaned and (new := buffers.unrecorded(orphaned, connection, log)):
            digest, entries = tail[-1][2] if tail else digest, []
            for row in new:
                digest = chained(digest, packed := pack(row))
                entries.append((row.seq, packed, digest))
            store.insert(connection, f"{name}_tail", entries)
        yield log


@contextmanager
def history(
    state: Path, timeout: float = TIMEOUT_SECONDS, waiting: Callable[[str], None] | None = None, **settings: Any
) -> Iterator[Connection]:
    """A connection on which `log` is every row so far. The log cannot be drained into until the block ends."""
    import duckdb

    try:
        with (
            turn(timeout),
            store.connect(**settings) as connection,
            with_tail(connection, state, timeout, waiting, "stored") as log,
        ):
            connection.execute(f"CREATE VIEW log AS {log}")
            yield connection
    except duckdb.Error as error:
        raise store.failure(state, "read", error) from None


def last_seq(connection: Connection) -> int:
    return int(connection.execute("SELECT coalesce(max(seq), 0) FROM log").fetchall()[0][0])


def rows(connection: Connection, query: str, parameters: list[Any]) -> Iterator[tuple[Any, ...]]:
    connection.execute(query, parameters)
    while batch := connection.fetchmany(4096):
        yield from batch


def request_and_outcome(state: Path, seq: int, request_id: str, timeout: float) -> tuple[Event | None, str, bool]:
    """The request with this number and id, its channel, and whether it has an outcome."""
    with history(state, timeout) as connection:
        query = f"SELECT {EVENT_SELECTION}, channel FROM log WHERE seq = ? AND request_id = ? AND verdict IS NOT NULL"
        found = connection.execute(query, [seq, request_id]).fetchall()
        query = "SELECT 1 FROM log WHERE seq > ? AND request_id = ? LIMIT 1"
        ended = bool(found and connection.execute(query, [seq, request_id]).fetchall())
    return (next(to_events([found[0][:-1]])), found[0][-1], ended) if found else (None, "", False)
