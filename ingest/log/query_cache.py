"""Lets a start do without DuckDB, which takes longer to load than all that a start asks of it.

A writer that is ending asks what the next one will ask, and saves the rows. They are the answers for as long as the
log and the journal are the very same files. A query is looked up by its text and its parameters, so another policy or
another version of enforcer asks the log itself whatever it asks differently.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeAlias, cast

import msgspec

from ingest.errors import StateError
from ingest.log import caches
from ingest.log.reader import history
from ingest.log.state import BUFFER, JOURNAL, LOG, QUERY_CACHE
from ingest.log.store import Connection

_Rows: TypeAlias = list[tuple[Any, ...]]

_MAX_ROWS = 10_000
"""To commit more takes longer than to load DuckDB."""
_WAIT_SECONDS = 0.2
_SETTING = "SET "
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))


class _NotCacheable(Exception):
    pass


def _signature(state: Path) -> bytes | None:
    try:
        paths = sorted(path for path in state.iterdir() if path.name.startswith((LOG, JOURNAL, BUFFER)))
        return repr([path.name for path in paths]).encode() + caches.signature(path.stat() for path in paths)
    except OSError:
        return None


def _key(query: str, parameters: Sequence[object] | None) -> str:
    return repr((query, parameters))


def _is_plain(value: object) -> bool:
    """Whether it comes back from MessagePack as it went in."""
    return all(map(_is_plain, value)) if type(value) is list else type(value) in _PLAIN


class _Cursor:
    """As much of a connection as a start uses."""

    def __init__(self, answer: Callable[[str, Sequence[object] | None], Iterator[tuple[Any, ...]]]) -> None:
        self._answer, self._rows = answer, iter(list[tuple[Any, ...]]())

    def execute(self, query: str, parameters: Sequence[object] | None = None) -> Self:
        self._rows = self._answer(query, parameters)
        return self

    def fetchmany(self, count: int) -> _Rows:
        return [*itertools.islice(self._rows, count)]

    def fetchall(self) -> _Rows:
        return [*self._rows]


class _CachedConnection:
    """From its first miss on, it is the real connection."""

    def __init__(self, answers: dict[str, _Rows], connect: Callable[[], Connection]) -> None:
        self._answers, self._connect = answers, connect
        self._target: Any = _Cursor(lambda query, parameters: iter(answers[_key(query, parameters)]))
        self._settings: list[str] = []

    def execute(self, query: str, parameters: Sequence[object] | None = None) -> Self:
        if isinstance(self._target, _Cursor):
            if _key(query, parameters) not in self._answers:
                self._target = self._connect()
                for setting in self._settings:
                    self._target.execute(setting)
            elif query.startswith(_SETTING):
                self._settings.append(query)
        self._target.execute(query, parameters)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class QueryCache:
    """For the holder of the state directory's lock. It takes the file away, so that `prune` leaves no row in it."""

    def __init__(self, state: Path, say: Callable[[str], None]) -> None:
        self._state, self._say, self._signature = state, say, _signature(state)
        saved = self._signature and caches.read(state / QUERY_CACHE, self._signature)
        self._answers = msgspec.msgpack.decode(saved, type=dict[str, _Rows]) if saved else {}
        with suppress(OSError):
            (state / QUERY_CACHE).unlink()

    @contextmanager
    def history(self) -> Iterator[Connection]:
        """As `reader.history`, with no time limit."""
        with ExitStack() as stack:

            def connect() -> Connection:
                return stack.enter_context(history(self._state, float("inf"), self._say))

            is_current = self._answers and _signature(self._state) == self._signature
            yield cast("Connection", _CachedConnection(self._answers, connect)) if is_current else connect()

    def forget(self) -> None:
        self._answers = {}


def save(state: Path, ask: Callable[[Connection], None]) -> None:
    """Saves the answers to the queries of `ask`, unless they are large or the log cannot be had at once."""
    answers: dict[str, _Rows] = {}
    rows_left, bytes_left = _MAX_ROWS, caches.MAX_BYTES

    def answer(query: str, parameters: Sequence[object] | None) -> Iterator[tuple[Any, ...]]:
        nonlocal rows_left, bytes_left
        if not query.lstrip("( \n").startswith(("SELECT", "FROM", "WITH", _SETTING)):  # Its effect would be lost.
            raise _NotCacheable
        rows = []
        connection.execute(query, parameters)
        while row := connection.fetchone():
            if not _is_plain([*row]):
                raise _NotCacheable
            rows_left, bytes_left = rows_left - 1, bytes_left - len(msgspec.msgpack.encode(row))
            if min(rows_left, bytes_left) < 0:
                raise _NotCacheable
            rows.append(row)
        answers[_key(query, parameters)] = rows  # Only now, since a query can fail half way and be asked anew.
        return iter(rows)

    before = _signature(state)
    with suppress(_NotCacheable, StateError):
        with history(state, _WAIT_SECONDS) as connection:
            ask(cast("Connection", _Cursor(answer)))
        if before and _signature(state) == before:
            caches.write(state / QUERY_CACHE, before, msgspec.msgpack.encode(answers))
