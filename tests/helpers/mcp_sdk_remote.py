"""The official SDK's server, over HTTP on the loopback."""

import socket
import threading

import pytest
import uvicorn
from mcp.server.transport_security import TransportSecuritySettings

from tests.helpers import mcp_sdk
from tests.helpers.hosts import HOST


@pytest.fixture
def remote():
    started = []

    def start(**options):
        open_to_all = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        app = mcp_sdk.make_server().streamable_http_app(transport_security=open_to_all, **options)
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
        started.append((server, thread := threading.Thread(target=server.run, args=([listener],))))
        thread.start()
        return f"{HOST}:{listener.getsockname()[1]}"

    yield start
    for server, thread in started:
        server.should_exit = True
        thread.join()
