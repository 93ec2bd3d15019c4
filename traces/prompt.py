"""`enforcer sql` with no query. The logs are opened for each query, so each sees the newest events."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import duckdb

from ingest.errors import InputError, StateError
from ingest.log.state import private_file
from ingest.log.views import VIEWS
from ingest.text import printable_lines

_GREETING = f"End a query with `;`, and the session with Ctrl-D. The views: {', '.join(VIEWS)}, imports."
_REMEMBERED = 1000


def _split(text: str) -> tuple[list[str], str]:
    """The queries that have ended, and the rest. A `;` in a string or a comment does not end one."""
    data = text.encode(errors="replace")
    ends = [at + 1 for at, _ in duckdb.tokenize(data.decode()) if data.startswith(b";", at)]
    *queries, rest = (data[start:end].decode() for start, end in zip([0, *ends], [*ends, None], strict=True))
    return [query for query in queries if len(duckdb.tokenize(query)) > 1], rest.lstrip()


def _queries(is_terminal: bool) -> Iterator[str]:
    text = ""
    while True:
        try:
            line = input(("...> " if text else "sql> ") * is_terminal)
        except KeyboardInterrupt:
            text = ""
            print()
            continue
        except EOFError:
            break
        if not text and line.strip().rstrip(";") in (".quit", ".exit", "\\q", "exit", "quit"):
            return
        queries, text = _split(f"{text}\n{line}")
        yield from queries
    if duckdb.tokenize(text):
        yield text


def prompt(run: Callable[[str], None], history: Path) -> int:
    """Returns the exit status, which for queries from a pipe is 2 if one has failed."""
    is_terminal, status = sys.stdin.isatty(), 0
    if is_terminal:
        import os
        import readline

        with suppress(OSError):
            history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(private_file(history))
            readline.read_history_file(history)
        readline.set_history_length(_REMEMBERED)
        print(_GREETING, file=sys.stderr)
    for query in _queries(is_terminal):
        if is_terminal:
            with suppress(OSError):
                readline.write_history_file(history)
        try:
            run(query)
        except (InputError, StateError, KeyboardInterrupt, RuntimeError) as error:
            print(printable_lines(f"error: {error or 'interrupted'}"), file=sys.stderr)
            status = 2 * (not is_terminal)
        sys.stdout.flush()
    return status
