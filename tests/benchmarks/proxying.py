"""HTTPS through the gateway, with every decision journalled, against mitmproxy and against no proxy."""

import contextlib
import multiprocessing
import os
import socket
import ssl
import statistics
import subprocess
import threading
from types import SimpleNamespace

from tests.benchmarks.measure import Result, in_turn, resident_peak, seconds
from tests.benchmarks.sandboxed import POLICY
from tests.helpers.hosts import AUTHORITY, Proxy, start_proxy
from tests.helpers.support import ROOT, Server, eventually, read, sql

MITMDUMP = ROOT / ".venv/mitmproxy/bin/mitmdump"
_MEGABYTE = bytes(1 << 20)


def _answer(connection):
    """`/N` is a reply of N megabytes, or of two bytes. A request's body is read and dropped."""
    with contextlib.suppress(OSError), AUTHORITY.context_for("localhost").wrap_socket(connection, True) as secured:
        reader = secured.makefile("rb")
        while head := [*iter(lambda: reader.readline().strip(), b"")]:
            left = sum(int(line[15:]) for line in head if line.lower().startswith(b"content-length:"))
            while left and (data := reader.read(min(left, len(_MEGABYTE)))):
                left -= len(data)
            size = int(head[0].split()[1][1:])
            secured.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (size << 20 or 2) + b"ok" * (not size))
            for _ in range(size):
                secured.sendall(_MEGABYTE)


def _serve(listener):
    while True:
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_answer, args=(connection,), daemon=True).start()


def transfer(connection, site, down=0, up=0, is_chunked=False):
    framing = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {up << 20}"
    connection.sendall(f"POST /{down} HTTP/1.1\r\nHost: {site.name}:{site.port}\r\n{framing}\r\n\r\n".encode())
    for _ in range(up):
        connection.sendall(b"100000\r\n" + _MEGABYTE + b"\r\n" if is_chunked else _MEGABYTE)
    if is_chunked:
        connection.sendall(b"0\r\n\r\n")
    head, _, start = connection.recv(65536).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), (head, start)
    left, room = (down << 20 or 2) - len(start), bytearray(65536)
    while left:
        count = connection.recv_into(room)
        assert count
        left -= count


def _is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def started(folder, tables=""):
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
        (host := multiprocessing.get_context("fork").Process(target=_serve, args=(listener,))).start()
        stack.callback(host.kill)

        def serve(policy, *arguments, **options):
            (folder / "policy.dw").write_text(policy)
            return Server(folder / "policy.dw", folder / "state", *arguments, **options).ready()

        ours = start_proxy(serve, folder, POLICY, f'gateway.private_hosts = ["localhost"]\n{tables}')
        stack.callback(ours.server.stop)
        yield stack, SimpleNamespace(name="localhost", port=listener.getsockname()[1]), ours


def _mitmproxy(stack, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"confdir": folder, "stream_large_bodies": "64k", "ssl_verify_upstream_trusted_ca": folder / "roots.pem"}
    options = [f"--set={name}={value}" for name, value in settings.items()]
    command = [MITMDUMP, "-q", "--listen-host=127.0.0.1", f"--listen-port={port}", *options]
    stack.callback(stack.enter_context(subprocess.Popen(command, env={"PATH": os.defpath})).kill)
    eventually(lambda: _is_listening(port))
    return Proxy(port, ssl.create_default_context(cafile=folder / "mitmproxy-ca-cert.pem"))


def gateway(folder):
    with started(folder := folder / "gateway") as (stack, site, ours):
        trust = ssl.create_default_context(cafile=folder / "roots.pem")
        direct = trust.wrap_socket(socket.create_connection(("127.0.0.1", site.port)), server_hostname=site.name)
        links = [ours.tunnel(site), _mitmproxy(stack, folder).tunnel(site), direct]

        def median(link):
            return lambda: statistics.median(seconds(lambda: transfer(link, site)) for _ in range(500))

        *proxied, alone = in_turn(10, *map(median, links))
        added = [(time - alone) * 1e6 for time in proxied]
        yield Result("Latency added to a keep-alive HTTPS request, against mitmproxy", *added, "µs", faster=3)
        assert sql(ours.server.state, "SELECT count(*) AS n FROM requests WHERE status = 200") == [{"n": 5000}]
        for way in ("down", "up"):
            timed = (
                lambda link=link, way=way: seconds(lambda: transfer(link, site, **{way: 200})) for link in links[:2]
            )
            yield Result(f"A 200 MB {way}load, against mitmproxy", *in_turn(3, *timed), "s", faster=1)


def crowd(folder):
    with started(folder / "crowd") as (stack, site, ours), ours.server.client() as client:
        link, peaks = ours.tunnel(site), []
        for size in (10, 1024):
            for options in ({"down": size}, {"up": size}, {"up": size, "is_chunked": True}):
                transfer(link, site, **options)
            peaks.append(resident_peak(ours.server.process.pid))
        yield Result(
            "`serve`'s peak memory, 1 GB down, up and up in chunks against 10 MB", *peaks[::-1], "MB", at_most=1.2
        )

        def decision():
            return 1e6 * statistics.median(seconds(lambda: client.decide("fs:read", read("~/a"))) for _ in range(1000))

        (quiet,) = in_turn(5, decision)
        host = f"HTTP/1.1\r\nHost: {site.name}:{site.port}\r\n"
        for start in (
            f"GET /0 {host}",
            f"GET /1000 {host}\r\n",
            f"PUT /0 {host}Content-Length: 999999\r\n\r\na",
            "",
        ) * 50:
            stack.enter_context(ours.tunnel(site)).sendall(start.encode())
        yield Result(
            "A decision beside 200 stalled clients, against none", *in_turn(5, decision), quiet, "µs", at_most=1.5
        )
