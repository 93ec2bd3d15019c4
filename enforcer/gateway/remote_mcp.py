"""Exchanges with a remote MCP server, over Streamable HTTP. Every body, each way, goes through a `Conversation`."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import islice

from enforcer.config.routes import Remote
from enforcer.decision.event_loop import awaited
from enforcer.decision.holds import Waiting, begin
from enforcer.gateway.credentials import Outgoing
from enforcer.gateway.exchange import Dropped, Gateway
from enforcer.gateway.gate import REQUEST, Gate
from enforcer.gateway.protected import ProtectedExchange, Replies
from enforcer.gateway.scrubbing import Scrubber
from enforcer.gateway.upstream import Upstream
from enforcer.http import wire
from enforcer.http.event_stream import EventReader, is_message
from enforcer.http.refusals import MARKER, Malformed, Refusal
from enforcer.http.stream import Stream
from enforcer.http.wire import Body, Head
from enforcer.mcp import frames
from enforcer.mcp.catalog import Catalog
from enforcer.mcp.conversation import Conversation, Peer
from enforcer.mcp.frames import DENIED, FAILED, MAX_CLIENT_BYTES, MAX_SERVER_BYTES, Id, Message, Refused, error_frame
from enforcer.tokenise import Unprotectable
from enforcer.tokenise.bodies import Inflater
from enforcer.tokenise.guards import Guard
from ingest.tools.loose_json import decode, encode

FRAME_GATE = "enforcement:mcp-frame"

_TICK_SECONDS, _LAST_WORDS_SECONDS = 0.25, 5
_MAX_SESSIONS = 1024
_HARMLESS_FIELD = re.compile(rb"(?m)^(?:event: ?message|retry: ?[0-9]{1,7})\n")
"""An event's id could be made of a protected value."""
_SESSION = re.compile(rb"[!-~]*")
_EVENT_ID = re.compile(rb"(?m)^id: ?[^ \n]")
_DIVERTING = (301, 302, 303, 307, 308, 401, 404)


