"""Writes the log in row groups whose size is bounded in bytes, as well as in rows.

DuckDB decompresses a row group 2,048 rows at a time, however large they are, so the writer decides how much memory
every reader will need. The rows that one checkpoint adds become one row group. Left to itself, DuckDB would merge those
by their number of rows alone, and rewrite the last one at every checkpoint. So that is turned off, and `append` merges.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ingest.log.journal import Entry
from ingest.log.row import COLUMNS, json_text
from ingest.log.store import Connection, connect, literal, with_batch, with_extracted

LARGE_ROW_BYTES = 2048
MAX_ROWS, MAX_LARGE_BYTES = 65_536, 6 << 20
"""A row group is full with this many rows, or with this many bytes in large ones."""
WRITER_SETTINGS: dict[str, Any] = {"threads": 1, "max_vacuum_tasks": 0, "checkpoint_threshold": "1KB"}
"""With the last, a commit is a checkpoint, and the rows are not first written to a write-ahead log."""

_PIECE = 1 / 128  # So much of a row group is converted at a time, which stays in the processor's cache.
_FINAL = 1 / 2  # A row group that is this full is never rewritten.
_TINY = 1 / 256  # One that is no fuller than this costs less to rewrite than to keep.


def fullness_of(rows: int, large_bytes: int) -> float:
    """What part of a row group they take."""
    return rows / MAX_ROWS + large_bytes / MAX_LARGE_BYTES


class Batch(Struct):
    rows: Any
    """An Arrow table."""
    fullness: float

    @property
    def is_full(self) -> bool:
        return self.fullness >= 1

    @property
    def first(self) -> int:
        return int(self.rows["seq"][0].as_py())

    @property
    def last(self) -> int:
        return int(self.rows["seq"][-1].as_py())


def _converted(entries: list[Entry]) -> Any:
    import pyarrow as pa

    types = {"BIGINT": pa.int64(), "VARCHAR[]": pa.list_(pa.string()), "BLOB": pa.binary()}
    _, packed, digests = zip(*entries, strict=True)
    columns = [*zip(*map(msgspec.msgpack.Decoder().decode, packed), strict=True), digests]
    pool = pa.system_memory_pool()  # Arrow's own keeps much of what has been freed.
    arrays = [
        pa.array(column, types.get(type_, pa.string()), memory_pool=pool)
        for column, type_ in zip(columns, COLUMNS.values(), strict=True)
    ]
    return pa.table(arrays, names=list(COLUMNS))


def _pieces(entries: Iterable[Entry]) -> Iterator[Batch]:
    piece, fullness, each = list[Entry](), 0.0, fullness_of(1, 0)
    for entry in entries:
        piece.append(entry)
        size = len(entry[1])
        fullness += each if size <= LARGE_ROW_BYTES else fullness_of(1, size)
        if fullness >= _PIECE:
            yield Batch(_converted(piece), fullness)
            piece, fullness = [], 0.0
    if piece:
        yield Batch(_converted(piece), fullness)


def _joined(pieces: list[Batch]) -> Batch:
    """It empties the list, so that a generator keeps nothing of a batch that it has given out."""
    import pyarrow as pa

    whole = Batch(pa.concat_tables(piece.rows for piece in pieces), sum(piece.fullness for piece in pieces))
    pieces.clear()
    return whole


def _gathered(pieces: Iterable[Batch], enough: float = 1) -> Iterator[Batch]:
    """The same rows, in batches that are all so full but for the last."""
    held, fullness = list[Batch](), 0.0
    for piece in pieces:
        held.append(piece)
        if (fullness := fullness + piece.fullness) >= enough:
            fullness = 0.0
            yield _joined(held)
    if held:
        yield _joined(held)


def batches(entries: Iterable[Entry]) -> Iterator[Batch]:
    """Each has the `COLUMNS` of one row group."""
    return _gathered(_pieces(entries))


def regrouped(record_batches: Iterable[Any]) -> Iterator[Batch]:
    """The rows of small Arrow batches, a row group at a time."""
    import pyarrow as pa

    def measured(rows: Any) -> Batch:
        large_bytes = max(0, rows.get_total_buffer_size() - len(rows) * LARGE_ROW_BYTES)
        return Batch(pa.Table.from_batches([rows]), fullness_of(len(rows), large_bytes))

    def compacted(piece: Batch) -> Batch:
        """Each column of a batch of a few rows takes more room than they do."""
        return Batch(piece.rows.combine_chunks(pa.system_memory_pool()), piece.fullness)

    return _gathered(map(compacted, _gathered(map(measured, record_batches), _PIECE)))


def insert(connection: Connection, table: str, batch: Batch, source: str | None = None) -> None:
    first = "" if source is None else f"{literal(source)}, "
    with_batch(connection, f"INSERT INTO {table} SELECT {first}* FROM ({with_extracted('batch')})", batch.rows)


def write(path: Path, new: Iterable[Batch], query: str, **settings: Any) -> None:
    """Add a row group to the `log` of a file that nobody else has open, for each batch. `query` reads `batch`."""
    with connect(**WRITER_SETTINGS, **settings) as connection:
        for batch in new:  # What has been written stays in DuckDB's cache until the file is detached.
            connection.execute(f"ATTACH {literal(str(path))} AS fresh")
            with_batch(connection, f"INSERT INTO fresh.log {query}", batch.rows)
            connection.execute("CHECKPOINT fresh; DETACH fresh")


class _Group(Struct, array_like=True):
    first: int
    fullness: float


class _Unmerged(Struct):
    """The row groups at the end of the log that may yet be merged. It is kept as the comment on the table `format`."""

    last: int
    """The log's last row when this was written. If it has another now, someone else has written it."""
    groups: list[_Group]


def _unmerged(connection: Connection, last: int) -> list[_Group]:
    query = "SELECT comment FROM duckdb_tables() WHERE database_name = 'stored' AND table_name = 'format'"
    ((comment,),) = connection.execute(query).fetchall()
    try:
        found = msgspec.json.decode(comment or "", type=_Unmerged)
    except ValueError:
        return []
    return found.groups if found.last == last else []


def append(connection: Connection, batch: Batch) -> None:
    """Add the next rows to `stored.log` in one transaction, on a connection with the `WRITER_SETTINGS`.

    The last row groups are rewritten with them, unless those are over twice as full. So few groups are ever small, and
    no row is written more than a few times.
    """
    groups, new = _unmerged(connection, batch.first - 1), _Group(batch.first, batch.fullness)
    while groups and groups[-1].fullness <= min(max(2 * new.fullness, _TINY), 1 - new.fullness):
        older = groups.pop()
        new = _Group(older.first, older.fullness + new.fullness)
    connection.execute("BEGIN")
    if new.first < batch.first:
        ours = f"FROM stored.log WHERE seq >= {new.first:d}"
        connection.execute(f"CREATE TEMP TABLE moved AS {ours}; DELETE {ours}")
        connection.execute("INSERT INTO stored.log FROM moved; DROP TABLE moved")
    insert(connection, "stored.log", batch)
    unmerged = _Unmerged(batch.last, [*groups, new] if new.fullness < _FINAL else [])
    connection.execute(f"COMMENT ON TABLE stored.format IS {literal(json_text(unmerged))}; COMMIT")
