"""Tool calls at a decision point: each raises its requests in order, and all are ended together.

A tool's own action comes last. The request before it has admitted the call, so it needs no `permit`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

from msgspec import Struct

from compiler import tree
from enforcer.base.types import Decision, OutcomeError
from enforcer.decision.holds import Holds, Resumable
from enforcer.decision.masker import FormMasker
from enforcer.decision.point import Lease, Open
from enforcer.decision.toolbox import Toolbox
from ingest.errors import StateError
from ingest.event import Channel
from ingest.requests import MAX_REQUEST_BYTES, TOO_LARGE, Outcome, Request
from ingest.schema import RecordOf, type_at
from ingest.text import shorten
from ingest.tools.call import Effect, Ending, NotUnderstood, ToolCall
from ingest.tools.fitting import fitted
from ingest.tools.loose_json import encode
from ingest.tools.table import plain_call
from ingest.tools.typed import declaration
from ingest.values import Entity

SCHEMA_GATE, UNCLEAR_GATE = "enforcement:tool-schema", "enforcement:not-understood"

_MAX_WEIGHT, _LEAST_WEIGHT = 64 << 20, 4096
"""About how many bytes the calls that have not ended may hold."""
_spelt = lru_cache(1024)(Entity.__str__)


class DecidedCall(Struct):
    decision: Decision
    """The first request's if all were allowed, and else the denial."""
    open: list[tuple[Effect, Open]] = []
    typed: Open | None = None
    denied_by: Entity | None = None
    """The tool's own action, if that is what was denied."""
    weight: int = 0


