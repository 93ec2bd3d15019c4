"""The gateway in `serve`: its secrets, its listeners, and the socket on which runs hand over theirs.

Most of its code, and its certificate authority, are loaded only when a client first needs them.
"""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from enforcer.answers import Decision
from enforcer.attachment import Denial
from enforcer.config.routes import Egress
from enforcer.gateway.credentials import Credentials
from enforcer.gateway.gate import Gate
from enforcer.gateway.network import Network
from enforcer.places import GATEWAY_SOCKET
from enforcer.point import DecisionPoint
from enforcer.server.secrets import MIN_SECRET_CHARS, Masker
from enforcer.server.unix_address import private_listener
from ingest.errors import StateError
from ingest.log.state import private_file

if TYPE_CHECKING:
    from enforcer.gateway.exchange import Gateway

CERTIFICATE, VARIABLES = "proxy.pem", "proxy.env"


class Outside:
    """What the gateway takes from the operator's environment. Any of it that is wrong stops `serve` from starting."""

    def __init__(self, egress: Egress, say: Callable[[str], None]) -> None:
        self.egress, self.credentials, self.network = egress, Credentials(egress), Network()
        self.secrets = [*self.credentials.known(), *self.network.secrets]
        for name, value in self.credentials.values.items():
            del os.environ[name]  # So that no provider and no child process finds it there.
            if len(value) < MIN_SECRET_CHARS:
                say(f"warning: ${name} has under {MIN_SECRET_CHARS} characters, so it would not be masked in the log")
        for route in egress.routes:
            if route.secret and route.secret.inject == "always":
                say(f"warning: `{route.where}` attaches its secret to every request, with or without the placeholder")


class Gateways:
    def __init__(
        self,
        outside: Outside,
        state: Path,
        point: DecisionPoint,
        masker: Masker,
        synced: Callable[[], Awaitable[None]] | None,
        say: Callable[[str], None],
    ) -> None:
        self.outside, self._state, self._say = outside, state, say
        self._gate = partial(Gate, point, masker.text, synced)
        self._tasks: set[asyncio.Task[None]] = set()

    @cached_property
    def gateway(self) -> "Gateway":
        from enforcer.gateway.authority import Authority
        from enforcer.gateway.dialling import Dialler
        from enforcer.gateway.exchange import Gateway
        from enforcer.gateway.spooling import Spools

        dialler = Dialler(self.outside.network, self.outside.egress.private_hosts)
        return Gateway(Authority(), self.outside.credentials, dialler, Spools(self._state), self._say)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def listen_for_runs(self) -> None:
        self._start(self._accept_runs(private_listener(self._state, GATEWAY_SOCKET)))

    async def _accept_runs(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                try:
                    self._start(self._serve_sandbox((await asyncio.get_running_loop().sock_accept(listener))[0]))
                except OSError:
                    await asyncio.sleep(0.1)

    async def _serve_sandbox(self, run: socket.socket) -> None:
        """A run sends its session with a listening socket, is told of denials, and hangs up when the sandbox ends."""
        from enforcer.gateway.listening import accept

        def denied(action: str, target: str, decision: Decision) -> None:
            with suppress(OSError):
                run.send(msgspec.json.encode(Denial(action, target, decision.rules, decision.reason)) + b"\n")

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        with run, suppress(OSError, ValueError):
            run.setblocking(False)
            loop.add_reader(run.fileno(), arrived.set)
            try:
                await arrived.wait()
                session, (descriptor,), _, _ = socket.recv_fds(run, 4096, 1)
                os.set_inheritable(descriptor, False)
                accepting = accept(self.gateway, self._gate(session.decode(), denied), socket.socket(fileno=descriptor))
                task = asyncio.create_task(accepting)
                loop.add_reader(run.fileno(), self._hung_up, run, task)
                with suppress(asyncio.CancelledError):
                    await task
            finally:
                loop.remove_reader(run.fileno())

    def _hung_up(self, run: socket.socket, task: asyncio.Task[None]) -> None:
        asyncio.get_running_loop().remove_reader(run.fileno())
        task.cancel()

    def listen_as_proxy(self, host: str, port: int, token: str) -> str:
        """Returns its URL. A client's trust and placeholders are left in the state directory."""
        from enforcer.gateway.listening import accept

        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=1024)
            variables = "".join(f"{name}={value}\n" for name, value in self.outside.credentials.variables.items())
            for name, data in ((CERTIFICATE, self.gateway.authority.certificate), (VARIABLES, variables.encode())):
                with open(private_file(self._state / name, os.O_TRUNC), "wb") as file:
                    file.write(data)
            (self._state / CERTIFICATE).chmod(0o644)  # It is public, and a container's user must read it.
        except OSError as error:
            raise StateError(f"cannot be a proxy on {host}:{port}: {error.strerror}") from None
        at, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(at).is_loopback:
            self._say("warning: the proxy's token is sent in the clear, so keep its address on a private network")
        self._start(accept(self.gateway, self._gate("proxy"), listener, token))
        return f"http://{f'[{at}]' if ':' in at else at}:{port}"

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        (self._state / GATEWAY_SOCKET).unlink(missing_ok=True)
