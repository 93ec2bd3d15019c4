"""The gateway in `serve`: its secrets and its listeners.

Most of its code, and its certificate authority, are loaded only when a client first needs them.
"""

import ipaddress
import os
import socket
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from enforcer.config.routes import Egress
from enforcer.decision.calls import Calls
from enforcer.decision.masker import MIN_SECRET_CHARS
from enforcer.gateway.credentials import Credentials
from enforcer.gateway.gate import UNNAMED, Gate
from enforcer.gateway.network import Network
from enforcer.ipc.messages import Handover
from enforcer.server.handovers import Denied
from enforcer.server.telemetry import Telemetry
from ingest.errors import StateError
from ingest.log.state import private_file

if TYPE_CHECKING:
    from enforcer.gateway.shared import Gateway
    from enforcer.tokenise.worker import TokenWorker

CERTIFICATE, VARIABLES = "proxy.pem", "proxy.env"


class EgressServices:
    """What the gateway and the telemetry take from the operator's environment. A missing secret stops `serve`."""

    def __init__(self, egress: Egress, state: Path, say: Callable[[str], None]) -> None:
        self.egress, self.credentials, self.network = egress, Credentials(egress), Network()
        self.protection: TokenWorker | None = None
        self.telemetry = Telemetry(egress.telemetry, state.name)
        self.secrets = [*self.credentials.known(), *self.network.secrets, *self.telemetry.secrets.values()]
        for name, value in (self.credentials.values | self.telemetry.secrets).items():
            del os.environ[name]  # So that no provider and no child process finds it there.
            if len(value) < MIN_SECRET_CHARS:
                say(f"warning: ${name} has under {MIN_SECRET_CHARS} characters, so it would not be masked in the log")
        for route in egress.routes:
            if route.secret and route.secret.inject == "always":
                say(f"warning: `{route.where}` attaches its secret to every request, with or without the placeholder")

    def keep_placeholders(self, state: Path) -> None:
        """They outlast a restart, since a harness may know its key again by its value, and ask about a new one."""
        try:
            with open(private_file(state / VARIABLES), "r+", encoding="ascii", errors="replace") as file:
                before = file.read()
                self.credentials.reuse(dict(line.partition("=")[::2] for line in before.splitlines()))
                text = "".join(f"{name}={value}\n" for name, value in self.credentials.variables.items())
                if text != before:
                    file.seek(0)
                    file.write(text)
                    file.truncate()
        except OSError as error:
            raise StateError(f"cannot use {state / VARIABLES}: {error.strerror}") from None

    def open_tokens(self, state: Path) -> None:
        """Under the state directory's lock."""
        if self.credentials.values:
            self.keep_placeholders(state)
        if self.egress.protect:
            from enforcer.tokenise.worker import TokenWorker
            from ingest.log.tokens import require_kept

            require_kept(state)
            self.protection = TokenWorker(self.egress.protect, state)


class Gateways:
    def __init__(
        self,
        egress: EgressServices,
        state: Path,
        calls: Calls,
        say: Callable[[str], None],
    ) -> None:
        self.egress, self._state, self._say = egress, state, say
        self._gate = partial(Gate, calls.service, calls)

    @cached_property
    def gateway(self) -> "Gateway":
        from enforcer.gateway.authority import Authority
        from enforcer.gateway.shared import Gateway
        from enforcer.gateway.spool import Spools
        from enforcer.gateway.upstream import Connector

        connector = Connector(self.egress.network, self.egress.egress.private_hosts)
        egress, spools = self.egress, Spools(self._state)
        return Gateway(
            Authority(), egress.credentials, connector, spools, self._say, egress.egress.servers, egress.protection
        )

    async def attend(self, handover: Handover, descriptors: list[int], denied: Denied) -> None:
        from enforcer.gateway.listener import accept

        listener = socket.socket(fileno=descriptors[0])
        await accept(self.gateway, self._gate(handover.session, denied), listener, handover.token)

    def listen_as_proxy(self, host: str, port: int, token: str) -> tuple[str, Coroutine[None, None, None]]:
        """Returns its URL, and what serves it. A client's trust and placeholders are left in the state directory."""
        from enforcer.gateway.listener import accept

        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=1024)
            self.egress.keep_placeholders(self._state)
            with open(private_file(self._state / CERTIFICATE, os.O_TRUNC), "wb") as file:
                file.write(self.gateway.authority.certificate)
            (self._state / CERTIFICATE).chmod(0o644)  # It is public, and a container's user must read it.
        except OSError as error:
            raise StateError(f"cannot be a proxy on {host}:{port}: {error.strerror}") from None
        at, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(at).is_loopback:
            self._say("warning: the proxy's token is sent in the clear, so keep its address on a private network")
        return f"http://{f'[{at}]' if ':' in at else at}:{port}", accept(
            self.gateway, self._gate(UNNAMED), listener, token
        )
