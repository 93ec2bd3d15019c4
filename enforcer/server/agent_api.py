"""The API for agents, whichever transport brought the message. Nothing that a caller sends makes this raise."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from enforcer.base.logging import say
from enforcer.base.types import Decision, OutcomeError
from enforcer.decision.event_loop import awaited
from enforcer.decision.holds import Waiting
from enforcer.decision.service import DecisionService
from enforcer.server.ledger import MAX_JSON_DEPTH, JournalLedger
from enforcer.server.threads import in_thread
from enforcer.server.tools import Tools
from ingest.depth import decode_within
from ingest.errors import StateError
from ingest.log import controls
from ingest.log.reader import request_and_outcome
from ingest.plain import MAX_PROBLEMS
from ingest.requests import Outcome, Request, decode_error
from ingest.text import printable, shorten
from ingest.tools.call import ToolCall, ToolOutcome
from ingest.tools.loose_json import RepeatedKey, require_unique_keys

MAX_BODY_BYTES = 16 << 20
STOPPING = "`enforcer serve` is stopping"

_LOOKUP_TIMEOUT_SECONDS = 5

Reply: TypeAlias = tuple[int, bytes]
"""An HTTP status, and a line of JSON."""
Answer: TypeAlias = Reply | Coroutine[Any, Any, Reply]
"""Most replies are ready at once, and those do not pay for a task."""
Message: TypeAlias = Request | Outcome | ToolCall | ToolOutcome
Decode: TypeAlias = Callable[[bytes], Message]


class _Verdict(msgspec.Struct, gc=False):
    verdict: str
    request_id: str
    rules: tuple[str, ...]
    reason: str


_encode = msgspec.json.Encoder().encode
_RECORDED = 200, b'{"recorded":true}\n'


def failure(status: int, message: str) -> Reply:
    """It has a verdict, for the sake of a caller that looks at nothing else."""
    return status, _encode({"status": status, "error": message, "verdict": "deny"}) + b"\n"


class AgentApi:
    def __init__(self, service: DecisionService, ledger: JournalLedger, state: Path, tools: Tools) -> None:
        self._service, self._point, self._masker = service, service.point, service.masker
        self._ledger, self._state, self.tools = ledger, state, tools
        self._lookups = asyncio.Lock()
        self._is_stopping = False

    def close(self) -> None:
        """Connections outlive their listener, and what they recorded now would miss the last sync and drain."""
        self._is_stopping = True

    def health(self) -> Reply:
        problem = self._ledger.failure() or self._point.fault
        return failure(503, problem) if problem else (200, b'{"ready":true}\n')

    def receive(self, body: bytes, decode: Decode, what: str) -> Answer:
        return self._answer(self._read(body, decode, what), body)

    def receive_all(self, bodies: Sequence[bytes], decode: Decode, what: str) -> list[Answer]:
        """Messages from different callers, which have no order among themselves."""
        messages, can_batch = [self._read(body, decode, what) for body in bodies], self._service.can_batch
        batch = {at: one for at, one in enumerate(messages) if isinstance(one, Request) and can_batch(bodies[at])}
        decided: dict[int, Answer] = {}
        try:
            if batch:
                decisions = self._service.decide_all([*batch.values()], [bodies[at] for at in batch])
                decided = dict(zip(batch, map(self._verdict, decisions), strict=True))
        except Exception as error:
            decided = dict.fromkeys(batch, self.broken(error))
        return [decided.get(at) or self._answer(message, bodies[at]) for at, message in enumerate(messages)]

    def _read(self, body: bytes, decode: Decode, what: str) -> Message | Reply:
        if self._is_stopping:
            return failure(503, STOPPING)
        try:
            message = decode_within(decode, body, MAX_JSON_DEPTH)
            require_unique_keys(body)
        except ValueError as error:
            return failure(400, f"this is not {what}: {decode_error(error, self._masker.known)}")
        return message

    def _answer(self, message: Message | Reply, body: bytes) -> Answer:
        if isinstance(message, Request):
            try:
                return self._verdict(self._service.decide(message, body))
            except Exception as error:
                return self.broken(error)
        if isinstance(message, Outcome):
            return self._outcome(message, body)
        return message if isinstance(message, tuple) else self._tool(message, body, inside=None)

    async def receive_inside(self, body: bytes, decode: Decode, session: str) -> Reply:
        """From the sandbox of the run `session`."""
        message = self._read(body, decode, "a message")
        if isinstance(message, Request | Outcome):
            return failure(403, "inside `enforcer run` only tool calls can be decided; use `decide_tool`")
        return message if isinstance(message, tuple) else await self._tool(message, body, inside=session)

    async def _tool(self, message: ToolCall | ToolOutcome, body: bytes, inside: str | None) -> Reply:
        try:
            message = self._masker.message(message, body)
            if isinstance(message, ToolOutcome):
                self.tools.report(message.request_id, message.ending, inside)
                return await self._after_sync(_RECORDED)
            return await self._after_sync((200, _encode(_Verdict(*await self.tools.decide(message, inside))) + b"\n"))
        except OutcomeError as error:
            return failure(error.status, str(error))
        except Exception as error:
            return self.broken(error)

    async def hook(self, line: bytes, inside: str | None) -> Reply:
        if self._is_stopping:
            return 503, f"deny denied because {STOPPING}\n".encode()
        try:
            require_unique_keys(line.rpartition(b"\0")[2])
            return await self._after_sync((200, await self.tools.hook(line, inside)))
        except RepeatedKey as error:
            why = printable(decode_error(error, self._masker.known))
            return 400, f"deny denied because this is not a hook's payload: {why}\n".encode()
        except Exception as error:
            return self.broken(error)

    def _verdict(self, decision: Decision | Waiting[Decision]) -> Answer:
        if isinstance(decision, Decision):
            return self.durable((200, _encode(_Verdict(*decision)) + b"\n"))
        return self._released(decision)

    async def _released(self, begun: Decision | Waiting[Decision]) -> Reply:
        return await self._after_sync((200, _encode(_Verdict(*await awaited(begun))) + b"\n"))

    def durable(self, reply: Reply) -> Answer:
        return self._after_sync(reply) if self._service.synced else reply

    def _outcome(self, outcome: Outcome, body: bytes) -> Answer:
        if not self._point.knows(outcome.request_id) and (seq := self._ledger.row_of(outcome.request_id)):
            return self._late_outcome(outcome, body, seq)
        return self.durable(self._record(outcome, body))

    def _record(self, outcome: Outcome, body: bytes) -> Reply:
        try:
            undeclared = self._service.report(outcome, body)
        except OutcomeError as error:
            return failure(error.status, str(error))
        except Exception as error:
            return self.broken(error)
        if not undeclared:
            return _RECORDED
        names = ", ".join(f"`output.{shorten(name, 80)}`" for name in undeclared[:MAX_PROBLEMS])
        return 200, _encode({"recorded": True, "warning": f"not in the schema, so rules cannot read: {names}"}) + b"\n"

    async def _late_outcome(self, outcome: Outcome, body: bytes, seq: int) -> Reply:
        """The outcome of a request from before a restart, or from long ago, which only the log remembers."""
        request_id = outcome.request_id
        # While a request is unknown, only the holder of this lock can record its outcome, so what it reads stays true.
        async with self._lookups:
            if not (self._point.knows(request_id) or self._is_stopping):
                try:
                    request, channel, ended = await in_thread(
                        lambda: request_and_outcome(self._state, seq, request_id, _LOOKUP_TIMEOUT_SECONDS)
                    )
                except StateError as error:
                    return failure(503, f"the request cannot be looked up now: {error}")
                if request is not None:
                    self._point.recall_recorded(request, channel, ended)
            reply = failure(503, STOPPING) if self._is_stopping else self._record(outcome, body)
        return await self._after_sync(reply)

    def note(self, action: str, session: str | None, target: str | None, about: dict[str, Any]) -> None:
        """Records a control event, or raises `StateError`."""
        self._ledger.control(controls.row(action, self._point.stamp(), session, target, about))

    async def _after_sync(self, reply: Reply) -> Reply:
        try:
            await self._service.sync()
        except StateError as error:
            return failure(503, str(error))
        return reply

    def broken(self, error: Exception) -> Reply:
        message = self._masker.known(f"internal error: {error!r}")
        say(message)
        return failure(500, message)
