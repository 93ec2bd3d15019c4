"""Puts an `env://` secret in the place of its placeholder."""

from enforcer.gateway.credentials import BLOCKED, Credential, Outgoing
from enforcer.gateway.exchange import Exchange
from enforcer.gateway.filters import Filter
from enforcer.gateway.upstream import Upstream
from enforcer.http.refusals import Blocked


def require_safe_for_credential(exchange: Exchange) -> None:
    if not exchange.is_secure:
        raise Blocked("credential not permitted on a plaintext request: use https://")
    if (method := exchange.request.method) in ("TRACE", "TRACK"):
        raise Blocked(f"{BLOCKED}: {method} would echo the credential")


class AttachCredential(Filter):
    def __init__(self, exchange: Exchange, credential: Credential) -> None:
        super().__init__(exchange)
        self._credential = credential

    def on_send(self, request: Outgoing, upstream: Upstream) -> None:
        require_safe_for_credential(self.exchange)
        self._credential.attach(request)
