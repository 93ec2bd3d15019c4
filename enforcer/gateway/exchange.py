"""One request and its reply. The outcome is recorded before the client sees any of the reply."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from msgspec import Struct, field, structs

from enforcer.base.memory import MemoryBudget
from enforcer.config.routes import Remote
from enforcer.gateway import websocket
from enforcer.gateway.authority import Authority
from enforcer.gateway.credentials import BLOCKED, Credential, Credentials, Outgoing, spellings
from enforcer.gateway.gate import REQUEST, Gate, Permit
from enforcer.gateway.network import Proxy
from enforcer.gateway.scrubbing import Scrubber
from enforcer.gateway.spool import Spool, Spools
from enforcer.gateway.upstream import Dialler, Upstream, cause
from enforcer.http import wire
from enforcer.http.refusals import MARKER, Blocked, Malformed, Refusal
from enforcer.http.stream import Stream
from enforcer.http.wire import CHUNKED, UNTIL_CLOSED, Body, Head

if TYPE_CHECKING:
    from enforcer.mcp.catalog import Catalog
    from enforcer.mcp.conversation import Conversation
    from enforcer.tokenise.guards import Protection

CREDENTIAL_GATE = "enforcement:credential"

_SMALL_REQUEST, _SMALL_REPLY = 64 << 10, 1 << 20
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_WITH_BODY = ("POST", "PUT", "PATCH")


class Gateway(Struct):
    """What all clients share."""

    authority: Authority
    credentials: Credentials
    dialler: Dialler
    spools: Spools
    say: Callable[[str], None]
    mcp_servers: tuple[Remote, ...] = ()
    protection: "Protection | None" = None
    mcp_sessions: "dict[object, tuple[Catalog, Conversation]]" = {}
    """The least recently used first."""
    mcp_ids: WeakValueDictionary[tuple[str, bytes], set[str]] = field(default_factory=WeakValueDictionary)
    """The ids that are taken in each session of each server, at whichever URL and by whichever client."""
    room: MemoryBudget = field(default_factory=MemoryBudget)
    """For what MCP and `[protect]` must have whole."""


class Dropped(Exception):
    """The client's connection must just be closed: it is past being told, or will then try again by itself."""


