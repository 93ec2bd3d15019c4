"""The whole history, for reading: the log together with the journal's tail."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ingest.errors import StateError
from ingest.event import Event
from ingest.log import buffers, journal, row_groups, store
from ingest.log.row import GENESIS, OWN_COLUMNS, SHARED_COLUMNS, Row, chained, pack, to_events
from ingest.log.row_groups import Batch
from ingest.log.state import LOG
from ingest.log.store import Connection

TIMEOUT_SECONDS = 60
_OWN = ", ".join("coalesce(reason, error) AS why" if name == "reason" else name for name in OWN_COLUMNS)
EVENT_SELECTION = f"concat({', chr(10), '.join(SHARED_COLUMNS)}) AS shared, {_OWN}"

PAGE = 122_880
"""A long read lets go of the log after this many rows."""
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


def _in_memory(connection: Connection, name: str, batches: Iterable[Batch]) -> None:
    connection.execute(f"ATTACH ':memory:' AS {name}; CREATE TABLE {name}.log {store.TABLE}")
    for batch in batches:
        row_groups.insert(connection, f"{name}.log", batch)


def _in_temporary_file(connection: Connection, name: str, batches: Iterable[Batch]) -> None:
    """The file has no name once it is written, so nothing is left behind."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="enforcer-journal-") as folder:
        path = Path(folder, "tail.duckdb").absolute()
        store.write_draft(connection, path, f"CREATE TABLE fresh.log {store.TABLE}")
        row_groups.write(path, batches, store.with_extracted("batch"), force_compression="uncompressed")
        connection.execute(f"ATTACH {store.literal(str(path))} AS {name} (READ_ONLY)")


def _attach_tail(connection: Connection, state: Path, name: str) -> bool:
    """Attaches as `<name>_tail` the journal's rows that the log lacks, if there are any."""
    import duckdb

    last, _, digest = store.head(connection, name)
    newest, tail = max(journal.files(state), default=0), f"{name}_tail"

    def batches() -> Iterator[Batch]:
        reached = last
        for batch in row_groups.batches(store.continuation(journal.entries(state), last, digest, state)):
            reached = batch.last
            yield batch
        store.require_next(newest, reached, state)

    rest = batches()
    if (first := next(rest, None)) is None:
        return False
    if not first.is_full:
        _in_memory(connection, tail, [first, *rest])
        return True
    try:  # Someone has held the log, and there is no limit to how much has piled up.
        _in_temporary_file(connection, tail, itertools.chain([first], rest))
    except (OSError, duckdb.Error):  # The disk may be full.
        _in_memory(connection, tail, batches())
    return True


def _with_orphans(connection: Connection, name: str, log: str, orphaned: list[Row]) -> str:
    if not (new := buffers.unrecorded(orphaned, connection, log)):
        return log
    found = connection.execute(f"SELECT hash FROM ({log}) ORDER BY seq DESC LIMIT 1").fetchall()
    digest, entries = found[0][0] if found else GENESIS, []
    for row in new:
        digest = chained(digest, packed := pack(row))
        entries.append((row.seq, packed, digest))
    _in_memory(connection, f"{name}_orphans", row_groups.batches(entries))
    return f"{log} UNION ALL FROM {name}_orphans.log"


def _inode(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_ino
    return None


@contextmanager
def with_tail(
    connection: Connection, state: Path, timeout: float, waiting: Callable[[str], None] | None, name: str
) -> Iterator[str]:
    """Attaches the log as `name`, and gives a query for every row so far."""
    if not (state / LOG).exists() and not journal.files(state):
        raise StateError(f"there is no log in {state}; `enforcer serve` makes one, and --state says where")
    orphaned = buffers.rows_of(buffers.files(state), only_orphans=True)  # First, since a start moves them on.
    while True:
        inode = _inode(state / LOG)
        with store.attached(connection, state, False, timeout, waiting, LOG, name):
            try:
                has_tail = _attach_tail(connection, state, name)
            except StateError:
                if _inode(state / LOG) == inode:
                    raise
                continue  # `prune` has replaced the log, and trimmed the journal to fit the new one.
            log = f"FROM {name}.log UNION ALL FROM {name}_tail.log" if has_tail else f"FROM {name}.log"
            yield _with_orphans(connection, name, log, orphaned) if orphaned else log
            return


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
            with suppress(duckdb.CatalogException):  # A filter would gather 2,048 rows from row groups of large ones.
                connection.execute("SET enable_caching_operators = false")
            yield connection
    except duckdb.Error as error:
        raise store.failure(state, "read", error) from None


def last_seq(connection: Connection) -> int:
    return int(connection.execute("SELECT coalesce(max(seq), 0) FROM log").fetchall()[0][0])


def request_and_outcome(state: Path, seq: int, request_id: str, timeout: float) -> tuple[Event | None, str, bool]:
    """The request with this number and id, its channel, and whether it has an outcome."""
    with history(state, timeout) as connection:
        query = f"SELECT {EVENT_SELECTION}, channel FROM log WHERE seq = ? AND request_id = ? AND verdict IS NOT NULL"
        found = connection.execute(query, [seq, request_id]).fetchall()
        query = "SELECT 1 FROM log WHERE seq > ? AND request_id = ? LIMIT 1"
        ended = bool(found and connection.execute(query, [seq, request_id]).fetchall())
    return (next(to_events([found[0][:-1]])), found[0][-1], ended) if found else (None, "", False)
