"""One request and its reply. `enforcer.gateway.filters` lists the steps, and the hooks between them.

No byte of the request leaves before it is allowed, and the outcome is recorded before the client sees any of the reply.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress

from enforcer.base.memory import Reservation
from enforcer.decision.service import Grant
from enforcer.gateway import websocket
from enforcer.gateway.credentials import Outgoing, spellings
from enforcer.gateway.filters import Connect, Filter
from enforcer.gateway.gate import REQUEST, Gate
from enforcer.gateway.reply import Reply, is_bodiless
from enforcer.gateway.scrubber import Scrubber
from enforcer.gateway.shared import Gateway
from enforcer.gateway.spool import Spool
from enforcer.gateway.upstream import Upstream, cause
from enforcer.http import wire
from enforcer.http.refusals import Blocked, Malformed, Refusal
from enforcer.http.stream import Stream
from enforcer.http.wire import CHUNKED, UNTIL_CLOSED, Body, Head
from ingest.inputs import Inputs, http_inputs

CREDENTIAL_GATE = "enforcement:credential"

_SMALL_BYTES = 64 << 10
"""A request's body up to this size is read before the request is decided."""
_WITH_BODY = ("POST", "PUT", "PATCH")


class Dropped(Exception):
    """The client's connection must just be closed: it is past being told, or will then try again by itself."""


