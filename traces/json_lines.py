"""Our own traces: a line of JSON for each event, which is the body of a live request or outcome with a `time`."""

import datetime as dt
import fractions
import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ingest.conform import Mismatch
from ingest.errors import InputError
from ingest.event import SECOND, Event, Recorded, Verdict
from ingest.requests import EventBuilder, Outcome, Request, decode_error
from ingest.schema import Schema
from ingest.values import BadDecimal, members
from traces.mismatches import CONFORMS

MAX_OPEN_REQUESTS = 50_000

_TIME_HELP = "`time` should be seconds since the epoch, or look like 2026-01-31T09:00:00Z"
_YEAR_5138 = 10**11
_FRACTION = re.compile(r"[.,]([0-9]+)")


class _Line(Request, kw_only=True, forbid_unknown_fields=True):
    action: str = ""
    time: int | float | str
    request_id: str | None = None
    verdict: Verdict | None = None
    output: dict[str, Any] | None = None
    error: str | None = None


def _nanoseconds(time: int | float | str) -> int:
    if not isinstance(time, str):
        if abs(time) >= _YEAR_5138:
            raise InputError(f"{_TIME_HELP}; this number looks like a smaller unit")
        return math.floor(fractions.Fraction(repr(time)) * SECOND)
    fraction = _FRACTION.search(time)
    try:
        moment = dt.datetime.fromisoformat(_FRACTION.sub("", time.upper()))
    except ValueError:
        raise InputError(_TIME_HELP) from None
    whole = int(moment.replace(tzinfo=moment.tzinfo or dt.UTC).timestamp())
    return whole * SECOND + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)


def read_events(lines: Iterable[tuple[int, str]], name: str, schema: Schema) -> Iterator[Event]:
    builder, decode = EventBuilder(schema, lenient=True), msgspec.json.Decoder(_Line).decode
    open_requests: OrderedDict[str, Event] = OrderedDict()
    for number, text in lines:
        try:
            yield _event(decode(text), builder, open_requests)
        except (InputError, msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{name}:{number}: {decode_error(error)}") from None


def _event(line: _Line, builder: EventBuilder, open_requests: OrderedDict[str, Event]) -> Event:
    time = _nanoseconds(line.time)
    problems: list[Mismatch] = []  # If there are any, the replay compares the finished event with the schema.
    decision_kinds = builder.schema.decision_kinds
    if line.kind in decision_kinds if line.kind else line.action and line.output is None and line.error is None:
        event = builder.request(line, time, line.request_id, problems)
        event.recorded = Recorded(line.verdict) if line.verdict else None
        event.fault = _bad_number(event.context) if problems else None
        event.form = None if problems else CONFORMS
        if line.request_id is not None:
            open_requests[line.request_id] = event
            if len(open_requests) > MAX_OPEN_REQUESTS:
                open_requests.popitem(last=False)
        return event
    request = open_requests.pop(line.request_id or "", None)
    if line.action and (request is None or line.input is not None):
        request = builder.request(line, time, line.request_id, problems)
        request.form = CONFORMS
    if request is None:
        raise InputError(
            f"an outcome needs its `action` and `input`, "
            f"or the `request_id` of one of the last {MAX_OPEN_REQUESTS:,} open requests"
        )
    event = builder.outcome(request, Outcome("", line.output, line.error, line.kind), time, problems)
    event.form = None if problems else request.form
    return event


def _bad_number(value: object) -> str | None:
    if isinstance(value, BadDecimal):
        return "the request holds a number that is neither a Long nor a decimal"
    parts = value.values() if isinstance(value, dict) else members(value) if isinstance(value, frozenset) else ()
    return next(filter(None, map(_bad_number, parts)), None)
