"""A trace file, in whichever format its first line shows it to be."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from ingest.errors import InputError
from ingest.event import Event
from ingest.schema import Schema
from ingest.text import read_lines, shorten
from traces import dogwood_log, json_lines


def read_trace(path: Path, name: str, schema: Schema) -> Iterator[Event]:
    lines = read_lines(path, name)
    first = next(lines, None)
    if first is None:
        return iter(())
    whole = itertools.chain([first], lines)
    if first[1].startswith("{"):
        return json_lines.read_events(whole, name, schema)
    if not first[1].startswith("@"):
        formats = "an event is one line, which starts with `{` in JSON Lines and with `@` in a Dogwood trace"
        raise InputError(f"{name}:{first[0]}: `{shorten(first[1], 40)}` is not an event; {formats}")
    return dogwood_log.read_events(whole, name)
