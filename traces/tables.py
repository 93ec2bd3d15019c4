"""A query's result as a table, CSV, JSON or Parquet. What an agent wrote stays text in each of them."""

import csv
import datetime as dt
import decimal
import io
import json
from collections.abc import Callable
from typing import IO

import msgspec

from ingest.errors import InputError
from ingest.log.row_groups import regrouped
from ingest.text import display_width, printable
from traces.sql import Result

MAX_TABLE_ROWS = 10_000
_MAX_TABLE_CHARS = 8 << 20

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_MAX_PADDING = 100  # A longer cell is whole, and does not widen every other row.

_encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case str() | int() | float() | decimal.Decimal() | dt.date() if not isinstance(value, bool):
            return str(value)
        case bytes():
            return value.hex()
    return _encode(value).decode()


def _table(result: Result, out: IO[bytes]) -> None:
    """The widths are those of the first rows, so that a long result need not be held."""
    columns, values = result.rows()
    if [name for name, _ in columns] == ["explain_key", "explain_value"]:
        columns, values = columns[1:], ((line,) for _, plan in values for line in str(plan).split("\n"))
    rows = ([printable(_cell(value)) for value in row] for row in values)
    names = [printable(name) for name, _ in columns]
    first, size = list[list[str]](), 0
    for row in rows:
        first.append(row)
        if len(first) == MAX_TABLE_ROWS or (size := size + sum(map(len, row))) >= _MAX_TABLE_CHARS:
            break
    widths = [min(_MAX_PADDING, max(map(display_width, column))) for column in zip(names, *first, strict=True)]
    for part in ([names, ["-" * width for width in widths]], first, rows):
        for row in part:
            padded = (text + " " * (width - display_width(text)) for text, width in zip(row, widths, strict=True))
            out.write("  ".join(padded).rstrip().encode() + b"\n")


def _csv_cell(value: object, terminal: bool) -> str:
    # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
    text = "'" + value if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else _cell(value)
    return printable(text) if terminal else text


def _csv(result: Result, out: IO[bytes]) -> None:
    columns, rows = result.rows()
    text, terminal = io.TextIOWrapper(out, "utf-8", newline=""), out.isatty()
    writer = csv.writer(text)
    writer.writerow(_csv_cell(name, terminal) for name, _ in columns)
    writer.writerows([_csv_cell(value, terminal) for value in row] for row in rows)
    text.detach()


def _json(result: Result, out: IO[bytes]) -> None:
    columns, rows = result.rows()
    names: dict[str, bool] = {}
    for name, is_json in columns:
        while name in names:
            name += "_1"
        names[name] = is_json
    separator, terminal = b"[\n", out.isatty()
    for row in rows:
        pairs = zip(names.items(), row, strict=True)
        line = _encode({name: msgspec.Raw(value) if raw and value else value for (name, raw), value in pairs})
        out.write(separator + (json.dumps(json.loads(line)).encode() if terminal else line))
        separator = b",\n"
    out.write(b"[]\n" if separator == b"[\n" else b"\n]\n")


def _parquet(result: Result, out: IO[bytes]) -> None:
    import pyarrow.parquet

    try:
        with result.batches() as batches, pyarrow.parquet.ParquetWriter(out, batches.schema) as writer:
            for batch in regrouped(batches):
                writer.write_table(batch.rows)
    except pyarrow.ArrowNotImplementedError as error:
        raise InputError(f"Parquet cannot hold this result, so cast the column: {error}") from None


WRITERS: dict[str, Callable[[Result, IO[bytes]], None]] = {
    "table": _table,
    "csv": _csv,
    "json": _json,
    "parquet": _parquet,
}
