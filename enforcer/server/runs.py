"""The runs that are attached to `serve`. See `enforcer.ipc.messages` for what they say."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from enforcer.base.own_code import own_code
from enforcer.base.types import Decision, OutcomeError
from enforcer.decision import denials
from enforcer.decision.holds import Holds, Resumable, Waiting, begin
from enforcer.decision.point import Lease, Open
from enforcer.decision.policy import Policy
from enforcer.ipc import messages
from enforcer.ipc.messages import (
    Attach,
    AttachReply,
    Decide,
    LimitReached,
    Recheck,
    Refuse,
    Released,
    Report,
    SandboxRequest,
    Trust,
    Withdraw,
)
from enforcer.server.depth import decoded
from enforcer.server.gateways import Gateways
from enforcer.server.secrets import Masker
from enforcer.server.service import STOPPING, Answer, Reply, Service, failure
from ingest.errors import StateError
from ingest.event import Channel
from ingest.log import controls
from ingest.requests import MAX_REQUEST_BYTES, TOO_LARGE, Outcome, Request, decode_error
from ingest.secrets import may_hold_well_known
from ingest.vocabulary import ACTION_TYPE, target

_CUT_OFF: dict[str, dict[str, Any]] = {"fs": {"result": "indeterminate"}, "shell": {"status": -1}}

_MAX_RELEASED = 2048

_Allowed = list[tuple[Request, Lease]]

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Decide | Report | Refuse | Trust | Withdraw | Recheck | LimitReached).decode


def _reply(message: messages.Answer | AttachReply) -> Reply:
    return 200, _encode(message) + b"\n"


_DONE = _reply(messages.Answer(True))


class Runs:
    def __init__(
        self, service: Service, holds: Holds, masker: Masker, gateways: Gateways, none_left: Callable[[], None]
    ) -> None:
        self.service, self.holds, self.masker, self._none_left = service, holds, masker, none_left
        self.gateways = gateways
        self.config: str | None = None
        self._policy: Policy
        self.attached: set[Run] = set()
        self.closed = False

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy = policy
        self.service.tools.calls.mask_forms(policy.compiled.rules)
        self.service.tools.watch(policy.watches)

    def attach(self, line: bytes, push: Callable[[bytes], None]) -> tuple["Run | None", Reply]:
        if self.closed:
            return None, _reply(AttachReply(ending=True))
        try:
            message = msgspec.json.decode(line, type=Attach)
        except (ValueError, RecursionError):
            message = None
        if message is None or message.version != messages.VERSION:
            return None, _reply(AttachReply("it is another version of enforcer; stop it first"))
        sources = self.policy.sources.parts()
        for part in () if message.texts is None else dict.fromkeys((*sources, *message.texts)):
            if (message.texts or {}).get(part) != (sources[part].text if part in sources else None):
                has = f"what {sources[part].name} held when it was loaded" if part in sources else "the default"
                advice = f"Use the same file, or stop it; if the file has been edited: kill -HUP {os.getpid()}"
                return None, _reply(AttachReply(f"its {part.replace('_', ' ')} differs: it has {has}. {advice}"))
        if message.observe != self.policy.sources.observe:
            differs = "it enforces its policy" if message.observe else "it has --observe, so it would stop nothing"
            return None, _reply(AttachReply(f"{differs}. Give both the same, or stop it first: kill {os.getpid()}"))
        if why := self.holds.point.suspended.get(None):
            return None, _reply(AttachReply(f"{why}. `enforcer resume --all` ends that"))
        egress = self.gateways.egress
        if message.egress not in (None, egress.egress):
            tables = "`[egress]`, `[gateway]`, `[protect]`, `[telemetry]` or remote `[mcp]`"
            return None, _reply(AttachReply(f"its {tables} tables differ. Stop it first: kill {os.getpid()}"))
        files, code = (*self.policy.files, *filter(None, [self.config])), (*own_code(), *self.policy.code)
        files += tuple(os.path.expanduser(t.destination) for t in egress.egress.telemetry if t.kind == "file")
        protected = tuple(server for table in egress.egress.protect for server in table.servers)
        attach_reply = _reply(
            AttachReply("", files, code, self.policy.watches, egress.credentials.variables, protected)
        )
        self.attached.add(run := Run(self, message, push))
        return run, attach_reply

    def detach(self, run: "Run") -> None:
        if run in self.attached:
            self.attached.remove(run)
            run.cut_off()
            if not self.attached:
                self._none_left()

    def close(self) -> None:
        self.closed = True
        for run in [*self.attached]:
            self.detach(run)


class Run:
    def __init__(self, runs: Runs, greeting: Attach, push: Callable[[bytes], None]) -> None:
        self._service, self._holds, self._point, self._masker = runs.service, runs.holds, runs.holds.point, runs.masker
        self._logged = runs.service.tools.calls.logged
        self.session, self.pid, self.command = greeting.session, greeting.pid, self._logged(greeting.command)
        self.started, self._push = time.time_ns(), push
        self._held: dict[int, Waiting[messages.Answer]] = {}
        self._released: dict[int, _Allowed] = {}
        """The latest, for a `Recheck`."""
        self._pushing: set[asyncio.Task[None]] = set()
        self._tickets: dict[int, list[tuple[Open, SandboxRequest]]] = {}
        self._gateways = runs.gateways
        self._last_ticket = 0
        self._cut_off = False

    def receive(self, line: bytes) -> Answer:
        if self._cut_off:
            return failure(503, STOPPING)
        try:
            message = decoded(_decode, line)
        except ValueError as error:
            return failure(400, f"this is not a run's message: {decode_error(error, self._masker.text)}")
        try:
            if isinstance(message, Decide):
                allowed: _Allowed = []
                begun = begin(self._ask(message, line, allowed))
                reply = _reply(self._put_off(begun, allowed) if isinstance(begun, Waiting) else begun)
            elif isinstance(message, Report):
                if message.ticket not in self._tickets:
                    return failure(404, f"there is no ticket {message.ticket}")
                self._end(
                    self._tickets.pop(message.ticket), message.output, message.error and self._logged(message.error)
                )
                reply = _DONE
            elif isinstance(message, Withdraw):
                if waiting := self._held.get(message.hold):
                    waiting.cancel()
                reply = _DONE
            elif isinstance(message, Recheck):
                reply = _reply(self._recheck(message.hold))
            elif isinstance(message, LimitReached):
                self._service.note(controls.LIMIT, self.session, message.limit, {"text": self._logged(message.text)})
                reply = _DONE
            elif isinstance(message, Trust):
                reply = _reply(messages.Answer(certificate=self._gateways.gateway.authority.certificate.decode()))
            else:
                request, why = (
                    self._request(message.step, message.channel, may_hold_secret=True),
                    self._logged(message.why),
                )
                refusal = self._point.refuse(request, self._point.stamp(), "enforcement", why, denials.FLOOR)
                reply = _reply(_denied(0, refusal))
        except OutcomeError as error:
            return failure(error.status, str(error))
        except StateError as error:
            return failure(503, str(error))
        except Exception as error:
            return self._service.broken(error)
        return self._service.durable(reply)

    def cut_off(self) -> None:
        """The run has gone, so nobody will say how its open requests ended."""
        self._cut_off = True
        for waiting in [*self._held.values()]:
            waiting.cancel()
        while self._tickets:
            for found, step in self._tickets.popitem()[1]:
                with suppress(OutcomeError):
                    self._end([(found, step)], _CUT_OFF.get(step.action.partition(":")[0]), None)

    def _request(self, step: SandboxRequest, channel: Channel, may_hold_secret: bool) -> Request:
        inputs = self._logged(step.input, "input") if may_hold_secret else step.input
        return Request(step.action, inputs, session=self.session, channel=channel)

    def _recheck(self, hold: int) -> messages.Answer:
        if hold not in self._released:
            return messages.Answer(error="too many requests have waited since this one")
        reviews = (self._point.review(*allowed) for allowed in self._released[hold])
        denial = next((denial for denial in reviews if denial is not None), None)
        return messages.Answer(True) if denial is None else _denied(0, denial)

    def _put_off(self, waiting: Waiting[messages.Answer], allowed: _Allowed) -> messages.Answer:
        def ended(_: object) -> None:
            del self._held[number]
            if not waiting.cancelled():
                self._released[number] = allowed
                if len(self._released) > _MAX_RELEASED:
                    del self._released[next(iter(self._released))]
                self._pushing.add(task := asyncio.create_task(self._release(number, waiting)))
                task.add_done_callback(self._pushing.discard)

        number = self._last_ticket = self._last_ticket + 1
        self._held[number] = waiting
        waiting.add_done_callback(ended)
        return messages.Answer(hold=number, reason=denials.notice(waiting.hold.first.reason, waiting.hold.id))

    async def _release(self, number: int, waiting: Waiting[messages.Answer]) -> None:
        try:
            answer = waiting.result()
            await self._service.sync()
        except Exception as error:
            answer = messages.Answer(error=self._masker.text(str(error)))
        self._push(_encode(Released(number, answer)) + b"\n")

    def _ask(self, ask: Decide, line: bytes, reviewed: _Allowed) -> Resumable[messages.Answer]:
        point, detail = self._point, ""
        may_hold_secret = may_hold_well_known(line) or self._masker.may_be_in(line)
        earlier, waited = (reviewed, None) if len(ask.steps) > 1 else (None, reviewed)
        if waited is None and point.may_hold:
            steps = (f"{step.action} {target(ACTION_TYPE, step.action, step.input)}" for step in ask.steps)
            detail = self._logged(f"It is one of: {', '.join(steps)}")
        allowed: list[tuple[Open, SandboxRequest]] = []
        for index, step in enumerate(ask.steps):
            request = self._request(step, ask.channel, may_hold_secret)
            if len(line) > MAX_REQUEST_BYTES:
                return _denied(index, point.refuse(request, point.stamp(), "invalid_request", TOO_LARGE))
            decision = yield from self._holds.decide(request, ask.admitted or step.admitted, earlier, detail, waited)
            if decision.verdict != "allow":
                self._end(allowed, None, "a later request of the same operation was denied")
                return _denied(index, decision)
            found = point.take(decision.request_id)
            if step.output is not None:
                allowed.append((found, step))
        if ask.done:
            self._end(allowed, None, None)
            return messages.Answer(True)
        self._last_ticket += 1
        self._tickets[self._last_ticket] = allowed
        return messages.Answer(True, self._last_ticket)

    def _end(
        self, allowed: list[tuple[Open, SandboxRequest]], output: dict[str, Any] | None, error: str | None
    ) -> None:
        for found, step in allowed:
            self._point.end(found, Outcome("", None if error else output or step.output, error), self._point.stamp())


def _denied(index: int, decision: Decision) -> messages.Answer:
    return messages.Answer(step=index, rules=decision.rules, reason=decision.reason)
