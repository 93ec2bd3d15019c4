"""The gateway's requests to the decision point, for one session. Whatever is not allowed raises a `Refusal`."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct, structs

from enforcer.base.types import Decision, OutcomeError
from enforcer.decision import denials
from enforcer.decision.calls import Calls
from enforcer.decision.event_loop import awaited
from enforcer.decision.holds import Holds, Resumable, Waiting, begin
from enforcer.decision.point import DecisionPoint, Held, Lease, Open
from enforcer.http.refusals import Refusal
from ingest.errors import StateError
from ingest.requests import Outcome, Request
from ingest.tools.call import Effect
from ingest.values import Entity
from ingest.vocabulary import ACTION_TYPE, RESOLVE, target

CONNECT, REQUEST = "net:connect", "http:request"
UNNAMED = "proxy"
"""The session of `serve --proxy`, whose clients may name their own."""

_RELATED_ACTIONS = frozenset(Entity(ACTION_TYPE, action) for action in (CONNECT, REQUEST, RESOLVE))


class Permit(Struct):
    request: Request
    lease: Lease
    open: Open | None
    """Until its outcome is recorded."""
    has_waited: bool = False


class Gate(Struct):
    point: DecisionPoint
    holds: Holds
    mask: Callable[..., Any]
    """As `Calls.logged`."""
    synced: Callable[[], Awaitable[None]] | None
    """With `serve --sync`, nothing happens before its event is on the disk."""
    calls: Calls | None = None
    """For remote MCP servers, and for `[protect]`."""
    session: str = ""
    denied: Callable[[str, str, Decision], None] = lambda *_: None

    def _request(self, action: str, inputs: dict[str, Any]) -> Request:
        masked = {name: self.mask(inputs[name], "input", name) for name in ("host", "path") if name in inputs}
        return Request(action, inputs | masked, session=self.session, channel="network")

    def _refusal(self, request: Request, decision: Decision, *headers: tuple[bytes, bytes]) -> Refusal:
        action = request.action
        self.denied(action, target(ACTION_TYPE, action, request.input), decision)
        return Refusal(403, f"{REQUEST} gate: " * (action == REQUEST) + decision.reason, *headers)

    async def durable(self) -> None:
        try:
            if self.synced:
                await self.synced()
        except StateError as error:
            raise Refusal(503, str(error)) from None

    def _permit(self, request: Request, lease: Lease, decision: Decision) -> Permit:
        if decision.verdict != "allow":
            seconds = self.point.seconds_until_allowed(lease)
            raise self._refusal(request, decision, *([(b"Retry-After", b"%d" % seconds)] if seconds else []))
        return Permit(request, lease, self.point.take(decision.request_id))

    def _released(self, request: Request, lease: Lease, held: Held, detail: str) -> Resumable[Permit]:
        self.denied(request.action, "", held)
        permit = self._permit(request, lease, (yield from self.holds.wait(request, held, lease, (), detail)))
        permit.has_waited = True
        return permit

    async def ask(
        self,
        action: str,
        inputs: dict[str, Any],
        lasts: bool,
        detail: Callable[[], str] = str,
        after: Permit | None = None,
    ) -> Permit:
        """If what it opens `lasts`, the permit can be `review`ed. An approver is shown the `detail` too.

        An address is decided `after` its name. They are one connection, so a yes to the name's rules covers both.
        """
        request, lease, point = self._request(action, inputs), Lease(_RELATED_ACTIONS if lasts else ()), self.point
        decision = point.decide(request, None, None, False, lease, after.lease.approval if after else None)
        if isinstance(decision, Held):
            permit = await awaited(begin(self._released(request, lease, decision, self.mask(detail()))))
        else:
            permit = self._permit(request, lease, decision)
        try:
            await self.durable()
        except BaseException:
            self.end(permit, None, "it was given up before it was on the disk")
            raise
        return permit

    async def admit(self, effects: list[Effect], detail: Callable[[], str] = str) -> bool:
        """For what needs no `permit`, and is done at once. Returns whether it had to wait."""
        if not effects:
            return False
        assert self.calls
        shown = self.mask(detail()) if self.point.may_hold else ""
        begun = begin(self.calls.admit(effects, self.session, "network", None, shown))
        if has_waited := isinstance(begun, Waiting):
            self.denied(effects[0].action, "", begun.hold.first)
        if (denial := await awaited(begun)) is not None:
            raise self._refusal(self._request(effects[0].action, effects[0].input), denial)
        await self.durable()
        return has_waited

    def refuse(self, action: str, inputs: dict[str, Any], why: str, gate: str = denials.FLOOR) -> Refusal:
        """Record that the gateway refuses this without asking."""
        request = self._request(action, inputs)
        decision = self.point.refuse(request, self.point.stamp(), "enforcement", self.mask(why), gate)
        refusal = self._refusal(request, decision)
        return refusal if gate == denials.FLOOR else Refusal(403, self.mask(why))

    def review(self, permits: list[Permit]) -> None:
        for permit in permits:
            if (denial := self.point.review(permit.request, permit.lease)) is not None:
                raise self._refusal(permit.request, denial)

    def end(self, permit: Permit, output: dict[str, Any] | None, error: str | None = None, sent: int = -1) -> None:
        """`sent` is how much of the body was delivered, if not all."""
        if permit.open is None:
            return
        found, event, permit.open = permit.open, permit.open.event, None
        if sent >= 0 and isinstance(offered := event.context["input"], dict):
            inputs = {"input": offered | {"body_bytes": sent}}
            found.event = structs.replace(event, fields=event.fields | inputs, context=event.context | inputs)
        try:
            self.point.end(found, Outcome("", output, error and self.mask(error)), self.point.stamp())
        except OutcomeError as failure:  # The client must not get what history does not know of.
            raise Refusal(503, str(failure)) from None
