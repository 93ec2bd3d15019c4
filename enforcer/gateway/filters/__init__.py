"""A filter adds one feature to an exchange, by overriding some of the hooks of `Filter`.

`chain.filters_for` is the one list of filters. It makes new ones for each exchange, and each hook is called on them in
that order. An exchange takes these steps, and no filter can change their order:

    on_request      The host has been decided. The request has not.
      (the body is read, unless it can be streamed)
    on_send         A trial, so that a request that cannot be sent is refused before it is decided.
      (`http:request` is decided)
    on_allowed      The last chance to refuse. No byte of the request has left.
    on_send         Again, if the request may have been held or rewritten.
      (the request is sent, and its outcome is recorded from the head of the reply)
    on_reply        The outcome is in the log. The client has seen nothing.
    relay           The reply goes to the client.

`around` encloses every step from the first `on_send`. Any hook may raise a `Refusal`. The client is sent it, or is cut
off if its reply has begun.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias

from enforcer.gateway.credentials import Outgoing
from enforcer.gateway.reply import Reply
from enforcer.gateway.upstream import Upstream
from enforcer.http.wire import Head

if TYPE_CHECKING:
    from enforcer.gateway.exchange import Exchange

Connect: TypeAlias = Callable[[], Awaitable[Upstream]]


class Filter:
    may_rewrite = False
    """Whether `on_allowed` may change the request or its body."""

    def __init__(self, exchange: "Exchange") -> None:
        self.exchange = exchange

    async def on_request(self, connect: Connect) -> None:
        """May change the headers of `exchange.request`, and take the body with `exchange.read_whole`.

        An approver is shown the result, so it must hold no secret. `connect` is for a request of the filter's own,
        which is an `exchange.sibling` and is decided like any other.
        """

    def around(self, steps: Awaitable[bool]) -> Awaitable[bool]:
        """May watch over the `steps`, cancel them, and reword their refusals."""
        return steps

    def on_send(self, request: Outgoing, upstream: Upstream) -> None:
        """May change the `request`, which is a fresh copy that only the host will see. Secrets go in here.

        It may be called twice, and for a request that is then denied, so it must send nothing itself. It may raise
        `Blocked`, which is logged as a refusal.
        """

    async def on_allowed(self) -> bool:
        """May have more decided, and then `exchange.rewrite` the request.

        Returns whether it had to wait. If so, the grants are checked again and the host is connected to anew.
        """
        return False

    def on_reply(self, head: Head) -> None:
        """May change the reply's `headers`, and `exchange.hide` more secrets. The head has not been scrubbed yet."""

    async def relay(self, reply: Reply) -> bool:
        """May send the reply to the client itself, and then returns True, and no later filter is asked.

        It must put each byte through `reply.scrubber` before it does anything else with it but decompress it.
        If no filter takes the reply, it is scrubbed and passed on.
        """
        return False
