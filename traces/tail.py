"""`enforcer log`: the latest events of a history that fit some filters, and then each new one."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec

from ingest.event import HELD, OBSERVED
from ingest.log import journal
from ingest.log.reader import last_seq
from ingest.log.row import Row
from ingest.log.streams import with_numbers
from ingest.text import printable, shorten
from ingest.times import iso_text, time_text
from traces.histories import History

_POLL_SECONDS = 0.2
_ROWS_AT_ONCE, _BYTES_AT_ONCE, _BYTES_IN_MEMORY = 10_000, 128 << 20, 8 << 20
_SHOWN = ("seq", "session", "channel", "request_id", "action", "kind", "target", "verdict", "cause", "rules", "reason")


def as_text(row: Row) -> str:
    word = row.verdict.upper() if row.verdict else row.kind
    word = row.cause.upper() if row.cause in (HELD, OBSERVED) else word
    why = ", ".join(row.rules or ()) or ("default-deny" if row.cause in ("no_match", OBSERVED) else row.cause)
    detail = (
        f"[{why}]" if row.verdict == "deny" or row.cause == OBSERVED else shorten(row.error or row.output or "", 80)
    )
    what = shorten(row.target or "", 200) if row.target != row.action else ""
    parts = f"{row.seq:>6}", time_text(row.time_ns), f"{row.channel:<7}", f"{word:<8}", row.action, what, detail
    return printable("  ".join(filter(None, parts)))


def as_json(row: Row) -> str:
    line: dict[str, Any] = {"time": iso_text(row.time_ns)} | {name: getattr(row, name) for name in (*_SHOWN, "error")}
    line |= {name: msgspec.Raw(text) for name, text in (("input", row.input), ("output", row.output)) if text}
    return msgspec.json.encode({name: value for name, value in line.items() if value is not None}).decode()


def _spool(rows: Iterator[Row], show: Callable[[Row], str], spool: IO[bytes]) -> int | None:
    """Writes a line for each. If it stops early, it returns the number of the last row that it wrote."""
    size = 0
    for row in rows:
        size += spool.write(f"{show(row)}\n".encode())
        if size >= _BYTES_AT_ONCE:
            return row.seq
    return None


def latest(
    history: History, where: str, parameters: list[Any], limit: int | None, follow: bool, show: Callable[[Row], str]
) -> Iterator[bytes]:
    """Their lines, in pieces. The log is let go before any is given out, since whoever reads them may be slow."""
    columns, after, seen = ", ".join(Row.__struct_fields__[1:]), 0, None
    if limit is not None:
        with history.log() as connection:
            query = f"SELECT seq FROM log WHERE {where} ORDER BY seq DESC LIMIT 1 OFFSET {limit:d}"
            after = max((seq for (seq,) in connection.execute(query, parameters).fetchall()), default=0)
    while True:
        before, seen = seen, journal.sizes(Path(history.place))
        if before == seen:
            time.sleep(_POLL_SECONDS)
            continue
        with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as spool:
            with history.log(is_streamed=True) as connection:
                query = f"SELECT seq FROM log WHERE seq > {after:d} AND {where} ORDER BY seq LIMIT {_ROWS_AT_ONCE}"
                numbers = [seq for (seq,) in connection.execute(query, parameters).fetchall()]
                last, found = last_seq(connection), with_numbers(connection, columns, sorted({*numbers}))
                stopped = _spool(itertools.starmap(Row, found), show, spool)
            spool.seek(0)
            yield from iter(partial(spool.read, 1 << 16), b"")
        if stopped is not None or len(numbers) == _ROWS_AT_ONCE:
            after, seen = stopped or numbers[-1], None
        elif follow:
            after = last
            time.sleep(_POLL_SECONDS)
        else:
            return
