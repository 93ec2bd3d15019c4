"""Accepts the gateway's clients, on a socket in a sandbox's network or on `serve --proxy`'s."""

import asyncio
import socket

from enforcer.gateway.connection import Connection
from enforcer.gateway.gate import Gate
from enforcer.gateway.shared import Gateway
from enforcer.http.stream import Stream

MAX_CLIENTS = 1024
"""Of one listener. More wait in its queue."""


async def accept(gateway: Gateway, gate: Gate, listener: socket.socket, token: str | None = None) -> None:
    """Until it is cancelled, which closes the listener and ends its clients."""
    loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(MAX_CLIENTS)
    clients: dict[asyncio.Task[None], tuple[Stream, Connection]] = {}

    def gone(task: asyncio.Task[None]) -> None:
        clients.pop(task)[0].close()
        slots.release()

    def cut_suspended() -> None:
        for task, (_, client) in clients.items():
            if gate.point.suspension(client.session):
                task.cancel()

    listener.setblocking(False)
    try:
        with gate.service.on_suspension(cut_suspended):
            while await slots.acquire():
                try:
                    stream = Stream((await loop.sock_accept(listener))[0])
                except OSError:  # There may be no descriptor to spare just now.
                    slots.release()
                    await asyncio.sleep(0.1)
                else:
                    task = asyncio.create_task((client := Connection(gateway, gate, stream, token)).serve())
                    clients[task] = stream, client
                    task.add_done_callback(gone)
    finally:
        for task in clients:
            task.cancel()
        await asyncio.gather(*clients, return_exceptions=True)
        listener.close()
