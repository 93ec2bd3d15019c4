"""Exchanges with a host that `[protect]` names: tokens are resolved in the request, and made in the reply.

The request is decided, logged and shown to an approver as the client sent it. No piece of the reply is passed on before
its kinds are in the log.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import responses

from msgspec import structs

from enforcer.base.memory import Reservation
from enforcer.gateway.credentials import Outgoing
from enforcer.gateway.exchange import Exchange, Gateway
from enforcer.gateway.gate import Gate
from enforcer.gateway.scrubbing import Scrubber
from enforcer.gateway.upstream import Upstream
from enforcer.http import wire
from enforcer.http.refusals import MARKER, Malformed, Refusal
from enforcer.http.stream import Stream
from enforcer.http.wire import Body, Head, Headers
from enforcer.tokenise import GATE, Unprotectable
from enforcer.tokenise.bodies import PIECE_BYTES, Inflater, TokenisedBody
from enforcer.tokenise.guards import Guard
from enforcer.tokenise.resolver import Resolver

MAX_REQUEST_BYTES = 16 << 20

_GATHERED_BYTES, _QUICK_BYTES = 1 << 20, 16 << 10
_OF_THE_BODY = (b"content-encoding", b"content-md5", b"digest", b"content-digest", b"repr-digest")
_AS_THEY_ARE = (b"host", b"content-type", b"date", b"mcp-session-id", b"mcp-protocol-version")
_WORKER = ThreadPoolExecutor(1)
"""For long work, so that decisions go on. More threads would be no faster, and each would keep a heap of its own."""


class Replies:
    """The tokenising of one reply."""

    def __init__(self, gate: Gate, guard: Guard, scrubber: Scrubber | None) -> None:
        self._gate, self._guard, self._scrubber = gate, guard, scrubber
        self._tokeniser = guard.tokeniser()

    async def _record(self) -> None:
        await self._gate.admit(self._guard.tokenising(self._tokeniser))

    async def headers(self, headers: Headers) -> Headers:
        kept = [pair for pair in headers if pair[0].lower() in _AS_THEY_ARE]
        others = [pair for pair in headers if pair[0].lower() not in _AS_THEY_ARE + _OF_THE_BODY]
        values = [self._scrubber.whole(value) if self._scrubber else value for _, value in others]
        values = self._tokeniser.rewrite(values)
        await self._record()
        return kept + [(name, value) for (name, _), value in zip(others, values, strict=True)]

    async def rewritten(self, body: TokenisedBody, data: bytes, is_last: bool) -> bytes:
        work = partial(body.feed, data, is_last)
        data = work() if body.held + len(data) <= _QUICK_BYTES else await asyncio.wrap_future(_WORKER.submit(work))
        await self._record()
        return data

    def body(self, reply: Head) -> TokenisedBody:
        return TokenisedBody(self._tokeniser, reply.by_name.get(b"content-type", b""))

    async def pieces(
        self, source: Body, reply: Head, length: int, hold: Callable[[int], None]
    ) -> AsyncGenerator[tuple[bytes, bool]]:
        """Each with whether it is the last. Only that, and the first of a stream of events, can be empty.

        A body of known length is not live, so more of it is taken at once, and searched as one.
        """
        body, inflater, scrubber = self.body(reply), Inflater(reply.tokens(b"content-encoding")), self._scrubber
        least, gathered = _GATHERED_BYTES if length > 0 and not body.is_events else 0, bytearray()
        if body.is_events:
            yield b"", False
        while not source.is_over:
            for piece in inflater.feed(await source.read(), source.is_over):
                gathered += scrubber.feed(piece) if scrubber else piece
                hold(body.held + len(gathered))
                if len(gathered) > least:
                    data, gathered = await self.rewritten(body, bytes(gathered), False), bytearray()
                    least = min(least, PIECE_BYTES)
                    if data:
                        yield data, False
                    del data  # A stream may now be idle for long.
                    hold(body.held)
        yield await self.rewritten(body, bytes(gathered) + (scrubber.rest() if scrubber else b""), True), True


def _inflated(data: bytes, codings: list[bytes]) -> bytes:
    whole = bytearray()
    for piece in Inflater(codings).feed(data, True):
        whole += piece
        if len(whole) > MAX_REQUEST_BYTES:
            raise Unprotectable(f"its body is over the limit of {MAX_REQUEST_BYTES:,} bytes")
    return bytes(whole)


class ProtectedExchange(Exchange):
    """With no `guard`, it is a plain exchange."""

    may_rewrite = True

    def __init__(
        self,
        gateway: Gateway,
        gate: Gate,
        client: Stream,
        head: Head,
        request: Outgoing,
        is_secure: bool,
        guard: Guard | None,
    ) -> None:
        super().__init__(gateway, gate, client, head, request, is_secure)
        self._guard = guard
        self._request_share, self._reply_share = Reservation(gateway.room), Reservation(gateway.room)
        if guard:  # A part of a body may hold a part of a value, which nothing would recognise.
            for name in (b"accept-encoding", b"range", b"if-range", b"x-ms-range"):
                request.remove(name)
            request.headers.append((b"Accept-Encoding", b"identity"))

    def _hold(self, share: Reservation, size: int) -> None:
        if not share.resize(size):
            raise Refusal(503, self._gateway.room.why_full())

    def _hold_reply(self, size: int) -> None:
        self._hold(self._reply_share, size)

    async def _whole_request(self, limit: int) -> bytes:
        wire.require_within(self._length, limit)
        await self._invite()
        return await self._body.whole(limit, partial(self._hold, self._request_share))

    def close(self) -> None:
        self._request_share.close()
        self._reply_share.close()
        super().close()

    def _unprotectable(self, is_reply: bool, error: Unprotectable) -> Refusal:
        assert self._guard
        effect, why = self._guard.refusal(is_reply, error)
        return self._gate.refuse(effect.action, effect.input, why, GATE)

    async def receive(self, connect: Callable[[], Awaitable[Upstream]]) -> None:
        if self._is_websocket:
            raise self._unprotectable(True, Unprotectable("it would be a WebSocket"))
        if not (self._guard and self._guard.resolves and self._length):
            return await super().receive(connect)
        self._in_hand = await self._whole_request(MAX_REQUEST_BYTES)
        self._length = len(self._in_hand)
        return None

    def _resolved(self, resolver: Resolver) -> tuple[Outgoing, bytes]:
        plain, head = self._plain, self._head
        path, mark, query = resolver.url(plain.path.encode() + plain.query).partition(b"?")
        headers = [(n, value if n.lower() in _AS_THEY_ARE else resolver.header(value)) for n, value in plain.headers]
        request = structs.replace(plain, path=path.decode(), query=mark + query, headers=headers)
        given = _inflated(self._in_hand, head.tokens(b"content-encoding")) if self._in_hand else b""
        if (body := resolver.body(given, head.by_name.get(b"content-type", b""))) == given:
            return request, self._in_hand
        for name in _OF_THE_BODY:
            request.remove(name)
        if resolver.content_type:
            request.remove(b"content-type")
            request.headers.append((b"Content-Type", resolver.content_type))
        return request, body

    def _require_private(self) -> None:
        if not (self._is_secure or (self._guard and self._guard.names_port)):
            raise Unprotectable("values go over plain HTTP only to a destination that is listed with its port")

    async def _admit(self) -> bool:
        if not (self._guard and self._guard.resolves):
            return False
        work = partial(self._resolved, resolver := self._guard.resolver())
        try:
            is_quick = self._length <= _QUICK_BYTES and b"content-encoding" not in self._head.by_name
            request, body = work() if is_quick else await asyncio.wrap_future(_WORKER.submit(work))
            if resolver.used:
                self._require_private()
            effects = self._guard.resolving(resolver)
        except Unprotectable as error:
            raise self._unprotectable(False, error) from None
        self._hold(self._request_share, max(len(body), self._length))  # It may have been inflated.
        has_waited = await self._gate.admit(effects, partial(self._detail, self._plain))
        if effects:
            self._plain, self._in_hand, self._length = request, body, len(body)
        return has_waited or not is_quick

    async def _relay(self, upstream: Upstream, reply: Head, length: int) -> bool:
        if self._guard is None:
            return await super()._relay(upstream, reply, length)
        is_kept = self._is_kept(reply, length)
        replies = Replies(self._gate, self._guard, scrubber := self._scrubber(reply, False))
        pieces = replies.pieces(Body(upstream.stream, length), reply, length, self._hold_reply)
        try:
            if reply.status == 206:
                raise Unprotectable("it is only a part of the content")
            data, is_whole = await anext(pieces) if length else (b"", True)
            headers = await replies.headers(reply.end_to_end(MARKER))
            headers += self._framing(reply, len(data) if is_whole else None)
            head = self._reply_start(reply, headers + [(b"Connection", b"close")] * (not is_kept), scrubber)
            self.is_replying = True
            await self._client.write(head + (data if is_whole else self._framed(data, False)))
            while not is_whole:
                del data  # It no longer has a share of the room.
                data, is_whole = await anext(pieces)
                await self._client.write(self._framed(data, is_whole))
        except Unprotectable as error:
            raise self._unprotectable(True, error) from None
        except (OSError, Malformed) as error:
            self._raise_uploads_failure()
            raise self._failure(error) from None
        finally:
            await pieces.aclose()
        return is_kept

    def _reply_start(self, reply: Head, headers: Headers, scrubber: Scrubber | None) -> bytes:
        """Some servers put an error's text in the status line."""
        phrase = responses.get(reply.status, "").encode() if self._guard else reply.phrase
        head = wire.head_bytes(b"HTTP/1.1 %d %b" % (reply.status, phrase), headers)
        return scrubber.whole(head) if scrubber else head
