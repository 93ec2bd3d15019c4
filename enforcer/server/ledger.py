"""Turns what the decision point does into rows of the journal."""

import hashlib
import os
from typing import cast

from msgspec import structs

from compiler import Sources
from enforcer.answers import Decision
from ingest.errors import StateError
from ingest.event import Event
from ingest.log.recorder import Recorder
from ingest.log.row import Row, json_text, to_row
from ingest.plain import to_plain
from ingest.requests import DEFAULT_SESSION, Request
from ingest.text import shorten
from ingest.values import Entity, Path, Record, Value, at_path
from ingest.vocabulary import target
from rules import monitor
from rules.needs import fields_read
from rules.program import Program
from traces import versions

MAX_OUTPUT_BYTES = 1 << 20
_MAX_NOTE_BYTES = 4096
_MAX_REFUSED_BYTES = 1 << 16


def sequence_number(request_id: str) -> int | None:
    number = request_id.partition("-")[0]
    return int(number) if number.isascii() and number.isdigit() and len(number) < 19 else None


def _fitted(value: Value, read: set[Path], room: list[int]) -> "Value | None":
    """What is left of `value` with the paths in `read` kept whole, and as much else as there is `room` for."""
    size = len(json_text(to_plain(value)).encode())
    if size <= room[0] or () in read:
        room[0] -= size
        return value
    if not isinstance(value, dict):
        return None
    parts = ((name, _fitted(item, {p[1:] for p in read if p[0] == name}, room)) for name, item in value.items())
    return {name: part for name, part in parts if part is not None}


class JournalLedger:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._random = ""
        self.failure: str | None = None
        """Why the last row could not be written, if it could not."""

    def policy_loaded(self, sources: Sources, program: Program, now: int) -> str:
        row = versions.control_row(sources, now)
        self._append(row)
        self._policy, self._read, self._schema = cast(str, row.policy), fields_read(program), program.schema
        self._kind = next((kind for kind in program.schema.kinds if kind in program.schema.decision_kinds), "request")
        return self._policy

    def request_id(self) -> str:
        """The row's number, by which it can be found, and 64 random bits, so that only whoever asked knows the id."""
        random = self._random or os.urandom(512).hex()
        self._random = random[16:]
        return f"{self._recorder.seq + 1}-{random[:16]}"

    def decided(self, event: Event, channel: str, decision: monitor.Decision, answer: Decision) -> int:
        row = to_row(event, channel, {"provided": decision.provided} if decision.provided else None)
        row.policy, row.cause, row.errors = self._policy, decision.cause, decision.errors
        row.verdict, _, row.rules, row.reason = answer
        return self._append(row)

    def refused(self, request: Request, action: Entity, now: int, cause: str, answer: Decision) -> None:
        session = shorten(DEFAULT_SESSION if request.session is None else request.session, _MAX_NOTE_BYTES)
        row = Row(0, now, session, request.channel, action.type, action.id, self._kind, answer.request_id)
        row.target = shorten(target(action.type, action.id, request.input), _MAX_NOTE_BYTES)
        row.policy, row.verdict, row.cause, row.rules, row.reason = self._policy, "deny", cause, (), answer.reason
        row.errors = ()
        try:
            text = None if request.input is None else json_text(request.input)
        except RecursionError:
            text = None
        if text is not None and len(text) > _MAX_REFUSED_BYTES:
            row.extra = json_text({"input_sha256": hashlib.sha256(text.encode()).hexdigest()})
        else:
            row.input = text
        self._append(row)

    def ended(self, event: Event, channel: str, error: str | None) -> Event:
        row = to_row(event, channel)
        if len(row.output or "") + len(row.extra or "") > MAX_OUTPUT_BYTES // 4:
            event, row = self._shrunk(event, channel) or (event, row)
        row.policy, row.error = self._policy, error and shorten(error, _MAX_NOTE_BYTES)
        self._append(row)
        return event

    def _shrunk(self, event: Event, channel: str) -> tuple[Event, Row] | None:
        places = self._schema.signatures[event.action, event.kind].outputs
        output = at_path(event.fields, places[0]) if places else None
        whole = b"" if output is None else json_text(to_plain(output)).encode()
        if output is None or len(whole) <= MAX_OUTPUT_BYTES:
            return None
        read = {path[len(place) :] for place in places for path in self._read if path[: len(place)] == place}
        kept = _fitted(output, read, [MAX_OUTPUT_BYTES]) or {}
        event = structs.replace(event, fields=_replaced(event.fields, output, kept))
        return event, to_row(event, channel, {"output_sha256": hashlib.sha256(whole).hexdigest()})

    def _append(self, row: Row) -> int:
        try:
            size = self._recorder.append(row)
        except StateError as error:
            self.failure = str(error)
            raise
        self.failure = None
        return size


def _replaced(record: Record, old: Value, new: Value) -> Record:
    return {
        name: new if item is old else _replaced(item, old, new) if isinstance(item, dict) else item
        for name, item in record.items()
    }
