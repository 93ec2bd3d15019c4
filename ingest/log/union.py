"""Several histories as one relation, `logs`: live logs, imports, and Parquet exports."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import duckdb

from ingest.errors import InputError, StateError
from ingest.log import journal, reader, store
from ingest.log.state import IMPORTS, LIVE, LOG
from ingest.log.store import STORED, Connection, literal
from ingest.paths import as_text

_COLUMNS = ", ".join(f"{name}::{type_} AS {name}" for name, type_ in STORED.items())
_ABOUT = "format, file, imported, events, notes"
_NO_IMPORTS = f"""SELECT * FROM (VALUES ('', '', '', '', NULL::TIMESTAMP, 0::BIGINT, [''])) t(state, source, {_ABOUT})
    WHERE false"""


def has_log(state: Path) -> bool:
    return (state / LOG).exists() or bool(journal.files(state))


def pattern_of(path: Path) -> str:
    """DuckDB takes a file's name for a pattern."""
    return re.sub(r"[*?\[]", r"[\g<0>]", str(path.absolute()))


def _parquet(connection: Connection, path: Path) -> str:
    query = (
        f"SELECT state, source, {_COLUMNS} FROM read_parquet({literal(pattern_of(path))}, hive_partitioning = false)"
    )
    try:
        connection.execute(f"{query} LIMIT 0")
    except duckdb.Error as error:
        raise InputError(f"{path} is not a Parquet file that `enforcer export` wrote: {error}") from None
    return query


def _each_once(connection: Connection, logs: list[str], places: Sequence[Path]) -> str:
    """An export may have events that its state directory, or another export, has too."""
    every = " UNION ALL ".join(logs)
    if len(logs) > 1 and any(place.is_file() for place in places):
        each = " UNION ALL ".join(f"(SELECT DISTINCT state, source FROM ({log}))" for log in logs)
        if connection.execute(f"SELECT 1 FROM ({each}) GROUP BY state, source HAVING count(*) > 1").fetchall():
            return f"FROM ({every}) QUALIFY row_number() OVER (PARTITION BY state, source, seq, hash) = 1"
    return every


@contextmanager
def opened(
    places: Sequence[Path], waiting: Callable[[str], None] | None = None, only_imports: bool = False, **settings: Any
) -> Iterator[Connection]:
    """A connection with `logs`, and with `imports`, a row for each. No log can be drained into until the block ends."""
    logs, imports, timeout = list[str](), [_NO_IMPORTS], reader.TIMEOUT_SECONDS
    try:
        with reader.turn(timeout), store.connect(**settings) as connection, ExitStack() as stack:
            for number, place in enumerate({place.resolve(): place for place in places}.values()):
                state = f"{literal(as_text(str(place.resolve())))} AS state"
                if place.is_file():
                    logs.append(_parquet(connection, place))
                    continue
                if (has_log(place) and not only_imports) or not (place / IMPORTS).exists():
                    log = stack.enter_context(reader.with_tail(connection, place, timeout, waiting, f"live{number}"))
                    logs.append(f"SELECT {state}, '{LIVE}' AS source, * FROM ({log})")
                if (place / IMPORTS).exists():
                    name = f"imports{number}"
                    stack.enter_context(store.attached(connection, place, False, timeout, waiting, IMPORTS, name))
                    logs.append(f"SELECT {state}, * FROM {name}.log WHERE source IS NOT NULL")
                    imports.append(f"SELECT {state}, source, {_ABOUT} FROM {name}.sources")
            connection.execute(f"CREATE VIEW logs AS {_each_once(connection, logs, places)}")
            connection.execute(f"CREATE VIEW imports AS {' UNION ALL '.join(imports)}")
            yield connection
    except duckdb.Error as error:
        raise StateError(f"cannot read the log in {', '.join(map(str, places))}: {error}") from None
