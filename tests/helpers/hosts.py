"""Mock hosts with real TLS on the loopback, and clients that speak to `serve --proxy` byte by byte."""

import base64
import http.client
import os
import re
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from compiler import Sources
from compiler.diagnostics import Source
from enforcer.decision.calls import Calls
from enforcer.decision.point import DecisionPoint
from enforcer.decision.policy import load
from enforcer.decision.service import DecisionService
from enforcer.gateway import addresses
from enforcer.gateway.authority import Authority
from enforcer.gateway.network import Network

HOST = "host.box.internal"
AUTHORITY = Authority()
TOKEN = "the-proxys-token-0123456789"
PUBLIC, OTHER = "93.184.216.34", "93.184.216.35"
"""Addresses for an `Injected` network, in which the second refuses connections."""


class Seen(NamedTuple):
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes


def say(handler, body=b"ok", status=200, **headers):
    handler.send_response(status)
    for name, value in {"Content_Length": len(body), **headers}.items():
        handler.send_header(name.replace("_", "-"), value)
    handler.end_headers()
    handler.wfile.write(body * (handler.command != "HEAD"))


class Host(ThreadingHTTPServer):
    """`answer` gets the handler of each request, whose body has been read unless `reads` is false."""

    request_queue_size = 512

    def __init__(self, answer=say, name=HOST, secure=True, reads=True, authority=AUTHORITY):
        self.seen, self.connections, host = [], 0, self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def __getattr__(self, method):
                if not method.startswith("do_"):
                    raise AttributeError(method)
                return self.serve

            def serve(self):
                self.body = self.rfile.read(int(self.headers["Content-Length"] or 0)) if reads else b""
                host.seen.append(Seen(self.command, self.path, self.headers, self.body))
                answer(self)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.port = name, self.server_address[1]
        self.authority = f"{name}:{self.port}"
        self.url = f"http{'s' * secure}://{self.authority}"
        if secure:
            context = authority.context_for(name)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def process_request(self, *arguments):
        self.connections += 1
        super().process_request(*arguments)

    def handle_error(self, *_):
        """A gateway that refuses something just hangs up."""

    def close(self):
        self.shutdown()
        self.server_close()


class Injected(Network):
    """Whatever address it is asked to dial, it connects to the mock `site`."""

    def __init__(self, names, site, **environment):
        super().__init__(environment)
        self.names, self.site, self.resolved, self.dialled = names, site, [], []
        self.trust = ssl.create_default_context(cadata=AUTHORITY.certificate.decode())

    async def resolve(self, host):
        self.resolved.append(host)
        if addresses.is_address(host):
            return [host]
        if host not in self.names:
            raise socket.gaierror(-2, "no such name")
        return self.names[host]

    async def dial(self, address, port):
        self.dialled.append(address)
        if address == OTHER:
            raise ConnectionRefusedError(111, "refused")
        return socket.create_connection(("127.0.0.1", self.site.port))


class Proxy:
    def __init__(self, port, trust, token=TOKEN):
        self.port, self.trust = port, trust
        self.credentials = "Basic " + base64.b64encode(f"tester:{token}".encode()).decode()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def raw(self, start, rest="\r\n"):
        """All that comes back for a first line, the token, and the rest."""
        with self.connect() as connection:
            return exchanged(connection, f"{start}\r\nProxy-Authorization: {self.credentials}\r\n{rest}")

    def https(self, host):
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=self.trust, timeout=60)
        connection.set_tunnel(host.name, host.port, {"Proxy-Authorization": self.credentials})
        return connection

    def tunnel(self, host):
        (connection := self.https(host)).connect()
        connection.sock, opened = None, connection.sock
        return opened

    def fetch(self, host, target="/", method="GET", body=None, **headers):
        connection = self.https(host)
        try:
            connection.request(method, target, body, {name.replace("_", "-"): text for name, text in headers.items()})
            reply = connection.getresponse()
            reply.body = reply.read()
        finally:
            connection.close()
        return reply


def exchanged(connection, text):
    if text:
        connection.sendall(text.encode("latin-1"))
    return b"".join(iter(lambda: connection.recv(65536), b"")).decode("latin-1")


def calls_under(policy):
    """A decision point in this process, with no log."""
    loaded = load(Sources(Source("policy", policy)), "incremental", None)
    point = DecisionPoint(loaded.monitor, None, 0, 100)
    return Calls(DecisionService(loaded, point, warn=print, has_approvers=True))


def start_proxy(serve, folder, policy, tables="", *arguments, **variables):
    """A real `serve --proxy`, which trusts the mock hosts."""
    (folder / "roots.pem").write_bytes(AUTHORITY.certificate)
    (folder / "box.toml").write_text(f'box_dir = "{folder}/state"\n{tables}')
    environment = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"SSL_CERT_FILE": str(folder / "roots.pem"), "ENFORCER_TOKEN": TOKEN} | variables
    server = serve(policy, "--proxy", "127.0.0.1:0", *arguments, config=folder / "box.toml", env=environment)
    port = int(re.search(r"as a proxy on http://127.0.0.1:(\d+)", server.said)[1])
    proxy = Proxy(port, ssl.create_default_context(cafile=server.state / "proxy.pem"))
    proxy.trust.verify_flags |= ssl.VERIFY_X509_STRICT
    proxy.server = server
    proxy.variables = dict(line.split("=", 1) for line in (server.state / "proxy.env").read_text().splitlines())
    return proxy
