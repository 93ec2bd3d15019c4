"""The way out: DNS, sockets, the roots of trust, and the operator's own proxy."""

import asyncio
import base64
import os
import socket
import ssl
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from enforcer.gateway.addresses import is_address
from enforcer.gateway.scrubber import distinctive
from enforcer.http.refusals import Refusal
from enforcer.http.targets import Origin

_CONNECT_SECONDS = 10


class Proxy(NamedTuple):
    origin: Origin
    headers: list[tuple[bytes, bytes]]
    secrets: list[str]


def _proxy(environment: Mapping[str, str], name: str) -> Proxy | str | None:
    """Or why it cannot be used, which must not stop a `serve` that never connects to anything."""
    if not (url := environment.get(name.lower()) or environment.get(name)):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        at = Origin(parts.hostname, parts.port or 80)
    except ValueError:  # It may hold a password, so it is not shown.
        return f"the operator's {name} must look like http://HOST:PORT; the gateway can use no other kind of proxy"
    if parts.username is None:
        return Proxy(at, [], [])
    password = unquote(parts.password or "")
    basic = base64.b64encode(f"{unquote(parts.username)}:{password}".encode())
    return Proxy(at, [(b"Proxy-Authorization", b"Basic " + basic)], [basic.decode(), *distinctive(password)])


def is_local(host: str) -> bool:
    """Such a name is the loopback's with no DNS query. `Connector` still refuses all but one unless they are listed."""
    return f".{host}".endswith((".localhost", ".box.internal"))


class Network:
    """Tests give the gateway one of their own."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self._proxies = {True: _proxy(environment, "HTTPS_PROXY"), False: _proxy(environment, "HTTP_PROXY")}
        self.secrets = [
            secret for proxy in self._proxies.values() if isinstance(proxy, Proxy) for secret in proxy.secrets
        ]
        listed = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
        self._direct = [entry.strip().lower().lstrip("*.") or entry.strip() for entry in listed.split(",")]
        self._roots = environment.get("SSL_CERT_FILE") or None

    def proxy_for(self, to: Origin, is_tunnel: bool) -> Proxy | None:
        names = f".{to.host}", f".{to.host_and_port()}"
        is_direct = any(entry == "*" or name.endswith(f".{entry}") for entry in self._direct if entry for name in names)
        proxy = None if is_direct or is_local(to.host) else self._proxies[is_tunnel]
        if isinstance(proxy, str):
            raise Refusal(502, proxy)
        return proxy

    @cached_property
    def trust(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self._roots)
        except OSError as error:
            raise OSError(f"the operator's SSL_CERT_FILE cannot be used: {error.strerror}") from None
        context.set_alpn_protocols(["http/1.1"])
        return context

    async def resolve(self, host: str) -> list[str]:
        if is_address(host) or is_local(host):
            return [host] if is_address(host) else ["127.0.0.1", "::1"]
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [*dict.fromkeys(str(entry[4][0]) for entry in found)]

    async def dial(self, address: str, port: int) -> socket.socket:
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            connection.setblocking(False)
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
        except BaseException:
            connection.close()
            raise
        return connection
