"""For a host that `[protect]` names: tokens are resolved in the request, and made in the reply.

The request is decided, logged and shown to an approver as the client sent it. A reply is decompressed, then scrubbed,
then tokenised, so no secret enters the token table. No piece of it is passed on before its kinds are in the log.
"""

import itertools
from collections.abc import AsyncGenerator, Callable
from http.client import responses
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct, structs

from enforcer.decision.event_loop import awaited, completed
from enforcer.decision.holds import Resumable, begin, was_long
from enforcer.gateway.exchange import Exchange
from enforcer.gateway.filters import Connect, Filter
from enforcer.gateway.gate import Gate
from enforcer.gateway.reply import Reply
from enforcer.http.refusals import Refusal
from enforcer.http.wire import Headers
from enforcer.tokenise import GATE, Unprotectable
from enforcer.tokenise.compression import PIECE_BYTES, Inflater
from enforcer.tokenise.worker import Protected, may_hold_token
from ingest.tools.call import Effect

if TYPE_CHECKING:
    from enforcer.tokenise.guards import Guard

MAX_REQUEST_BYTES = 16 << 20

_GATHERED_BYTES = 1 << 20
_BODY_HEADERS = (b"content-encoding", b"content-md5", b"digest", b"content-digest", b"repr-digest")
"""They are wrong once the body has changed."""
_UNTOUCHED_HEADERS = (b"host", b"content-type", b"date", b"mcp-session-id", b"mcp-protocol-version")
_body_numbers = itertools.count()

_Piece: TypeAlias = tuple[bytes, int, list[Effect]]
"""What may be passed on once the effects are allowed, and how many bytes are held back."""


# The functions that take a guard run in the token worker.


def _tokenise_values(guard: "Guard", values: list[bytes]) -> tuple[list[bytes], list[Effect]]:
    return (tokeniser := guard.tokeniser()).rewrite(values), guard.tokenise_effects(tokeniser)


def _tokenise_piece(guard: "Guard", number: int, content_type: bytes | None, data: bytes, is_last: bool) -> _Piece:
    data = (body := guard.body(number, content_type)).feed(data, is_last)
    if is_last:
        _forget(guard, number)
    return data, body.held, guard.tokenise_effects(body.tokeniser)


def _forget(guard: "Guard", number: int) -> None:
    guard.bodies.pop(number, None)


class _Parts(Struct):
    """Of a request: where its tokens may stand."""

    url: bytes
    headers: Headers
    body: bytes | None
    """None once it has been found to have no token."""
    content_type: bytes | None


def _resolve(guard: "Guard", given: _Parts, codings: list[bytes]) -> tuple[_Parts, list[Effect]]:
    resolver = guard.resolver()
    url = resolver.url(given.url)
    headers = [
        (name, value if name.lower() in _UNTOUCHED_HEADERS else resolver.header(value)) for name, value in given.headers
    ]
    inflated = _inflated(given.body, codings) if given.body else b""
    body = resolver.body(inflated, given.content_type or b"")
    resolved = _Parts(url, headers, None if body == inflated else body, resolver.content_type)
    return resolved, guard.resolve_effects(resolver)


def _inflated(data: bytes, codings: list[bytes]) -> bytes:
    whole = bytearray()
    for piece in Inflater(codings).feed(data, is_last=True):
        whole += piece
        if len(whole) > MAX_REQUEST_BYTES:
            raise Unprotectable(f"its body is over the limit of {MAX_REQUEST_BYTES:,} bytes")
    return bytes(whole)


