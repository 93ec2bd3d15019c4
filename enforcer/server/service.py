"""Answers requests and outcomes, whichever transport brought them. Nothing that a caller sends makes this raise."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from enforcer.base.logging import say
from enforcer.base.types import Decision, OutcomeError
from enforcer.decision.event_loop import awaited
from enforcer.decision.holds import Holds, Waiting, begin
from enforcer.decision.point import Held
from enforcer.server.depth import decoded
from enforcer.server.ledger import JournalLedger
from enforcer.server.secrets import Masker
from enforcer.server.threads import in_thread
from enforcer.server.tools import Tools
from ingest.errors import StateError
from ingest.log import controls
from ingest.log.reader import request_and_outcome
from ingest.plain import MAX_PROBLEMS
from ingest.requests import MAX_REQUEST_BYTES, TOO_LARGE, Outcome, Request, decode_error
from ingest.secrets import may_hold_well_known
from ingest.text import printable, shorten
from ingest.tools.call import ToolCall, ToolOutcome
from ingest.tools.loose_json import RepeatedKey, require_unique_keys

MAX_BODY_BYTES = 16 << 20
STOPPING = "`enforcer serve` is stopping"

_LOOKUP_TIMEOUT_SECONDS = 5
_NAMING = ("sessionId", "uid", "parents")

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


class Service:
    def __init__(
        self,
        holds: Holds,
        ledger: JournalLedger,
        state: Path,
        masker: Masker,
        synced: Callable[[], Awaitable[None]] | None,
        tools: Tools,
    ) -> None:
        """With `synced`, nothing is answered before it is on the disk."""
        self._holds, self._point, self._ledger, self._state = holds, holds.point, ledger, state
        self._masker, self._synced, self.tools = masker, synced, tools
        self._lookups = asyncio.Lock()
        self._is_stopping = False

    def close(self) -> None:
        """Connections outlive their listener, and what they recorded now would miss the last sync and drain."""
        self._is_stopping = True

    def health(self) -> Reply:
        problem = self._ledger.failure() or self._point.fault
        return failure(503, problem) if problem else (200, b'{"ready":true}\n')

    def receive(self, body: bytes, decode: Decode, what: str) -> Answer:
        return self._answer(self._read(body, decode, what), len(body))

    def receive_all(self, bodies: Sequence[bytes], decode: Decode, what: str) -> list[Answer]:
        """Messages from different callers, which have no order among themselves."""
        messages = [self._read(body, decode, what) for body in bodies]
        if self._point.may_delay:
            return [*map(self._answer, messages, map(len, bodies))]
        requests = {
            index: message
            for index, message in enumerate(messages)
            if isinstance(message, Request) and len(bodies[index]) <= MAX_REQUEST_BYTES
        }
        try:
            verdicts = map(self._verdict, requests.values(), self._point.decide_all([*requests.values()]))
            decided = dict(zip(requests, verdicts, strict=True))
        except Exception as error:
            decided = dict.fromkeys(requests, self.broken(error))
        return [
            decided.get(index) or self._answer(message, len(bodies[index])) for index, message in enumerate(messages)
        ]

    def _read(self, body: bytes, decode: Decode, what: str) -> Message | Reply:
        if self._is_stopping:
            return failure(503, STOPPING)
        try:
            message = decoded(decode, body)
            require_unique_keys(body)
            if self._masker.secrets:
                message = self._masker.message(message, body)
            return self._as_logged(message) if may_hold_well_known(body) else message
        except ValueError as error:
            return failure(400, f"this is not {what}: {decode_error(error, self._masker.text)}")

    def _as_logged(self, message: Message) -> Message:
        """Names of sessions and entities stay as they are. A tool call is masked once it has been mapped."""
        logged = self.tools.calls.logged
        if isinstance(message, Outcome):
            message.output, message.error = logged(message.output, "output"), logged(message.error)
        elif isinstance(message, Request):
            message.input = logged(message.input, "input")
            for record in (message.context, *(message.entities or ())):
                if isinstance(record, dict):
                    record.update({name: logged(item, name) for name, item in record.items() if name not in _NAMING})
        return message

    def _answer(self, message: Message | Reply, size: int) -> Answer:
        if not isinstance(message, Request):
            if isinstance(message, ToolCall | ToolOutcome):
                return self._tool(message, None)
            return self._outcome(message) if isinstance(message, Outcome) else message
        point = self._point
        try:
            if size > MAX_REQUEST_BYTES:
                return self._verdict(message, point.refuse(message, point.stamp(), "invalid_request", TOO_LARGE))
            return self._verdict(message, point.decide(message))
        except Exception as error:
            return self.broken(error)

    async def receive_inside(self, body: bytes, decode: Decode, session: str) -> Reply:
        """From the sandbox of the run `session`."""
        message = self._read(body, decode, "a message")
        if isinstance(message, Request | Outcome):
            return failure(403, "inside `enforcer run` only tool calls can be decided; use `decide_tool`")
        return message if isinstance(message, tuple) else await self._tool(message, session)

    async def _tool(self, message: ToolCall | ToolOutcome, inside: str | None) -> Reply:
        try:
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
            why = printable(decode_error(error, self._masker.text))
            return 400, f"deny denied because this is not a hook's payload: {why}\n".encode()
        except Exception as error:
            return self.broken(error)

    def _verdict(self, request: Request, decision: Decision) -> Answer:
        if isinstance(decision, Held):
            return self._released(begin(self._holds.wait(request, decision)))
        return self.durable((200, _encode(_Verdict(*decision)) + b"\n"))

    async def _released(self, begun: Decision | Waiting[Decision]) -> Reply:
        return await self._after_sync((200, _encode(_Verdict(*await awaited(begun))) + b"\n"))

    def durable(self, reply: Reply) -> Answer:
        return self._after_sync(reply) if self._synced else reply

    def _outcome(self, outcome: Outcome) -> Answer:
        if not self._point.knows(outcome.request_id) and (seq := self._ledger.row_of(outcome.request_id)):
            return self._late_outcome(outcome, seq)
        return self.durable(self._record(outcome))

    def _record(self, outcome: Outcome) -> Reply:
        try:
            undeclared = self._point.outcome(outcome, self._point.stamp())
        except OutcomeError as error:
            return failure(error.status, str(error))
        except Exception as error:
            return self.broken(error)
        if not undeclared:
            return _RECORDED
        names = ", ".join(f"`output.{shorten(name, 80)}`" for name in undeclared[:MAX_PROBLEMS])
        return 200, _encode({"recorded": True, "warning": f"not in the schema, so rules cannot read: {names}"}) + b"\n"

    async def _late_outcome(self, outcome: Outcome, seq: int) -> Reply:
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
            reply = failure(503, STOPPING) if self._is_stopping else self._record(outcome)
        return await self._after_sync(reply)

    def note(self, action: str, session: str | None, target: str | None, about: dict[str, Any]) -> None:
        """Records a control event, or raises `StateError`."""
        self._ledger.control(controls.row(action, self._point.stamp(), session, target, about))

    async def sync(self) -> None:
        if self._synced:
            await self._synced()

    async def _after_sync(self, reply: Reply) -> Reply:
        try:
            await self.sync()
        except StateError as error:
            return failure(503, str(error))
        return reply

    def broken(self, error: Exception) -> Reply:
        message = self._masker.text(f"internal error: {error!r}")
        say(message)
        return failure(500, message)