class Calls:
    def __init__(self, holds: Holds, toolbox: Toolbox, mask: Callable[[Any], Any] = lambda data: data) -> None:
        """`mask` is for the secrets whose values are known. It alone is safe on a call that is still to be mapped."""
        self.holds, self._point, self.toolbox, self.mask = holds, holds.point, toolbox, mask
        self._forms: FormMasker | None = None
        self._waiting: dict[tuple[str, str], DecidedCall] = {}
        """By who may end each, and its id."""
        self._weight = 0

    def mask_forms(self, rules: Sequence[tree.Rule]) -> None:
        """From now on, mask secrets of a well-known form too, as far as these rules let it be done."""
        self._forms = FormMasker(rules)

    def logged(self, data: Any, *place: str) -> Any:
        """Some JSON as rules and the log get it. `place` is its path in an event, such as `input`."""
        return self._forms.masked(self.mask(data), *place) if self._forms else self.mask(data)

    def _request(self, action: str, inputs: Any, session: str | None, channel: Channel) -> Request:
        return Request(action, self.logged(inputs, "input"), session=session, channel=channel)

    def refuse(self, effect: Effect, session: str | None, channel: Channel, gate: str, why: str) -> Decision:
        request = self._request(effect.action, effect.input, self.mask(session), channel)
        return self._point.refuse(request, self._point.stamp(), "enforcement", self.logged(why), gate)

    def _ask(
        self, request: Request, admitted: bool, earlier: list[tuple[Request, Lease]] | None, detail: str
    ) -> Resumable[tuple[Decision, Open | None]]:
        decision = yield from self.holds.decide(request, admitted, earlier, detail)
        return decision, self._point.take(decision.request_id) if decision else None

    def admit(
        self,
        effects: Sequence[Effect],
        session: str | None,
        channel: Channel,
        earlier: list[tuple[Request, Lease]] | None = None,
        detail: str = "",
    ) -> Resumable[Decision | None]:
        """For requests that need no `permit`, and happen together once all are allowed. Returns any denial."""
        call = DecidedCall(Decision("deny", "", (), ""))
        for effect in effects:
            request = self._request(effect.action, effect.input, session, channel)
            decision, found = yield from self._ask(request, True, earlier, detail)
            if found is None:
                return self._given_up(call, DecidedCall(decision)).decision
            call.open.append((effect, found))
        try:
            self.end(call, Ending())
        except OutcomeError as error:
            return Decision("deny", "", (), f"denied because {error}")
        return None

    def begin(
        self,
        effects: Sequence[Effect],
        arguments: Any,
        session: str | None,
        channel: Channel,
        last: Sequence[Effect] = (),
    ) -> Resumable[DecidedCall]:
        """`arguments` are for the tool's own action, which it has if the first effect is the call as a whole.

        The `last` requests are admitted by the rest.
        """
        first, session = effects[0], self.mask(session)
        try:
            typed = self._typed(first, arguments)
        except (NotUnderstood, StateError, RecursionError) as error:
            return DecidedCall(self.refuse(first, session, channel, SCHEMA_GATE, str(error)))
        if len(first.input.get("arguments", "")) > MAX_REQUEST_BYTES:
            request = self._request(first.action, first.input, session, channel)
            return DecidedCall(self._point.refuse(request, self._point.stamp(), "invalid_request", TOO_LARGE))
        call, detail = None, ""
        earlier = list[tuple[Request, Lease]]() if typed or last or len(effects) > 1 else None
        if self._point.may_hold and arguments is not None:
            detail = self.logged(encode(arguments).decode(errors="replace"))
        for effect, following in zip(effects, [*effects[1:], None], strict=True):
            request = self._request(effect.action, effect.input, session, channel)
            decision, found = yield from self._ask(
                request, effect.is_admitted, earlier, "" if "arguments" in effect.input else detail
            )
            call = call or DecidedCall(decision)
            if found is None:
                return self._given_up(call, DecidedCall(decision))
            if effect.ends != "never":
                call.open.append((effect, found))
            try:
                if len(effects) > 1 or effect.ends == "at once":
                    self._settle(call, following)
            except OutcomeError as error:
                return self._given_up(call, DecidedCall(Decision("deny", "", (), f"denied because {error}")))
        assert call
        if typed:
            request = self._request(_spelt(typed[0]), typed[1], session, channel)
            decision, call.typed = yield from self._ask(request, True, earlier, detail)
            if not decision:
                return DecidedCall(decision, denied_by=typed[0])
        if last and (denial := (yield from self.admit(last, session, channel, earlier, detail))) is not None:
            return self._given_up(call, DecidedCall(denial))
        return call

    def _settle(self, call: DecidedCall, following: Effect | None) -> None:
        """A command's files are all decided before any of them counts as touched."""
        if not (following and following.action.startswith("fs:")):
            due = [pair for pair in call.open if pair[0].ends == "at once"]
            call.open = [pair for pair in call.open if pair[0].ends != "at once"]
            for effect, found in due:
                self._end(found, *effect.outcome(Ending()))

    def _given_up(self, call: DecidedCall, denial: DecidedCall) -> DecidedCall:
        with suppress(OutcomeError):
            for _, found in call.open:
                self._end(found, None, "a later request of the same tool call was denied")
        return denial

    def _typed(self, effect: Effect, arguments: Any) -> tuple[Entity, Any] | None:
        if effect.action not in ("mcp:call", "tool:call") or "tool" not in effect.input:
            return None
        toolbox, server = self.toolbox, effect.input.get("server")
        toolbox.log()
        action = toolbox.action(server, effect.input["tool"])
        if fault := toolbox.fault(server, action):
            raise NotUnderstood(fault)
        if action is None:
            return None
        expected = self._point.schema.actions[action].context.attributes.get("input", RecordOf())
        given = arguments if isinstance(arguments, dict) else {}
        return action, fitted(given, expected, action in toolbox.staging.pinned, is_result=False)

    def _end(self, found: Open, output: dict[str, Any] | None, error: str | None) -> None:
        self._point.end(found, Outcome("", output, error), self._point.stamp())

    def end(self, call: DecidedCall, ending: Ending) -> None:
        """Raises `OutcomeError`, and then the result must be kept from the agent."""
        opened, typed, call.open, call.typed = call.open, call.typed, [], None
        for effect, found in opened:
            self._end(found, *effect.outcome(ending))
        if typed:
            declared = type_at(self._point.schema.actions[typed.event.action].context, ("output",)) or RecordOf()
            result = {"reply": ending.reply, "text": ending.text, "structured": ending.structured}
            try:
                output = self.logged(fitted(result, declared, is_pinned=True, is_result=True), "output")
            except RecursionError:
                raise OutcomeError("the result is nested too deeply", 400) from None
            self._end(typed, cast(dict[str, Any], output), None)

    def decide(
        self,
        call: ToolCall,
        effects: Sequence[Effect] | NotUnderstood,
        channel: Channel,
        owner: str = "",
        id_: str | None = None,
    ) -> Resumable[Decision]:
        """For an `owner` that will `report` how the call ended, under `id_` or else under the request's id."""
        if isinstance(effects, NotUnderstood):
            return self.refuse(plain_call(call), call.session, channel, UNCLEAR_GATE, str(effects))
        if call.input_schema is not None and effects[0].action == "tool:call":
            self.toolbox.declare(None, {call.tool: declaration(call.input_schema, call.output_schema)})
        begun = yield from self.begin(effects, call.arguments, call.session, channel)
        if begun.decision:
            key = owner, id_ or begun.decision.request_id
            self._cut_off([key])
            begun.weight = sum(len(str(effect.input)) + _LEAST_WEIGHT for effect in effects)
            self._waiting[key], self._weight = begun, self._weight + begun.weight
            while self._weight > _MAX_WEIGHT:  # An owner's own calls make room first.
                own = (other for other in self._waiting if other[0] == owner and other != key)
                self._cut_off([next(own, next(iter(self._waiting)))])
        return begun.decision

    def is_open(self, owner: str, id_: str) -> bool:
        return (owner, id_) in self._waiting

    def report(self, owner: str, id_: str, ending: Ending) -> None:
        if not self.is_open(owner, id_):
            name = shorten(self.mask(id_), 80)
            raise OutcomeError(f"there is no tool call `{name}` that was allowed and has not ended", 404)
        self._weight -= (call := self._waiting.pop((owner, id_))).weight
        self.end(call, ending)

    def _cut_off(self, keys: Sequence[tuple[str, str]]) -> None:
        for key in keys:
            with suppress(OutcomeError):
                self.report(*key, Ending())

    def close(self, owner: str | None = None) -> None:
        """Nobody will say how this owner's calls, or anyone's, have ended. They may have happened."""
        self._cut_off([key for key in self._waiting if owner in (None, key[0])])
