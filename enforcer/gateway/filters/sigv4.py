"""Signs a request to AWS with the keys of the operator's profile, in place of the client's signature."""

from enforcer.gateway.credentials import Outgoing
from enforcer.gateway.exchange import Exchange
from enforcer.gateway.filters import Connect, Filter
from enforcer.gateway.filters.credentials import require_safe_for_credential
from enforcer.gateway.signing import Profile, unsigned_payload
from enforcer.gateway.upstream import Upstream
from enforcer.http.wire import Head


class Sign(Filter):
    def __init__(self, exchange: Exchange, profile: Profile) -> None:
        super().__init__(exchange)
        self._profile = profile

    async def on_request(self, connect: Connect) -> None:
        if not unsigned_payload(self.exchange.request):
            self.exchange.require_digest()

    def on_send(self, request: Outgoing, upstream: Upstream) -> None:
        require_safe_for_credential(self.exchange)
        self._profile.sign(request, unsigned_payload(request) or self.exchange.digest())

    def on_reply(self, head: Head) -> None:
        if head.status >= 400:  # An error may quote the session token.
            self.exchange.hide(self._profile.secrets)
