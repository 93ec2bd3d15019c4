"""A host program, which the supervisor starts in a sandbox of its own. Its streams are relayed from here."""

import asyncio
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from enforcer.sandbox.brokered.interpreters import messages as m
from enforcer.sandbox.brokered.interpreters.call import NOT_STARTED, Invocation
from enforcer.sandbox.brokered.interpreters.streams import Input, Write, copy, writer

_GRACE_SECONDS = 2

last_signal: int = signal.SIGTERM
"""The one that a program gets when its command is cancelled."""
descriptors: dict[Write, int] = {}
"""The alias's own, which a program can be given as they are."""


async def _relay(source: Input, write: Write, descriptor: int) -> None:
    try:
        with suppress(OSError, RuntimeError):  # The reader has gone, and closing passes that on.
            await copy(source, write)
    finally:
        os.close(descriptor)


async def _status(waiter: socket.socket) -> int:
    loop = asyncio.get_running_loop()
    try:
        return (await loop.sock_recv(waiter, 1) or [NOT_STARTED])[0]
    except asyncio.CancelledError:
        with suppress(OSError, TimeoutError):
            waiter.send(bytes([last_signal]))
            await asyncio.wait_for(loop.sock_recv(waiter, 1), _GRACE_SECONDS)
        raise


async def run(call: Invocation, argv: Sequence[str] = ()) -> int:
    source, (waiter, its_end) = await call.input.real(), socket.socketpair()
    outputs, inputs = list[asyncio.Task[None]](), list[asyncio.Task[None]]()
    with ExitStack() as theirs, its_end:
        if (its := source.descriptor) is None:
            its, ours = os.pipe()
            theirs.callback(os.close, its)
            inputs.append(asyncio.create_task(_relay(source, writer(ours), ours)))
        streams = [its]
        for write in (call.out, call.err):
            if (its := descriptors.get(write)) is None:
                ours, its = os.pipe()
                theirs.callback(os.close, its)
                outputs.append(asyncio.create_task(_relay(Input.of(ours), write, ours)))
            streams.append(its)
        call.remote.ask(m.Launch(call.files.by, call.env, [*argv]), [its_end.fileno(), *streams])
    try:
        with waiter:
            waiter.setblocking(False)
            return await _status(waiter)
    finally:
        for task in inputs:
            task.cancel()
        await asyncio.gather(*outputs)
