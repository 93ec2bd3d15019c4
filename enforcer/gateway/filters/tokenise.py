"""For a host that `[protect]` names: tokens are resolved in the request, and made in the reply.

The request is decided, logged and shown to an approver as the client sent it. A reply is decompressed, then scrubbed,
then tokenised, so no secret enters the token table. No piece of it is passed on before its kinds are in the log.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import responses

from msgspec import structs

from enforcer.gateway.credentials import Outgoing
from enforcer.gateway.exchange import Exchange
from enforcer.gateway.filters import Connect, Filter
from enforcer.gateway.gate import Gate
from enforcer.gateway.reply import Reply
from enforcer.http.refusals import Refusal
from enforcer.http.wire import Headers
from enforcer.tokenise import GATE, Unprotectable
from enforcer.tokenise.bodies import TokenisedBody
from enforcer.tokenise.compression import PIECE_BYTES, Inflater
from enforcer.tokenise.guards import Guard
from enforcer.tokenise.resolver import Resolver

MAX_REQUEST_BYTES = 16 << 20

_GATHERED_BYTES, _QUICK_BYTES = 1 << 20, 16 << 10
_BODY_HEADERS = (b"content-encoding", b"content-md5", b"digest", b"content-digest", b"repr-digest")
"""They are wrong once the body has changed."""
_UNTOUCHED_HEADERS = (b"host", b"content-type", b"date", b"mcp-session-id", b"mcp-protocol-version")
_WORKER = ThreadPoolExecutor(1)
"""For long work, so that decisions go on. More threads would be no faster, and each would keep a heap of its own."""


class TokenisedReply:
    def __init__(self, gate: Gate, guard: Guard, reply: Reply) -> None:
        self._gate, self._guard, self._reply = gate, guard, reply
        self._tokeniser = guard.tokeniser()
        self.phrase = responses.get(reply.head.status, "").encode()
        """The standard one, since some servers put an error's text in the status line."""

    async def headers(self, headers: Headers) -> Headers:
        kept = [pair for pair in headers if pair[0].lower() in _UNTOUCHED_HEADERS]
        others = [pair for pair in headers if pair[0].lower() not in _UNTOUCHED_HEADERS + _BODY_HEADERS]
        values = self._tokeniser.rewrite([self._reply.scrubbed(value) for _, value in others])
        await self._record()
        return kept + [(name, value) for (name, _), value in zip(others, values, strict=True)]

    async def whole(self, scrubbed: bytes) -> bytes:
        """For a body that has been read already."""
        return await self._rewritten(self._body(), scrubbed, is_last=True)

    async def pieces(self, reserve: Callable[[int], None]) -> AsyncGenerator[tuple[bytes, bool]]:
        """Each with whether it is the last. Only that, and the first of a stream of events, can be empty.

        A body of known length is not live, so more of it is taken at once, and searched as one.
        """
        reply, source, scrubber = self._reply, self._reply.body, self._reply.scrubber
        body, inflater = self._body(), Inflater(reply.head.tokens(b"content-encoding"))
        least, gathered = _GATHERED_BYTES if reply.length > 0 and not body.is_events else 0, bytearray()
        if body.is_events:
            yield b"", False
        while not source.is_over:
            for piece in inflater.feed(await source.read(), source.is_over):
                gathered += scrubber.feed(piece) if scrubber else piece
                reserve(body.held + len(gathered))
                if len(gathered) > least:
                    data, gathered = await self._rewritten(body, bytes(gathered), is_last=False), bytearray()
                    least = min(least, PIECE_BYTES)
                    if data:
                        yield data, False
                    del data  # A stream may now be idle for long.
                    reserve(body.held)
        rest = scrubber.rest() if scrubber else b""
        yield await self._rewritten(body, bytes(gathered) + rest, is_last=True), True

    def _body(self) -> TokenisedBody:
        return TokenisedBody(self._tokeniser, self._reply.head.by_name.get(b"content-type", b""))

    async def _rewritten(self, body: TokenisedBody, data: bytes, *, is_last: bool) -> bytes:
        work = partial(body.feed, data, is_last)
        data = work() if body.held + len(data) <= _QUICK_BYTES else await asyncio.wrap_future(_WORKER.submit(work))
        await self._record()
        return data

    async def _record(self) -> None:
        await self._gate.admit(self._guard.tokenise_effects(self._tokeniser))