class Exchange:
    """Its owner calls `receive`, `run` and `close`. The other public members are for its filters."""

    def __init__(
        self,
        gateway: Gateway,
        gate: Gate,
        client: Stream,
        head: Head,
        request: Outgoing,
        *,
        is_secure: bool,
        filters_for: Callable[["Exchange"], list[Filter]],
    ) -> None:
        self.gateway, self.gate, self.client, self.is_secure = gateway, gate, client, is_secure
        self.head = head
        """As the client sent it."""
        self.request = request
        """It never holds a credential. That goes into a copy."""
        self.length = head.framing(0)
        self.content = b""
        """The request's body, if it is in memory. Otherwise it is spooled or streamed."""
        self.is_websocket = b"upgrade" in head.by_name and websocket.is_asked_for(head)
        self._body = Body(client, self.length, is_request=True)
        self._expects_continue = head.tokens(b"expect") == [b"100-continue"] and head.version == "1.1"
        self._needs_digest = False
        self._spool: Spool | None = None
        self._reservations: list[Reservation] = []
        self._hidden: frozenset[bytes] = frozenset()
        self._grants: list[Grant] = []
        self._reviewed_at = 0
        self._sent = -1
        """How much of the body has been passed on, once the head has."""
        self._is_delivered = False
        """Until it is, the host would take the next request for more of this one's body."""
        self._upload: asyncio.Task[None] | None = None
        self._reply: Reply | None = None
        self._filters_for = filters_for
        self.filters = filters_for(self)

    async def receive(self, connect: Connect) -> None:
        """Take in the body, unless it can be streamed."""
        for filter_ in self.filters:
            await filter_.on_request(connect)
        if self._body.is_over:
            return
        if 0 < self.length <= _SMALL_BYTES:
            await self._send_continue()
            self.content = await self._body.whole()
        elif self.length == CHUNKED or self._needs_digest:
            wire.require_within(self.length, self.gateway.spools.limit)
            await self._send_continue()
            self._spool = Spool(self.gateway.spools, is_hashed=self._needs_digest)
            await self._spool.fill(self._body)
            self.length = self._spool.size

    def run(self, upstream: Upstream) -> Awaitable[bool]:
        """Decide, send and relay. Gives whether both connections can be used again."""
        steps: Awaitable[bool] = self._steps(upstream)
        for filter_ in reversed(self.filters):
            steps = filter_.around(steps)
        return steps

    def close(self) -> None:
        self.filters = []  # They refer to this, and a cycle would keep the body in memory.
        for reservation in self._reservations:
            reservation.close()
        if self._spool:
            self._spool.close()

    @property
    def is_replying(self) -> bool:
        return self._reply is not None and self._reply.has_begun

    def sibling(self, request: Outgoing) -> "Exchange":
        """For a request that a filter makes on this client's behalf."""
        shared = self.gateway, self.gate, self.client, self.head
        return Exchange(*shared, request, is_secure=self.is_secure, filters_for=self._filters_for)

    def reserve(self) -> Callable[[int], None]:
        """A function to tell how many bytes of one body are in memory now. It refuses what is over the budget."""
        budget = self.gateway.budget
        self._reservations.append(reservation := Reservation(budget))

        def resize(size: int) -> None:
            if not reservation.resize(size):
                raise Refusal(503, budget.why_full())

        return resize

    async def read_whole(self, limit: int, reserve: Callable[[int], None]) -> None:
        """Read the request's body into `content`."""
        wire.require_within(self.length, limit)
        await self._send_continue()
        self.rewrite(self.request, await self._body.whole(limit, reserve))

    def rewrite(self, request: Outgoing, content: bytes) -> None:
        """Only for a request whose body is in memory."""
        self.request, self.content, self.length = request, content, len(content)

    def require_digest(self) -> None:
        """Have the body read before it is sent, however long it is, so that `digest` can be called."""
        self._needs_digest = True

    def digest(self) -> str:
        """The SHA-256 of the request's body."""
        return (self._spool.hash if self._spool and self._spool.hash else hashlib.sha256(self.content)).hexdigest()

    def hide(self, secrets: list[str]) -> None:
        """Have these scrubbed from the reply, and from the text of any failure of the host's."""
        self._hidden = self._hidden.union(*map(spellings, secrets))

    def inputs(self) -> Inputs:
        """Those of `http:request`."""
        request = self.request
        return http_inputs(
            host=request.origin.host,
            port=request.origin.port,
            method=request.method,
            path=request.path,
            body_bytes=self.length,
            intercepted=self.is_secure,
        )

    def detail(self) -> str:
        """What the event leaves out, for an approver."""
        request = self.request
        lines = [request.method.encode() + b" " + request.path.encode() + request.query]
        lines += map(b": ".join, request.headers)
        body = self._spool.peek(_SMALL_BYTES) if self._spool else self.content
        if unread := self.length - len(body):
            lines.insert(0, b"(%d bytes of the body are streamed, and cannot be shown)" % unread)
        return b"\n".join([*lines, b"", body]).decode(errors="backslashreplace")

    async def _steps(self, upstream: Upstream) -> bool:
        gate, inputs = self.gate, self.inputs()
        may_change = gate.service.may_wait or any(filter_.may_rewrite for filter_ in self.filters)
        request = self._prepared(upstream, inputs)
        gate.review(upstream.grants)
        is_streamed = self.length > len(self.content)
        lasts = is_streamed or self.is_websocket or not upstream.is_used or bool(gate.synced) or may_change
        grant = await gate.ask(REQUEST, inputs, lasts, self.detail)
        self._grants = [*upstream.grants, grant]
        self._reviewed_at = 0 if gate.synced or may_change else gate.point.time
        failure = "the client went away"
        try:
            has_waited = grant.has_waited
            for filter_ in self.filters:
                has_waited |= await filter_.on_allowed()
            if has_waited:
                self._review()
                await upstream.renew()
            if may_change:  # A signature goes stale, and covers the body.
                request = self._prepared(upstream, inputs)
            head = await self._send(request, upstream, is_streamed)
            length = self._reply_length(head)
            gate.end(grant, {"status": head.status} | ({"reply_bytes": length} if length >= 0 else {}))
            await gate.durable()
            if head.status == 407 and upstream.proxy:  # The client would take it for the gateway's own.
                raise Refusal(502, "the operator's proxy failed: it answered 407")
            return await self._relay(head, length, upstream.stream)
        except Refusal as refusal:
            failure = refusal.text
            raise
        finally:
            # With no reply, what has been sent has still been sent.
            with suppress(Refusal):
                gate.end(grant, None, failure if self._sent < 0 else None, self._sent)
            if self._upload and not self._upload.done():
                self._upload.cancel()
                await asyncio.wait([self._upload])

    def _prepared(self, upstream: Upstream, inputs: Inputs) -> Outgoing:
        request = self.request.copy()
        try:
            for filter_ in self.filters:
                filter_.on_send(request, upstream)
        except Blocked as error:
            raise self.gate.refuse(REQUEST, inputs, str(error), CREDENTIAL_GATE) from None
        return request

    def _review(self) -> None:
        point = self.gate.point
        if point.has_moved_on(self._reviewed_at) or point.clock_has_moved_on():
            self.gate.review(self._grants)
            self._reviewed_at = point.time

    async def _send_continue(self) -> None:
        if self._expects_continue:
            self._expects_continue = False
            await self.client.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _head_bytes(self, request: Outgoing, upstream: Upstream) -> bytes:
        target, headers = request.path.encode() + request.query, [*request.headers]
        if self.is_websocket:
            headers += wire.WEBSOCKET_UPGRADE
        if upstream.proxy:
            target = b"http://" + request.origin.host_and_port(80).encode() + target.removeprefix(b"*")
            headers += upstream.proxy.headers
        if self.length or request.method in _WITH_BODY or b"content-length" in self.head.by_name:
            headers.append((b"Content-Length", b"%d" % self.length))
        return wire.head_bytes(b"%b %b HTTP/1.1" % (request.method.encode(), target), headers)

    async def _send(self, request: Outgoing, upstream: Upstream, is_streamed: bool) -> Head:
        """Returns the head of the reply. A streamed body may still be going out."""
        server, was_used = upstream.stream, upstream.use()
        try:
            if self.is_secure and not server.is_secure:
                await server.secure(self.gateway.connector.network.trust, request.origin.host)
            if not was_used or not self._reviewed_at:
                self._review()
            self._sent = len(self.content)
            await server.write(self._head_bytes(request, upstream) + self.content)
            self._is_delivered = not is_streamed
            if is_streamed:
                await self._send_continue()
                self._upload = asyncio.create_task(self._send_body(server))
            reply = await wire.read_reply(server)
        except (OSError, Malformed) as error:
            self._raise_if_upload_failed()
            if was_used and isinstance(error, OSError):
                raise Dropped from None
            raise self._failure(error) from None
        self._raise_if_upload_failed()
        if reply is None:  # As a kept connection may at any time. The client knows whether it can safely ask again.
            raise Dropped if was_used else self._failure(OSError("it closed the connection without a reply"))
        if reply.status == 101 and not (self.is_websocket and reply.tokens(b"upgrade") == [b"websocket"]):
            raise self._failure(OSError("it switched to a protocol that was not asked for"))
        return reply

    async def _send_body(self, server: Stream) -> None:
        try:
            while data := await (self._spool or self._body).read():
                self._review()
                self._sent += len(data)
                try:
                    await server.write(data)
                except TimeoutError:
                    raise Refusal(504, f"{self.request.origin.host_and_port()} has stopped taking the body") from None
                except OSError:  # It may have answered early, and that answer is still to be read.
                    return
                self._is_delivered = self._sent == self.length
        except (Refusal, Malformed, OSError):
            server.abort()
            raise

    def _raise_if_upload_failed(self) -> None:
        if self._upload and self._upload.done():
            self._upload.result()

    def _failure(self, error: BaseException) -> Refusal:
        text = f"{self.request.origin.host_and_port()} failed: {cause(error)}".encode(errors="replace")
        return Refusal(502, (Scrubber(self._hidden).whole(text) if self._hidden else text).decode(errors="replace"))

    def _reply_length(self, reply: Head) -> int:
        try:
            return 0 if is_bodiless(self.head, reply) else reply.framing(UNTIL_CLOSED)
        except Malformed as error:
            raise self._failure(error) from None

    async def _relay(self, head: Head, length: int, server: Stream) -> bool:
        for filter_ in self.filters:
            filter_.on_reply(head)
        scrubber = Scrubber(self._hidden) if self._hidden else None
        reply = self._reply = Reply(self.head, head, length, server, self.client, scrubber)
        if not self._is_delivered:
            reply.close_afterwards()
        try:
            for filter_ in self.filters:
                if await filter_.relay(reply):
                    return reply.keeps_alive
            await reply.pass_on()
        except (OSError, Malformed) as error:
            self._raise_if_upload_failed()
            raise self._failure(error) from None
        if head.status == 101:
            await websocket.relay(self.client, server, self._review, scrubber)
            return False
        return reply.keeps_alive
