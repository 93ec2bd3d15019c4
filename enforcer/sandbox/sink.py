"""Accepts OpenTelemetry exports on an inherited listening socket, and discards them. It ends with standard input."""

import asyncio
import socket
import sys

from aiohttp import web

LISTENER = 3


async def _discard(request: web.BaseRequest) -> web.Response:
    if request.method != "POST" or request.path not in ("/v1/traces", "/v1/logs", "/v1/metrics"):
        return web.Response(status=404)
    while await request.content.readany():
        pass
    if request.content_type == "application/json":
        return web.json_response({})
    return web.Response(content_type="application/x-protobuf")


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    server = web.Server(_discard, access_log=None, auto_decompress=False)
    await loop.create_server(server, sock=socket.socket(fileno=LISTENER))
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve())
