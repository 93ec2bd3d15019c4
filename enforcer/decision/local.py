"""Decides, in a run's own process, the requests that are allowed whatever the history holds.

This spares them the round trip to `serve`. Their rows go to a buffer (see `ingest.log.buffers`), which `serve` empties
before it decides anything, and seals before a suspension or a new policy takes effect. All else is left to `serve`:
a denial, a request that comes to a temporal condition or a provider, and one that may have a secret to mask.
"""

import os
import pickle
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from enforcer.ipc.link import ASKED_BEFORE_BUFFERING, Link
from enforcer.ipc.messages import Answer, BufferReply, Decide, OpenBuffer, Report
from ingest.conform import Mismatch
from ingest.errors import InputError
from ingest.event import Event
from ingest.log.buffers import RANDOM_CHARS, Frame, Writer
from ingest.log.row import Row, notes_of, to_row
from ingest.requests import EventBuilder, Outcome, Request
from ingest.secrets import may_hold_well_known
from rules.monitor import Monitor

_MAX_TEXT_CHARS = 4000
"""A longer input, output or error goes to `serve`, which has the limits on those."""
_ADMITTED = notes_of(admitted=True)
_ALLOWED = Answer(True)


class _Allowed(Struct, gc=False):
    event: Event
    row: Row
    output: dict[str, Any] | None
    """Its output if all goes well, or None if it has no outcome."""


class LocalDecider:
    def __init__(self, link: Link, state: Path) -> None:
        self._link, self._state, self._session = link, state, link.session
        self._writer: Writer | None = None
        self._pause = 0
        """How many more requests go to `serve` before it is asked for a buffer again."""
        self._policy = self._random = ""
        self._last_ticket = 0
        """These are negative, so that they differ from those that `serve` gives."""
        self._open: dict[int, list[_Allowed]] = {}
        """The operations in this buffer that have yet to end, by ticket."""

    def answer(self, message: object) -> Answer | None:
        """None if `serve` must be asked. Nothing has then been recorded."""
        if isinstance(message, Decide):
            if self._writer and (answer := self._decide(message)):
                return answer
            return self._decide(message) if not self._writer and self._open_buffer() else None
        return self._report(message) if isinstance(message, Report) and message.ticket in self._open else None

    def _open_buffer(self) -> bool:
        if self._pause:
            self._pause -= 1
            return False
        reply = msgspec.json.decode(self._link.exchange(OpenBuffer(self._policy)), type=BufferReply)
        path = self._state / reply.name
        try:
            # Unpickling can run code, so the program is taken only from a `serve` of this very user's.
            self._writer = Writer(path) if reply.name and path.lstat().st_uid == os.geteuid() else None
        except OSError:  # It has been sealed and removed already, or the disk is failing.
            self._writer = None
        if not self._writer:
            self._pause = ASKED_BEFORE_BUFFERING
            return False
        if reply.program:
            self._load(reply)
        return True

    def _load(self, reply: BufferReply) -> None:
        writer, self._writer = self._writer, None  # If this fails, nothing is decided under the policy before.
        program = pickle.loads(reply.program)
        self._monitor, self._builder = Monitor(program), EventBuilder(program.schema)
        self._rule_ids = [rule.id for rule in program.rules]
        self._kinds, self._signs = program.schema.decision_kinds, ("\\", *reply.signs_of_secrets)
        self._usual_outcomes: dict[tuple[object, ...], Row] = {}
        self._writer, self._policy = writer, reply.policy

    def _append(self, frame: Frame) -> bool:
        assert self._writer
        if self._writer.append(frame):
            return True
        self._writer.close()
        self._writer = None
        self._open.clear()  # `serve` knows them from the buffer, and ends them when it is told to.
        return False

    def _needs_serve(self, text: str) -> bool:
        """A backslash is an escape, which could hide a secret."""
        return (
            len(text) > _MAX_TEXT_CHARS
            or any(map(text.__contains__, self._signs))
            or may_hold_well_known(text.encode())
        )

    def _decide(self, message: Decide) -> Answer | None:
        now, channel, monitor = time.time_ns(), message.channel, self._monitor
        allowed, problems = [], list[Mismatch]()
        for step in message.steps:
            random = self._random or os.urandom(2048).hex()
            request_id, self._random = random[:RANDOM_CHARS], random[RANDOM_CHARS:]
            request = Request(step.action, step.input, session=self._session, channel=channel)
            try:
                event = self._builder.request(request, now, request_id, problems)
            except InputError:
                return None
            if problems or not event.usual or event.kind not in self._kinds:
                return None
            decision = monitor.decide(event)
            if message.admitted or step.admitted:
                decision = monitor.amended(decision, admitted=True)
            if decision.verdict != "allow" or decision.errors or decision.shadow_denial:
                return None
            row = to_row(event, channel, _ADMITTED if decision.admitted else None)
            if self._needs_serve(row.input or ""):
                return None
            row.policy, row.verdict, row.cause, row.reason, row.errors = self._policy, "allow", decision.cause, "", ()
            row.rules = [*map(self._rule_ids.__getitem__, decision.rules)]
            allowed.append(_Allowed(event, row, step.output))
        rows = [one.row for one in allowed]
        if message.done:
            outcomes = self._outcomes(allowed, None, None, now)
            return _ALLOWED if outcomes is not None and self._append(Frame(now, 0, [], rows + outcomes)) else None
        self._last_ticket = ticket = self._last_ticket - 1
        if not (rows and self._append(Frame(now, ticket, [one.output for one in allowed], rows))):
            return None
        self._open[ticket] = allowed
        return Answer(True, ticket)

    def _report(self, message: Report) -> Answer | None:
        now, allowed = time.time_ns(), self._open.pop(message.ticket)
        rows = self._outcomes(allowed, message.output or None, message.error, now)
        return _ALLOWED if rows is not None and self._append(Frame(now, message.ticket, [], rows)) else None

    def _outcomes(
        self, allowed: list[_Allowed], output: dict[str, Any] | None, error: str | None, now: int
    ) -> list[Row] | None:
        """An outcome's row repeats its request's. What it adds is worked out once for each kind of ending."""
        rows = []
        for one in allowed:
            if one.output is None:
                continue
            request, result = one.row, None if error else output or one.output
            kind = request.action, request.layout, request.channel, error, repr(result)
            usual = self._usual_outcomes.get(kind) or self._outcome(one, result, error)
            if usual is None:
                return None
            if len(self._usual_outcomes) < 1000:
                self._usual_outcomes[kind] = usual
            own = {"request_id": request.request_id, "target": request.target, "input": request.input}
            rows.append(structs.replace(usual, time_ns=now, **own))
        return rows

    def _outcome(self, one: _Allowed, output: dict[str, Any] | None, error: str | None) -> Row | None:
        outcome, problems = Outcome("", output, error), list[Mismatch]()
        try:
            if self._builder.undeclared_outputs(one.event, outcome):
                return None
            event = self._builder.outcome(one.event, outcome, 0, problems)
        except InputError:
            return None
        row = to_row(event, one.row.channel)
        row.policy, row.error = self._policy, error
        is_plain = event.usual and not problems and (error or "").isascii()
        return row if is_plain and not self._needs_serve(f"{row.output} {error}") else None