class TokenisedReply:
    def __init__(self, gate: Gate, protected: Protected, reply: Reply) -> None:
        self._gate, self._protected, self._reply = gate, protected, reply
        self._content_type = reply.head.by_name.get(b"content-type", b"")
        self._number, self._held, self._is_open = next(_body_numbers), 0, False
        self.phrase = responses.get(reply.head.status, "").encode()
        """The standard one, since some servers put an error's text in the status line."""

    async def headers(self, headers: Headers) -> Headers:
        kept = [pair for pair in headers if pair[0].lower() in _UNTOUCHED_HEADERS]
        others = [pair for pair in headers if pair[0].lower() not in _UNTOUCHED_HEADERS + _BODY_HEADERS]
        if not others:
            return kept
        scrubbed = [self._reply.scrubbed(value) for _, value in others]
        values, effects = await completed(self._protected.run(_tokenise_values, scrubbed))
        await self._gate.admit(effects)
        return kept + [(name, value) for (name, _), value in zip(others, values, strict=True)]

    async def whole(self, scrubbed: bytes) -> bytes:
        """For a body that has been read already."""
        return await self._rewritten(scrubbed, is_last=True)

    async def pieces(self, reserve: Callable[[int], None]) -> AsyncGenerator[tuple[bytes, bool]]:
        """Each with whether it is the last. Only that, and the first of a stream of events, can be empty.

        A body of known length is not live, so more of it is taken at once, and searched as one.
        """
        reply, source, scrubber = self._reply, self._reply.body, self._reply.scrubber
        is_events = self._content_type.partition(b";")[0].strip().lower() == b"text/event-stream"
        least, gathered = _GATHERED_BYTES if reply.length > 0 and not is_events else 0, bytearray()
        try:
            inflater = Inflater(reply.head.tokens(b"content-encoding"))
            if reply.length < 0 or is_events:  # A type that cannot be read is refused before anything is awaited.
                await self._rewritten(b"", is_last=False)
            if is_events:
                yield b"", False
            while not source.is_over:
                for piece in inflater.feed(await source.read(), source.is_over):
                    gathered += scrubber.feed(piece) if scrubber else piece
                    reserve(self._held + len(gathered))
                    if len(gathered) > least:
                        data, gathered = await self._rewritten(bytes(gathered), is_last=False), bytearray()
                        least = min(least, PIECE_BYTES)
                        if data:
                            yield data, False
                        del data  # A stream may now be idle for long.
                        reserve(self._held)
            rest = scrubber.rest() if scrubber else b""
            yield await self._rewritten(bytes(gathered) + rest, is_last=True), True
        finally:
            if self._is_open:
                self._protected.submit(_forget, self._number)

    async def _rewritten(self, data: bytes, *, is_last: bool) -> bytes:
        content_type, self._is_open = None if self._is_open else self._content_type, True
        data, self._held, effects = await completed(self._piece(content_type, data, is_last))
        self._is_open = not is_last
        await self._gate.admit(effects)
        return data

    def _piece(self, content_type: bytes | None, data: bytes, is_last: bool) -> Resumable[_Piece]:
        try:
            return (yield from self._protected.run(_tokenise_piece, self._number, content_type, data, is_last))
        except Unprotectable:  # The client may have gone, and the body have been closed before the worker opened it.
            self._protected.submit(_forget, self._number)
            raise


class Tokenise(Filter):
    may_rewrite = True

    def __init__(self, exchange: Exchange, protected: Protected, *, is_mcp: bool) -> None:
        """An MCP server's requests are left alone here, since its conversation resolves the tokens in a message."""
        super().__init__(exchange)
        self.protected, self._resolves = protected, bool(protected.scope.resolves) and not is_mcp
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
        exchange, head = self.exchange, self.exchange.head
        url, codings = exchange.request.path.encode() + exchange.request.query, head.tokens(b"content-encoding")
        if not (codings or may_hold_token(url, exchange.content, *(value for _, value in exchange.request.headers))):
            return False
        given = _Parts(url, exchange.request.headers, exchange.content, head.by_name.get(b"content-type"))
        try:
            resolved, effects = await awaited(begun := begin(self.protected.run(_resolve, given, codings)))
            if effects:
                self.require_private()
        except Unprotectable as error:
            raise self.refusal(error, is_reply=False) from None
        self._reserve_request(max(len(resolved.body or b""), exchange.length))  # It may have been inflated.
        has_waited = await exchange.gate.admit(effects, exchange.detail)
        if effects:
            self._rewrite(resolved)
        return has_waited or was_long(begun)

    def _rewrite(self, resolved: _Parts) -> None:
        exchange, (path, mark, query) = self.exchange, resolved.url.partition(b"?")
        request = structs.replace(exchange.request, path=path.decode(), query=mark + query, headers=resolved.headers)
        if resolved.body is not None:
            for name in _BODY_HEADERS:
                request.remove(name)
            if resolved.content_type:
                request.set(b"Content-Type", resolved.content_type)
        exchange.rewrite(request, exchange.content if resolved.body is None else resolved.body)

    async def relay(self, reply: Reply) -> bool:
        tokenised = TokenisedReply(self.exchange.gate, self.protected, reply)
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
        effect, why = self.protected.scope.refusal(is_reply, error)
        return self.exchange.gate.refuse(effect.action, effect.input, why, GATE)

    @property
    def is_private(self) -> bool:
        return self.exchange.is_secure or self.protected.scope.names_port

    def require_private(self) -> None:
        if not self.is_private:
            raise Unprotectable("values go over plain HTTP only to a destination that is listed with its port")