def _inflated(data: bytes, codings: list[bytes]) -> bytes:
    whole = bytearray()
    for piece in Inflater(codings).feed(data, is_last=True):
        whole += piece
        if len(whole) > MAX_REQUEST_BYTES:
            raise Unprotectable(f"its body is over the limit of {MAX_REQUEST_BYTES:,} bytes")
    return bytes(whole)


class Tokenise(Filter):
    may_rewrite = True

    def __init__(self, exchange: Exchange, guard: Guard, *, is_mcp: bool) -> None:
        """An MCP server's requests are left alone here, since its conversation resolves the tokens in a message."""
        super().__init__(exchange)
        self.guard, self._resolves = guard, bool(guard.resolves) and not is_mcp
        self._reserve_request = exchange.reserve()
        # A part of a body may hold a part of a value, which nothing would recognise.
        for name in (b"range", b"if-range", b"x-ms-range"):
            exchange.request.remove(name)
        exchange.request.set(b"Accept-Encoding", b"identity")

    async def on_request(self, connect: Connect) -> None:
        if self.exchange.is_websocket:
            raise self.refusal(Unprotectable("it would be a WebSocket"), is_reply=True)
        if self._resolves and self.exchange.length:
            await self.exchange.read_whole(MAX_REQUEST_BYTES, self._reserve_request)

    async def on_allowed(self) -> bool:
        if not self._resolves:
            return False
        exchange, resolver = self.exchange, self.guard.resolver()
        work = partial(self._resolved, resolver)
        is_quick = exchange.length <= _QUICK_BYTES and b"content-encoding" not in exchange.head.by_name
        try:
            request, body = work() if is_quick else await asyncio.wrap_future(_WORKER.submit(work))
            if resolver.used:
                self.require_private()
            effects = self.guard.resolve_effects(resolver)
        except Unprotectable as error:
            raise self.refusal(error, is_reply=False) from None
        self._reserve_request(max(len(body), exchange.length))  # It may have been inflated.
        has_waited = await exchange.gate.admit(effects, exchange.detail)
        if effects:
            exchange.rewrite(request, body)
        return has_waited or not is_quick

    async def relay(self, reply: Reply) -> bool:
        tokenised = TokenisedReply(self.exchange.gate, self.guard, reply)
        pieces = tokenised.pieces(self.exchange.reserve())
        try:
            if reply.head.status == 206:
                raise Unprotectable("it is only a part of the content")
            data, is_last = await anext(pieces) if reply.length else (b"", True)
            head = reply.head_bytes(
                await tokenised.headers(reply.headers), len(data) if is_last else None, tokenised.phrase
            )
            await reply.write(head + (data if is_last else reply.framed(data, is_last=False)))
            while not is_last:
                del data  # The budget no longer counts it.
                data, is_last = await anext(pieces)
                await reply.write(reply.framed(data, is_last=is_last))
        except Unprotectable as error:
            raise self.refusal(error, is_reply=True) from None
        finally:
            await pieces.aclose()
        return True

    def refusal(self, error: Unprotectable, *, is_reply: bool) -> Refusal:
        """Logs it too."""
        effect, why = self.guard.refusal(is_reply, error)
        return self.exchange.gate.refuse(effect.action, effect.input, why, GATE)

    def require_private(self) -> None:
        if not (self.exchange.is_secure or self.guard.names_port):
            raise Unprotectable("values go over plain HTTP only to a destination that is listed with its port")

    def _resolved(self, resolver: Resolver) -> tuple[Outgoing, bytes]:
        given, head, content = self.exchange.request, self.exchange.head, self.exchange.content
        path, mark, query = resolver.url(given.path.encode() + given.query).partition(b"?")
        headers = [
            (name, value if name.lower() in _UNTOUCHED_HEADERS else resolver.header(value))
            for name, value in given.headers
        ]
        request = structs.replace(given, path=path.decode(), query=mark + query, headers=headers)
        inflated = _inflated(content, head.tokens(b"content-encoding")) if content else b""
        if (body := resolver.body(inflated, head.by_name.get(b"content-type", b""))) == inflated:
            return request, content
        for name in _BODY_HEADERS:
            request.remove(name)
        if resolver.content_type:
            request.set(b"Content-Type", resolver.content_type)
        return request, body
