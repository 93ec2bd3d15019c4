"""One client's messages with one server, over any transport.

A reply reaches the client only if it answers a request that is waiting, and only once its outcome is recorded.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec import Struct

from enforcer.base.types import Decision, OutcomeError
from enforcer.decision.calls import Calls, DecidedCall
from enforcer.decision.holds import Hold, Resumable
from enforcer.mcp import frames
from enforcer.mcp.catalog import Catalog
from enforcer.mcp.frames import CALL, DENIED, FAILED, INVALID, LIST, Id, Message, Refused, error_frame, params_of
from enforcer.mcp.pending import Pending, Sent
from enforcer.tokenise import GATE, Unprotectable
from ingest.tools.call import Effect, Ending
from ingest.tools.loose_json import encode
from ingest.tools.results import mcp_ending, text_of
from ingest.vocabulary import ACTION_TYPE, target

if TYPE_CHECKING:
    from enforcer.tokenise.guards import Guard

T = TypeVar("T")

CATALOG_GATE = "enforcement:catalog"

_UNDECIDED = ("server/discover", "ping", frames.LISTEN)
_MAX_KINDS_OF_INPUT = 8
_ID_TAKEN = "MCP frame refused: its id is that of a request which has had no reply"


class Peer(Struct, frozen=True):
    """A server, and who is talking to it."""

    name: str
    timeout: float
    is_remote: bool
    calls: Calls
    session: str
    denied: Callable[[str, str, Decision], None]
    guard: "Guard | None" = None


class Conversation:
    def __init__(self, peer: Peer, catalog: Catalog, taken: set[str] | None = None) -> None:
        self.peer, self._catalog = peer, catalog
        self.pending = Pending(peer.timeout, taken)
        self._held: dict[object, Hold] = {}
        """By the id of the client's request, if it is that which is held."""
        self._own: dict[Id, asyncio.Future[str | None]] = {}
        self._why_unlisted = "the server has not listed its tools"

    @property
    def suspension(self) -> str | None:
        return self.peer.calls.service.point.suspension(self.peer.session)

    def needs_list(self, message: Message) -> bool:
        return message.get("method") == CALL and self._catalog.tools is None

    async def list_tools(self, like: Message, send: Callable[[Message], Awaitable[None]]) -> None:
        """For a client that calls a tool before it has listed them. It sees none of this."""
        async with self._catalog.own_turn:
            if self._catalog.tools is None:
                await self._read_pages(like, send)

    async def _read_pages(self, like: Message, send: Callable[[Message], Awaitable[None]]) -> None:
        meta = params_of(like).get("_meta")
        envelope = {k: v for k, v in (meta if isinstance(meta, dict) else {}).items() if k.startswith("io.model")}
        params: dict[str, Any] = {"_meta": envelope} if envelope else {}
        while True:
            key = f"enforcer-{os.urandom(8).hex()}"
            self._own[key] = following = asyncio.get_running_loop().create_future()
            try:
                await send({"jsonrpc": "2.0", "id": key, "method": LIST, "params": params})
                if (cursor := await following) is None:
                    return
            except Refused as refusal:
                self._why_unlisted = refusal.text
                return
            finally:
                self.give_up(key, "was cut off")
                del self._own[key]
            params = params | {"cursor": cursor}

    def _denial(self, effect: Effect, call: DecidedCall, id_: Id | None) -> Refused:
        peer, method, reason = self.peer, effect.input["method"], call.decision.reason
        peer.denied(
            effect.action,
            peer.calls.service.masker.logged(target(ACTION_TYPE, effect.action, effect.input)),
            call.decision,
        )
        if not peer.is_remote:
            return Refused(DENIED, f"{reason} ({method})", id_)
        if call.denied_by:
            return Refused(DENIED, f"per-tool gate ({call.denied_by}): {reason}", id_)
        return Refused(DENIED, f'mcp:call gate (server "{peer.name}" method "{method}"): {reason}', id_)

    def _unlisted(self, tool: str) -> str | None:
        tools = self._catalog.tools
        if tools is None:
            return f"the MCP tool catalog is not accepted: {self._why_unlisted}"
        if tool not in tools:
            return "the tool is not in the accepted MCP catalog"
        if not (toolbox := self.peer.calls.service.toolbox).has(self.peer.name, tool, tools[tool]):
            toolbox.declare(self.peer.name, {tool: tools[tool]})  # Another connection has listed other types.
        return None

    def _noting(self, steps: Resumable[T], key: object) -> Resumable[T]:
        """The same steps, with each hold reported, and kept where it can be withdrawn."""
        try:
            hold = next(steps)
            while True:
                self._held[key] = hold
                self.peer.denied(hold.request.action, "", hold.first)
                hold = steps.send((yield hold))
        except StopIteration as end:
            self._held.pop(key, None)
            return cast(T, end.value)

    def withdraw_all(self, why: str) -> None:
        self.peer.calls.service.holds.withdraw(self._held.values(), why)

    def _decide(
        self, method: str, params: dict[str, Any], id_: Id | None, key: object = None, last: Sequence[Effect] = ()
    ) -> Resumable[DecidedCall]:
        peer, effect = self.peer, frames.effect_of(self.peer.name, method, params)
        if "tool" in effect.input and (why := self._unlisted(effect.input["tool"])):
            call = DecidedCall(peer.calls.refuse(effect, peer.session, "mcp", CATALOG_GATE, why))
        else:
            steps = peer.calls.begin([effect], params.get("arguments"), peer.session, "mcp", last)
            call = yield from self._noting(steps, key or steps)
        if not call.decision:
            raise self._denial(effect, call, id_)
        return call

    def from_client(self, message: Message) -> Resumable[bytes]:
        """What the server gets, unless this raises `Refused`."""
        method, params, id_ = message.get("method"), params_of(message), message.get("id")
        data, key = encode(message), str(id_)
        is_free = method in _UNDECIDED or (method == "initialize" and not self.peer.is_remote)
        if (is_free or id_ is None) and (why := self.suspension):
            raise Refused(DENIED, why, id_)
        if method is None:
            return (yield from self._answer(data, message["id"]))
        if id_ is None:
            if method == "notifications/cancelled" and frames.is_id(cancelled := params.get("requestId")):
                if hold := self._held.get(("id", str(cancelled))):
                    hold.holds.withdraw([hold], "The client has cancelled it")
                self.give_up(cancelled, "")
            return data
        if self.pending.is_taken(id_) or ("id", key) in self._held:
            raise Refused(INVALID, _ID_TAKEN, id_)
        if self.pending.is_full:
            raise Refused(FAILED, f"too many requests have had no reply from the MCP server `{self.peer.name}`", id_)
        resolving: Sequence[Effect] = ()
        if (guard := self.peer.guard) and guard.resolves and method in frames.ITEMS:
            try:
                resolved, resolving = guard.to_server(message)
            except Unprotectable as error:
                raise self._unprotectable(*guard.refusal(False, error), id_) from None
            data = encode(resolved)
        call = None if is_free else (yield from self._decide(method, params, id_, ("id", key), resolving))
        for uri in frames.subscriptions(method, params):
            yield from self._decide(frames.SUBSCRIBE, {"uri": uri}, id_, ("id", key))
        if self.pending.is_taken(id_):  # In another conversation of the same session, while this was held.
            self._end(call, Ending("error", _ID_TAKEN))
            raise Refused(INVALID, _ID_TAKEN, id_)
        self.pending.add(id_, method, params, call)
        return data

    def _answer(self, data: bytes, id_: Id) -> Resumable[bytes]:
        """The client's reply to a request of the server's, which is decided under that request's method."""
        if (method := self.pending.unask(id_)) is None:
            raise Refused(INVALID, "MCP frame refused: it replies to no request of the server's")
        try:
            if method != "ping":
                yield from self._decide(method, {}, id_)
        except Refused as refusal:
            return error_frame(id_, refusal.code, refusal.text)
        return data

    def from_server(self, data: bytes) -> Resumable[bytes | None]:
        """What the client gets."""
        message = frames.from_server(data)
        if message is None:
            self.pending.doubt()
            return None
        ambiguity = frames.ambiguity(data)
        if "method" in message:
            if ambiguity or not self._note(message) or self.suspension:
                return None
            try:
                return (yield from self._shown(message, self._tokenise(message, None))) if self.peer.guard else data
            except Refused:
                if "id" in message:
                    self.pending.unask(message["id"])
                return None
        if message.get("id") is None or (waiting := self.pending.answered(message["id"])) is None:
            return None
        try:
            if ambiguity:
                raise self._ambiguous(waiting, ambiguity)
            tokenising = self._tokenise(message, waiting)
            cursor = yield from self._conclude(waiting, message, len(data))
            if self.peer.guard:
                data = yield from self._shown(message, tokenising)
        except Refused as refusal:
            data, cursor = error_frame(waiting.id, refusal.code, refusal.text), None
        return data if self._is_the_clients(waiting.id, cursor) else None

    def _ambiguous(self, waiting: Sent, why: str) -> Refused:
        self._end(waiting.call, Ending())
        why = "it gives a key twice" if self.peer.guard else why  # The key may be a real value.
        text = f"the reply of the MCP server `{self.peer.name}` is refused: {why}"
        if waiting.method == LIST:
            self._why_unlisted = text
        return Refused(FAILED, text)

    def _unprotectable(self, effect: Effect, why: str, id_: Id | None = None) -> Refused:
        return self._withheld(effect, self.peer.calls.refuse(effect, self.peer.session, "mcp", GATE, why), id_)

    def _withheld(self, effect: Effect, denial: Decision, id_: Id | None = None) -> Refused:
        self.peer.denied(effect.action, f"mcp:{self.peer.name}", denial)
        return Refused(DENIED, denial.reason, id_)

    def _tokenise(self, message: Message, waiting: Sent | None) -> list[Effect]:
        """This comes before anything of a message is logged."""
        if (guard := self.peer.guard) is None:
            return []
        try:
            return guard.from_server(message, bool(waiting and waiting.method == LIST))
        except Unprotectable as error:
            if waiting:
                self._end(waiting.call, Ending())
            raise self._unprotectable(*guard.refusal(True, error)) from None

    def _shown(self, message: Message, tokenising: list[Effect]) -> Resumable[bytes]:
        steps = self.peer.calls.admit(tokenising, self.peer.session, "mcp")
        if (denial := (yield from self._noting(steps, steps))) is not None:
            raise self._withheld(tokenising[0], denial)
        frames.drop_output_schemas(message)
        return encode(message)

    def _is_the_clients(self, key: Id, cursor: str | None) -> bool:
        if key in self._own and not self._own[key].done():
            self._own[key].set_result(cursor)
        return key not in self._own

    def _note(self, message: Message) -> bool:
        method, params = message["method"], params_of(message)
        if "id" in message:
            return not self.suspension and self.pending.ask(message["id"], method)
        if method == "notifications/tools/list_changed":
            self._catalog.tools = None
        elif method == "notifications/cancelled" and frames.is_id(id_ := params.get("requestId")):
            self.pending.unask(id_)
        elif method == "notifications/progress" and frames.is_id(token := params.get("progressToken")):
            self.pending.renew(token)
        return True

    def _conclude(self, waiting: Sent, reply: Message, size: int) -> Resumable[str | None]:
        """Returns the cursor of a list's next page. Raises `Refused` if the client must not have the reply."""
        peer, result = self.peer, reply.get("result")
        if result is None:
            self._end(waiting.call, Ending("error", text_of(reply["error"].get("message"))))
            return None
        if result.get("resultType") == "task" and waiting.method == CALL:
            self._end(waiting.call, Ending())
            raise Refused(FAILED, f"the MCP server `{peer.name}` made a task, whose result the policy could not see")
        self._end(waiting.call, mcp_ending(result))
        asked = result.get("inputRequests")
        requests = asked.values() if isinstance(asked, dict) else ()
        methods = {str(request.get("method") if isinstance(request, dict) else None)[:1024] for request in requests}
        if len(methods) > _MAX_KINDS_OF_INPUT:
            raise Refused(FAILED, f"the MCP server `{peer.name}` asks for over {_MAX_KINDS_OF_INPUT} kinds of input")
        for method in sorted(methods):
            yield from self._decide(method, {}, waiting.id)
        return self._add_page(waiting, result, size) if waiting.method == LIST else None

    def _add_page(self, waiting: Sent, result: dict[str, Any], size: int) -> str | None:
        before = self._catalog.tools
        try:
            following = self._catalog.add_page(waiting.id in self._own, waiting.cursor, result, size)
            if self._catalog.tools is not None and self._catalog.tools is not before:
                self.peer.calls.service.toolbox.declare(self.peer.name, self._catalog.tools)
        except (ValueError, RecursionError) as error:
            self._why_unlisted = str(error)
            raise Refused(FAILED, f"the tools of the MCP server `{self.peer.name}` are not taken: {error}") from None
        return following

    def _end(self, call: DecidedCall | None, ending: Ending) -> None:
        try:
            if call:
                self.peer.calls.end(call, ending)
        except OutcomeError as error:
            raise Refused(FAILED, f"the result is withheld, since {error}") from None

    def give_up(self, id_: Id, why: str) -> bytes | None:
        """Returns the client's error, if the request was waiting. `why` is what the server did."""
        if (waiting := self.pending.give_up(id_)) is None:
            return None
        with suppress(Refused):
            self._end(waiting.call, Ending())
        text = f"the MCP server `{self.peer.name}` {why}"
        if self._is_the_clients(waiting.id, None):
            return error_frame(waiting.id, FAILED, text)
        self._why_unlisted = text
        return None

    def give_up_all(self, why: str) -> list[bytes]:
        self.withdraw_all(f"The MCP server {why}")
        return [error for sent in self.pending if (error := self.give_up(sent.id, why))]