class Exchange:
    may_rewrite = False
    """Whether `_admit` may change `_plain` and the body."""

    def __init__(
        self, gateway: Gateway, gate: Gate, client: Stream, head: Head, request: Outgoing, is_secure: bool
    ) -> None:
        self._gateway, self._gate, self._client = gateway, gate, client
        self._head, self._request, self._is_secure = head, request, is_secure
        self._plain = request
        """As it is without its credential."""
        self._length = head.framing(0)
        self._body = Body(client, self._length, is_request=True)
        self._is_websocket = b"upgrade" in head.by_name and websocket.is_asked_for(head)
        self._waits = head.tokens(b"expect") == [b"100-continue"] and head.version == "1.1"
        self._secrets = gateway.credentials.echoable(request.origin)
        self._credential = gateway.credentials.for_request(request.origin, request.path)
        self._in_hand = b""
        self._spool: Spool | None = None
        self._sent = -1
        """How much of the body has been passed on, once the head has."""
        self._is_delivered = False
        """Until it is, the host would take the next request for more of this one's body."""
        self._reviewed = 0
        self._permits: list[Permit] = []
        self._upload: asyncio.Task[None] | None = None
        self.is_replying = False

    async def _invite(self) -> None:
        if self._waits:
            self._waits = False
            await self._client.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def receive(self, connect: Callable[[], Awaitable[Upstream]]) -> None:
        """Take in the body, unless it can be streamed. `connect` is for any request that must go before this one."""
        is_hashed = self._credential is not None and not isinstance(self._credential, Credential)
        if is_hashed:
            from enforcer.gateway.signing import unsigned_payload

            is_hashed = not unsigned_payload(self._request)
        if 0 < self._length <= _SMALL_REQUEST:
            await self._invite()
            self._in_hand = await self._body.whole()
        elif self._length == CHUNKED or (self._length and is_hashed):
            wire.require_within(self._length, self._gateway.spools.limit)
            await self._invite()
            self._spool = Spool(self._gateway.spools, is_hashed)
            await self._spool.fill(self._body)
            self._length = self._spool.size

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    def _attach_credential(self, relay: Proxy | None) -> None:
        request, credential = self._request, self._credential
        if relay:  # Its error pages may quote the request.
            self._secrets = self._secrets.union(*map(spellings, relay.secrets))
        if self._secrets or credential:  # A reply must be readable to be scrubbed.
            request.remove(b"accept-encoding")
            request.remove(b"sec-websocket-extensions")
            request.headers.append((b"Accept-Encoding", b"identity"))
        if credential is None:
            return None
        if not self._is_secure:
            raise Blocked("credential not permitted on a plaintext request: use https://")
        if request.method in ("TRACE", "TRACK"):
            raise Blocked(f"{BLOCKED}: {request.method} would echo the credential")
        if isinstance(credential, Credential):
            return credential.attach(request)
        from enforcer.gateway.signing import unsigned_payload

        hashed = self._spool.hash if self._spool and self._spool.hash else hashlib.sha256(self._in_hand)
        return credential.sign(request, unsigned_payload(request) or hashed.hexdigest())

    def _review(self) -> None:
        point = self._gate.point
        if point.time != self._reviewed or point.clock_has_moved_on():
            self._gate.review(self._permits)
            self._reviewed = point.time

    def _inputs(self) -> dict[str, Any]:
        request = self._request
        inputs: dict[str, Any] = {"host": request.origin.host, "port": request.origin.port, "method": request.method}
        return inputs | {"path": request.path, "body_bytes": self._length, "intercepted": self._is_secure}

    async def _admit(self) -> bool:
        """Whatever else must be decided once the request has been. Returns whether that had to wait."""
        return False

    def _detail(self, plain: Outgoing) -> str:
        """What the event leaves out, as the client sent it."""
        lines = [plain.method.encode() + b" " + plain.path.encode() + plain.query]
        lines += map(b": ".join, plain.headers)
        body = self._spool.peek(_SMALL_REQUEST) if self._spool else self._in_hand
        if unread := self._length - len(body):
            lines.insert(0, b"(%d bytes of the body are streamed, and cannot be shown)" % unread)
        return b"\n".join([*lines, b"", body]).decode(errors="backslashreplace")

    def _prepare(self, upstream: Upstream, inputs: dict[str, Any]) -> None:
        try:
            self._attach_credential(upstream.relay)
        except Blocked as error:
            raise self._gate.refuse(REQUEST, inputs, str(error), CREDENTIAL_GATE) from None

    async def run(self, upstream: Upstream) -> bool:
        """Returns whether both connections can be used again."""
        gate, inputs = self._gate, self._inputs()
        may_wait, plain = gate.point.may_hold, self._plain
        if is_prepared_twice := may_wait or self.may_rewrite:
            self._request = structs.replace(plain, headers=[*plain.headers])
        self._prepare(upstream, inputs)
        gate.review(upstream.permits)
        is_streamed = self._length > len(self._in_hand)
        lasts = is_streamed or self._is_websocket or not upstream.is_used or bool(gate.synced) or is_prepared_twice
        permit = await gate.ask(REQUEST, inputs, lasts, partial(self._detail, plain))
        self._permits, self._reviewed = [*upstream.permits, permit], 0 if gate.synced or may_wait else gate.point.time
        failure = "the client went away"
        try:
            if await self._admit() or permit.has_waited:
                self._review()
                await upstream.renew()
            if is_prepared_twice:  # A signature goes stale, and covers the body.
                self._request = self._plain
                self._prepare(upstream, inputs)
            reply = await self._ask_upstream(upstream, is_streamed)
            length = self._reply_length(reply)
            gate.end(permit, {"status": reply.status} | ({"reply_bytes": length} if length >= 0 else {}))
            await gate.durable()
            if reply.status == 407 and upstream.relay:  # The client would take it for the gateway's own.
                raise Refusal(502, "the operator's proxy failed: it answered 407")
            is_kept = await self._relay(upstream, reply, length)
        except Refusal as refusal:
            failure = refusal.text
            raise
        finally:
            # With no reply, what has been sent has still been sent.
            with suppress(Refusal):
                gate.end(permit, None, failure if self._sent < 0 else None, self._sent)
            if self._upload and not self._upload.done():
                self._upload.cancel()
                await asyncio.wait([self._upload])
        return is_kept and self._is_delivered

    def _failure(self, error: BaseException) -> Refusal:
        text = f"{self._request.origin.spelt()} failed: {cause(error)}".encode(errors="replace")
        return Refusal(502, (Scrubber(self._secrets).whole(text) if self._secrets else text).decode(errors="replace"))

    async def _ask_upstream(self, upstream: Upstream, is_streamed: bool) -> Head:
        request, server, was_used = self._request, upstream.stream, upstream.is_used
        target, headers = request.path.encode() + request.query, request.headers + _UPGRADE * self._is_websocket
        if upstream.relay:
            target = b"http://" + request.origin.spelt(80).encode() + target.removeprefix(b"*")
            headers += upstream.relay.headers
        if self._length or request.method in _WITH_BODY or b"content-length" in self._head.by_name:
            headers.append((b"Content-Length", b"%d" % self._length))
        upstream.is_used = True
        try:
            if self._is_secure and not server.is_secure:
                await server.secure(self._gateway.dialler.network.trust, request.origin.host)
            if not was_used or not self._reviewed:
                self._review()
            self._sent = len(self._in_hand)
            await server.write(
                wire.head_bytes(b"%b %b HTTP/1.1" % (request.method.encode(), target), headers) + self._in_hand
            )
            self._is_delivered = not is_streamed
            if is_streamed:
                await self._invite()
                self._upload = asyncio.create_task(self._send_body(server))
            reply = await wire.read_reply(server)
        except (OSError, Malformed) as error:
            self._raise_uploads_failure()
            if was_used and isinstance(error, OSError):
                raise Dropped from None
            raise self._failure(error) from None
        self._raise_uploads_failure()
        if reply is None:  # As a kept connection may at any time. The client knows whether it can safely ask again.
            raise Dropped if was_used else self._failure(OSError("it closed the connection without a reply"))
        if reply.status == 101 and not (self._is_websocket and reply.tokens(b"upgrade") == [b"websocket"]):
            raise self._failure(OSError("it switched to a protocol that was not asked for"))
        return reply

    def _raise_uploads_failure(self) -> None:
        if self._upload and self._upload.done():
            self._upload.result()

    async def _send_body(self, server: Stream) -> None:
        try:
            while data := await (self._spool or self._body).read():
                self._review()
                self._sent += len(data)
                try:
                    await server.write(data)
                except TimeoutError:
                    raise Refusal(504, f"{self._request.origin.spelt()} has stopped taking the body") from None
                except OSError:  # It may have answered early, and that answer is still to be read.
                    return
                self._is_delivered = self._sent == self._length
        except (Refusal, Malformed, OSError):
            server.abort()
            raise

    def _reply_length(self, reply: Head) -> int:
        try:
            return 0 if self._is_bodiless(reply) else reply.framing(UNTIL_CLOSED)
        except Malformed as error:
            raise self._failure(error) from None

    def _is_bodiless(self, reply: Head) -> bool:
        return self._request.method == "HEAD" or reply.status in (101, 204, 304)

    def _is_kept(self, reply: Head, length: int) -> bool:
        return self._head.is_kept and reply.is_kept and length != UNTIL_CLOSED and self._is_delivered

    def _framing(self, reply: Head, length: int | None) -> wire.Headers:
        """For a body of this `length`, if that is known. HTTP/1.0 has no chunks, so there the close ends it."""
        if self._is_bodiless(reply):
            return []
        if length is None:
            return [(b"Transfer-Encoding", b"chunked")] * (self._head.version == "1.1")
        return [(b"Content-Length", b"%d" % length)]

    def _framed(self, data: bytes, is_last: bool) -> bytes:
        """A piece of a body whose length was not known."""
        return wire.chunk(data) + wire.LAST_CHUNK * is_last if self._head.version == "1.1" else data

    def _scrubber(self, reply: Head, has_body: bool) -> Scrubber | None:
        secrets, credential = self._secrets, self._credential
        if credential and not isinstance(credential, Credential) and reply.status >= 400:  # It may quote the token.
            secrets = secrets.union(*map(spellings, credential.secrets))
        if secrets and has_body and set(reply.tokens(b"content-encoding")) - {b"identity"}:
            raise Refusal(403, "response blocked by egress control: it is compressed, so it cannot be scrubbed")
        return Scrubber(secrets) if secrets else None

    async def _relay(self, upstream: Upstream, reply: Head, length: int) -> bool:
        client, server, scrubber = self._client, upstream.stream, self._scrubber(reply, length != 0)
        body, first, headers = Body(server, length), b"", reply.end_to_end(MARKER)
        is_kept = self._is_kept(reply, length)
        try:
            if length > 0 and (length <= len(server.buffer) or (scrubber and length <= _SMALL_REPLY)):
                first = await body.whole()
                first = scrubber.whole(first) if scrubber else first
                length = len(first)
        except (OSError, Malformed) as error:
            self._raise_uploads_failure()
            raise self._failure(error) from None
        is_measured = body.is_over or (length > 0 and not scrubber)
        headers += self._framing(reply, length if is_measured else None)
        if self._is_bodiless(reply) and reply.status not in (101, 204):  # It is that of the body that a GET would have.
            headers += [pair for pair in reply.headers if pair[0].lower() == b"content-length"]
        headers += _UPGRADE if reply.status == 101 else [] if is_kept else [(b"Connection", b"close")]
        head = wire.head_bytes(b"HTTP/1.1 %d %b" % (reply.status, reply.phrase), headers)
        self.is_replying = True
        await client.write((scrubber.whole(head) if scrubber else head) + first)
        if reply.status == 101:
            await websocket.relay(client, server, self._review, scrubber)
            return False
        while not body.is_over:
            data = await body.read()
            if scrubber:
                data = scrubber.feed(data) + (scrubber.rest() if body.is_over else b"")
            await client.write(data if is_measured else self._framed(data, body.is_over))
        return is_kept