class _RpcRefusal(Refusal):
    def __init__(self, status: int, refused: Refused, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(status, refused.text, *headers)
        self._refused = refused

    def content(self) -> tuple[bytes, bytes]:
        return b"application/json", error_frame(self._refused.id, self._refused.code, self.text)


class _Diverted(Refusal):
    """The broker's own request was sent elsewhere, or to log in. The client's would be too, and only it can go."""


def _header_value(text: str) -> bytes:
    is_plain = re.fullmatch(r"[!-~]([ -~]*[!-~])?", text) and not text.startswith("=?base64?")
    return text.encode() if is_plain else b"=?base64?%b?=" % base64.b64encode(text.encode())


async def _pieces(body: Body, inflater: Inflater, scrubber: Scrubber | None) -> AsyncIterator[bytes]:
    while not body.is_over:
        for data in inflater.feed(await body.read(), body.is_over):
            yield scrubber.feed(data) if scrubber else data
            await asyncio.sleep(0)  # What was well compressed must not hold up decisions.
    yield scrubber.rest() if scrubber else b""


async def _whole(pieces: AsyncIterator[bytes], limit: int, hold: Callable[[int], None]) -> bytes:
    data = bytearray()
    async for piece in pieces:
        data += piece
        wire.require_within(len(data), limit)
        hold(len(data))
    return bytes(data)


def _expire(conversation: Conversation, id_: Id) -> None:
    """Keep time for a request whose reply is to come on another stream."""
    if why := conversation.pending.overdue(id_):
        conversation.give_up(id_, why)
    elif conversation.pending.has(id_):
        asyncio.get_running_loop().call_later(_TICK_SECONDS, _expire, conversation, id_)


class RemoteExchange(ProtectedExchange):
    def __init__(
        self,
        gateway: Gateway,
        gate: Gate,
        client: Stream,
        head: Head,
        request: Outgoing,
        is_secure: bool,
        guard: Guard | None,
        to: Remote,
    ) -> None:
        super().__init__(gateway, gate, client, head, request, is_secure, guard)
        self._remote = to
        self._message: Message = {}
        self._id: Id | None = None
        """That of the request in its body, once that is waiting."""
        self._is_own = self._is_between_events = False
        self._session = head.by_name.get(b"mcp-session-id", b"")
        self._conversation = self._resumed()

    def _resumed(self) -> Conversation:
        """With no session, clients cannot be told apart, so they share only the list of tools."""
        gate, remote, sessions = self._gate, self._remote, self._gateway.mcp_sessions
        assert gate.calls
        peer = Peer(remote.name, remote.timeout, True, gate.calls, gate.session, gate.denied, self._guard)
        key = gate.session, self._request.origin, self._request.path, self._request.query, self._session
        catalog, conversation = sessions.pop(key, None) or (Catalog(), None)
        if not (conversation and self._session):
            taken = self._gateway.mcp_ids.setdefault((remote.name, self._session), set()) if self._session else None
            conversation = Conversation(peer, catalog, taken)
        if len(sessions) >= _MAX_SESSIONS:  # To forget one is to free its ids.
            older = islice(sessions, _MAX_SESSIONS // 2)
            del sessions[min(older, key=lambda old: bool(sessions[old][1].pending.taken))]
        conversation.peer, sessions[key] = peer, (catalog, conversation)
        return conversation

    def _refuse_frame(self, refused: Refused) -> Refusal:
        self._length = max(self._length, 0)
        self._gate.refuse(REQUEST, self._inputs(), refused.text, FRAME_GATE)
        return _RpcRefusal(403, refused)

    async def receive(self, connect: Callable[[], Awaitable[Upstream]]) -> None:
        self._request.remove(b"accept-encoding")
        self._request.headers.append((b"Accept-Encoding", b"identity"))
        try:
            if self._is_websocket or set(self._head.tokens(b"content-encoding")) - {b"identity"}:
                raise Refused(frames.INVALID, "MCP frame refused: it is compressed, or asks for a WebSocket")
            if not _SESSION.fullmatch(self._session):
                raise Refused(frames.INVALID, "MCP frame refused: its Mcp-Session-Id is not one word of ASCII")
            if data := await self._whole_request(MAX_CLIENT_BYTES):
                self._carry(frames.from_client(data))
            else:
                self._length = 0
        except Refused as refused:
            raise self._refuse_frame(refused) from None
        if self._conversation.needs_list(self._message):
            await self._conversation.list_tools(self._message, lambda message: self._ask_own(message, connect))

    def _carry(self, message: Message) -> None:
        """Servers and their proxies may route by these headers, so they must say what the body does."""
        self._message, self._in_hand, request = message, encode(message), self._plain
        self._length, method = len(self._in_hand), message.get("method", "")
        item = frames.params_of(message)[frames.ITEMS[method][0]] if method in frames.ITEMS else ""
        for name, value in ((b"mcp-method", method), (b"mcp-name", item)):
            if request.remove(name) and value:
                request.headers.append((name, _header_value(value)))
        request.remove(b"content-type")
        request.headers.append((b"Content-Type", b"application/json"))

    async def _ask_own(self, message: Message, connect: Callable[[], Awaitable[Upstream]]) -> None:
        like = self._plain
        headers = [pair for pair in like.headers if not pair[0].lower().startswith(b"mcp-param-")]
        request = Outgoing(like.method, like.origin, like.path, like.query, headers)
        own = RemoteExchange(
            self._gateway, self._gate, self._client, self._head, request, self._is_secure, self._guard, self._remote
        )
        own._conversation, own._is_own = self._conversation, True
        own._carry(message)
        upstream, is_kept = None, False
        try:
            is_kept = await own.run(upstream := await connect())
        except _Diverted:
            raise
        except Refusal as refusal:
            raise Refused(FAILED, refusal.text) from None
        finally:
            own.close()
            if upstream and not is_kept:
                upstream.stream.close()

    def _resolve_mirrored(self) -> None:
        """A header that repeats an argument must go on agreeing with it."""
        arguments = frames.params_of(self._message).get("arguments")
        headers = self._plain.headers if self._guard and arguments else []
        for index, (name, value) in enumerate(headers):
            if self._guard and name.lower().startswith(b"mcp-param-"):
                real = self._guard.resolver().text(value)
                if real != value and encode(real.decode(errors="replace"))[1:-1] in self._in_hand:
                    headers[index] = name, _header_value(real.decode(errors="replace"))

    async def _admit(self) -> bool:
        begun = None
        try:
            if self._guard and self._guard.resolver().has_any(self._in_hand):
                self._require_private()
        except Unprotectable as error:
            raise self._unprotectable(False, error) from None
        if self._message:
            try:
                data = await awaited(begun := begin(self._conversation.from_client(self._message)))
            except Refused as refused:
                raise _RpcRefusal(403, refused) from None
            self._id = self._message.get("id") if "method" in self._message else None
            if data != self._in_hand:
                self._carry(decode(data))
                self._resolve_mirrored()
            await self._gate.durable()
        return isinstance(begun, Waiting)

    async def run(self, upstream: Upstream) -> bool:
        why, id_ = "broke off its reply", self._message.get("id") if "method" in self._message else None
        exchange, pending = asyncio.ensure_future(super().run(upstream)), self._conversation.pending
        try:
            while not (await asyncio.wait([exchange], timeout=_TICK_SECONDS))[0]:
                if self._id is None:
                    continue
                if self._is_own and not pending.has(self._id):  # A server may keep the stream open after its reply.
                    return False
                if overdue := pending.overdue(self._id):
                    raise Refusal(504, f"the MCP server `{self._remote.name}` {(why := overdue)}")
                if self._client.ended:  # That is how a client cancels.
                    raise Dropped
            return exchange.result()
        except Refusal as refusal:
            if isinstance(refusal, _RpcRefusal | _Diverted) or id_ is None or self.is_replying:
                raise
            refused = Refused(DENIED if refusal.status == 403 else FAILED, refusal.text, id_)
            raise _RpcRefusal(refusal.status, refused, *refusal.headers) from None
        finally:
            exchange.cancel()
            await asyncio.wait([exchange])
            if (error := self._give_up(why)) and self._is_between_events and not self._client.ended:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LAST_WORDS_SECONDS):
                        await self._write(self._framed(b"data: %b\n\n" % error, True))

    def _give_up(self, why: str) -> bytes | None:
        return None if self._id is None else self._conversation.give_up(self._id, why)

    async def _write(self, data: bytes) -> None:
        await self._gate.durable()
        if not self._is_own:
            self.is_replying, self._is_between_events = True, False
            await self._client.write(data)
            self._is_between_events = True

    async def _relay(self, upstream: Upstream, reply: Head, length: int) -> bool:
        is_stream = reply.by_name.get(b"content-type", b"").lower().startswith(b"text/event-stream") and length != 0
        if not (self._message or is_stream):
            return await super()._relay(upstream, reply, length)
        scrubber, headers = self._scrubber(reply, False), reply.end_to_end(MARKER, b"content-encoding")
        is_kept = self._is_kept(reply, length)
        replies, data = self._guard and Replies(self._gate, self._guard, scrubber), b""
        try:
            headers = await replies.headers(headers) if replies else headers
            if self._is_own and reply.status in _DIVERTING:
                kept = [pair for pair in headers if pair[0].lower() in (b"location", b"www-authenticate")]
                kept = [(name, scrubber.whole(value) if scrubber else value) for name, value in kept]
                raise _Diverted(reply.status, f"the MCP server `{self._remote.name}` answered {reply.status}", *kept)
            pieces = _pieces(Body(upstream.stream, length), Inflater(reply.tokens(b"content-encoding")), scrubber)
            if not is_stream:
                wire.require_within(length, MAX_SERVER_BYTES)
                given = await _whole(pieces, MAX_SERVER_BYTES, self._hold_reply)
                data = await self._answer(given, reply.status) or (
                    await replies.rewritten(replies.body(reply), given, True) if replies else given
                )
            headers += self._framing(reply, None if is_stream else len(data))
            headers += [] if is_kept else [(b"Connection", b"close")]
            await self._write(self._reply_start(reply, headers, scrubber) + data)
            if is_stream:
                await self._relay_events(pieces)
        except Unprotectable as error:
            unread = Refusal(403, f"response blocked by egress control: the policy cannot read it, since {error}")
            raise (self._unprotectable(True, error) if replies else unread) from None
        except (OSError, Malformed) as error:
            raise self._failure(error) from None
        return is_kept

    async def _answer(self, data: bytes, status: int) -> bytes | None:
        """None for an error of HTTP's own, such as a 404 for a lapsed session, which is the client's to handle."""
        message = frames.from_server(data)
        answer = await self._passed(data) if message or (status < 300 and self._id is not None) else None
        error = self._give_up(f"answered {status} with no reply to the request")
        if 300 <= status < 500 and self._id is not None:  # It was turned away, so it may be sent again.
            self._conversation.pending.free(self._id)
        is_error = "error" in message if message else status >= 300 or not data.lstrip().startswith((b"{", b"["))
        is_stray = not (is_error or answer or self._is_own)
        if is_stray or (status < 300 and error):
            raise Refusal(
                502, f"the MCP server `{self._remote.name}` sent something other than a reply that is awaited"
            )
        return answer

    async def _passed(self, data: bytes) -> bytes | None:
        return await awaited(begin(self._conversation.from_server(data)))

    async def _pass_events(self, events: Iterator[tuple[bytes, bytes]]) -> bool:
        """Whether any had an id."""
        had_id = False
        for fields, data in events:
            passed = await self._passed(data) if data.strip() and is_message(fields) else None
            fields = b"".join(_HARMLESS_FIELD.findall(fields)) if self._guard else fields
            line = b"data: %b\n" % passed.replace(b"\n", b" ") if passed else b""
            if _EVENT_ID.search(fields):  # Some clients note an id only if it has data, however empty.
                had_id, line = True, line if data else b"data: \n"
            await self._write(self._framed((fields + line or b":\n") + b"\n", False))
            await asyncio.sleep(0)
        return had_id

    async def _relay_events(self, pieces: AsyncIterator[bytes]) -> None:
        reader, can_resume = EventReader(MAX_SERVER_BYTES), False
        async for piece in pieces:
            self._hold_reply(reader.held + len(piece))
            can_resume |= await self._pass_events(reader.feed(piece))
            self._hold_reply(reader.held)
        if can_resume and self._session and self._id is not None and not self._is_own:
            _expire(self._conversation, self._id)  # The client asks for the rest, by `Last-Event-ID`.
            self._id = None
        error = self._give_up("ended its stream with no reply")
        await self._write(self._framed(b"data: %b\n\n" % error if error else b"", True))
