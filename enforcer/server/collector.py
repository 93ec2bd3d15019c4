"""The OTLP receiver on a sandbox's loopback. What it takes in is marked as the agent's, and goes to `telemetry`."""

import asyncio
import base64
import logging
import socket
import time
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

import msgspec
from aiohttp import web

from enforcer.server.telemetry import Telemetry
from enforcer.server.threads import in_thread

_MAX_BYTES = 4 << 20
_SIGNALS = {
    "traces": ("trace", "resourceSpans"),
    "logs": ("logs", "resourceLogs"),
    "metrics": ("metrics", "resourceMetrics"),
}
_IDS = ("traceId", "spanId", "parentSpanId")


def _with_hex_ids(data: Any) -> Any:
    """OTLP's JSON differs from protobuf's own in this."""
    if isinstance(data, dict):
        return {k: base64.b64decode(v).hex() if k in _IDS else _with_hex_ids(v) for k, v in data.items()}
    return [*map(_with_hex_ids, data)] if isinstance(data, list) else data


def _from_protobuf(signal: str, body: bytes) -> Any:
    from google.protobuf.json_format import MessageToDict

    name = _SIGNALS[signal][0]
    module = import_module(f"opentelemetry.proto.collector.{name}.v1.{name}_service_pb2")
    message = getattr(module, f"Export{name.title()}ServiceRequest").FromString(body)
    return _with_hex_ids(MessageToDict(message, use_integers_for_enums=True))


def _marked(signal: str, body: bytes, is_json: bool, session: str) -> dict[str, Any]:
    """Whatever it says of where it comes from is replaced, so that it cannot pass for a decision's record."""
    from traces.otlp import RECEIVED, SOURCE, attributes

    key = _SIGNALS[signal][1]
    resources = (msgspec.json.decode(body) if is_json else _from_protobuf(signal, body)).get(key, [])
    for resource in resources:
        own = resource.get("resource", {}).get("attributes", [])
        kept = [pair for pair in own if not pair["key"].startswith("strands.box.")]
        resource["resource"] = {
            "attributes": kept + attributes({SOURCE: "agent", "strands.box.run.id": session, RECEIVED: time.time_ns()})
        }
    return {key: resources}


async def collect(
    telemetry: Telemetry,
    mask: Callable[[Any], Any],
    is_suspended: Callable[[str], object],
    session: str,
    listener: socket.socket,
) -> None:
    """Until it is cancelled."""
    turn = asyncio.Lock()

    async def handle(request: web.BaseRequest) -> web.Response:
        signal, is_json = request.path.removeprefix("/v1/"), request.content_type == "application/json"
        if request.method != "POST" or signal not in _SIGNALS:
            return web.Response(status=404)
        if is_suspended(session):
            return web.Response(status=403)
        if exporters := telemetry.exporters_of(signal):
            async with turn:  # One body at a time is held.
                body = b""
                while len(body) <= _MAX_BYTES and (piece := await request.content.readany()):
                    body += piece
                try:
                    if request.headers.get("Content-Encoding") == "gzip":
                        body = zlib.decompressobj(wbits=31).decompress(body, _MAX_BYTES + 1)
                    if len(body) > _MAX_BYTES:
                        return web.Response(status=413)
                    marked = await in_thread(lambda: mask(_marked(signal, body, is_json, session)))
                except Exception:
                    return web.Response(status=400)
            for exporter in exporters:
                exporter.offer((signal, marked), 16 * len(body))
        while await request.content.readany():
            pass
        return web.json_response({}) if is_json else web.Response(content_type="application/x-protobuf")

    silent = logging.Logger(__name__)
    silent.disabled = True
    runner = web.ServerRunner(
        web.Server(handle, access_log=None, logger=silent, auto_decompress=False), shutdown_timeout=1
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.Future()
    finally:
        await runner.cleanup()
