"""Reads any number of the log's rows, of any size, in bounded memory.

Three things would grow otherwise. A sort holds all its rows, so they are read in the order in which they are stored.
DuckDB caches each block that it reads, so it is given a limit. And a fetch holds all its rows, so it takes few.
What is left is the part of a row group that DuckDB decompresses at once, which `row_groups` bounds.
"""

import itertools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ingest.log.store import Connection

_ROWS_IN_A_FETCH = 16
_BITS_IN_A_QUERY = 1 << 20
_LONG_COLUMNS = ("input", "output", "extra", "target", "reason", "error")
_MAX_ARROW_ROWS, _MAX_ARROW_BYTES = 4096, 4 << 20
_LIMITS = ("16MiB", "48MiB", "144MiB", "432MiB", "80%")
"""The last is DuckDB's default."""
_LIMITS_OF_A_SORT = (*_LIMITS[:2], _LIMITS[-1])  # A sort that fails must begin again, so it has fewer tries.

Part = TypeVar("Part", bound=Sequence[Any])


def _limited(
    connection: Connection, query: str, run: Callable[[str], Iterator[Part]], limits: Sequence[str] = _LIMITS
) -> Iterator[Part]:
    """The result in parts. A query that needs more memory than a limit gets the next, and goes on from where it was."""
    given = 0
    try:
        for limit in limits:
            try:
                connection.execute(f"SET memory_limit = '{limit}'")
                for part in run(f"FROM ({query}) OFFSET {given:d}" if given else query):
                    given += len(part)
                    yield part
                return
            except Exception as error:
                if "Out of Memory Error" not in str(error) or limit == limits[-1]:  # Arrow passes on only the text.
                    raise
    finally:
        # A caller that has stopped early may have closed the connection, or be reading another result from it.
        with suppress(Exception), connection.cursor() as cursor:
            cursor.execute("RESET memory_limit")


def fetched(connection: Connection) -> Iterator[tuple[Any, ...]]:
    """The rows of the query that it has just been given, with no limit on DuckDB's own memory."""
    return itertools.chain.from_iterable(iter(partial(connection.fetchmany, _ROWS_IN_A_FETCH), []))


def rows(
    connection: Connection, query: str, parameters: Sequence[Any] = (), *, sorts: bool = True
) -> Iterator[tuple[Any, ...]]:
    """The query must give its rows in the same order each time."""

    def run(text: str) -> Iterator[list[tuple[Any, ...]]]:
        return iter(partial(connection.execute(text, parameters).fetchmany, _ROWS_IN_A_FETCH), [])

    return itertools.chain.from_iterable(_limited(connection, query, run, _LIMITS_OF_A_SORT if sorts else _LIMITS))


def in_order(
    connection: Connection, columns: str, first: int, last: int, where: str = "true", parameters: Sequence[Any] = ()
) -> Iterator[tuple[Any, ...]]:
    """The rows of `log` with these numbers that pass the test. Only a log that someone has edited needs sorting."""
    span = f"FROM log WHERE seq BETWEEN {first:d} AND {last:d}"
    steps_back = f"FROM (SELECT seq - lag(seq) OVER () AS step {span}) WHERE step < 0 LIMIT 1"
    order = "ORDER BY seq" if connection.execute(steps_back).fetchall() else ""
    return rows(connection, f"SELECT {columns} {span} AND ({where}) {order}", parameters, sorts=bool(order))


def with_numbers(connection: Connection, columns: str, numbers: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """The rows of `log` with these rising numbers, each once. Each starts with its number, and then has `columns`."""
    for _, near in itertools.groupby(numbers, lambda number: number // _BITS_IN_A_QUERY):
        yield from _with_near_numbers(connection, columns, array("q", near))


def _with_near_numbers(connection: Connection, columns: str, numbers: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """The scan itself tests a bitmap, so it fetches no other row and keeps their order. A join would do neither."""
    first, last = numbers[0], numbers[-1]
    bits = bytearray((last - first) // 8 + 1)
    for number in numbers:
        bits[(number - first) // 8] |= 0x80 >> (number - first) % 8
    is_wanted = f"get_bit($1::BIT, (least(greatest(seq, {first:d}), {last:d}) - {first:d})::INTEGER) = 1"
    query = f"SELECT seq, {columns} FROM log WHERE seq BETWEEN $2 AND {last:d} AND {is_wanted}"
    given = 0
    for order in ("", "ORDER BY seq"):  # The second is for a log that someone has edited.
        for row in rows(connection, f"{query} {order}", [bytes(bits), numbers[given]], sorts=bool(order)):
            if row[0] == numbers[given]:
                yield row
                if (given := given + 1) == len(numbers):
                    return
            elif not order:
                break


def longest_text(connection: Connection, relation: str) -> float:
    """The most bytes that a value of the log may have, by DuckDB's statistics. Parquet has none of this kind."""
    lengths = ", ".join(f"stats({name}).max_string_length::BIGINT" for name in _LONG_COLUMNS)
    found = connection.execute(f"SELECT {lengths} FROM {relation} LIMIT 1").fetchall()
    return max((math.inf if length is None else length for row in found for length in row), default=0)


def rows_in_a_record_batch(connection: Connection, relation: str) -> int:
    """Arrow batches have a fixed number of rows, and each costs time. So it follows from the longest text stored."""
    fitting = _MAX_ARROW_BYTES / (1 + longest_text(connection, relation))
    return int(min(_MAX_ARROW_ROWS, max(_ROWS_IN_A_FETCH, fitting)))


def record_batches(connection: Connection, query: str, parameters: Sequence[Any], count: int) -> Iterator[Any]:
    """As `rows`, in Arrow batches of `count` rows."""

    def run(text: str) -> Iterator[Any]:
        with connection.sql(text, params=parameters).to_arrow_reader(count) as reader:
            yield from reader

    return _limited(connection, query, run)
