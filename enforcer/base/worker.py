"""A worker process: `python -m enforcer.base.worker DESCRIPTOR`. It calls the functions that `workers` sends it.

The first call prepares it. A later one has a thread, so that a short call need not wait for a long one, unless it is
to be made alone.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

GC_THRESHOLD = 100_000
"""A parsed message is many small objects and no cycles, so to collect during a job is mostly wasted."""
BULKY, LIGHT, ALONE = b"B", b"L", b"A"
"""One of these comes before each call: by its size, or to have it made by itself on the main thread."""
BULKY_BYTES = 1 << 20
_MAX_THREADS, _MAX_BULKY_THREADS = 256, 2
"""A bulky call may need ten times its size, and more at once would be no faster."""
_PR_SET_PDEATHSIG = 1


class Pickled(list[bytes]):
    """A message in pieces. Large `bytes` within it are pieces as they stand, so they are not copied."""

    def __init__(self, message: object) -> None:
        pickle.dump(message, self, pickle.HIGHEST_PROTOCOL)

    def write(self, piece: bytes) -> None:
        self.append(piece)

    def send(self, connection: socket.socket) -> None:
        for piece in self:
            connection.sendall(piece)


def _reply(number: int, function: Callable[..., object], arguments: tuple[Any, ...]) -> Pickled:
    """An exception goes in parts, since pickle would call its constructor with the wrong arguments."""
    try:
        return Pickled((number, function(*arguments), None))
    except Exception as error:
        try:
            return Pickled((number, None, (type(error), error.args, vars(error))))
        except Exception:
            return Pickled((number, None, (RuntimeError, (repr(error),), {})))


def main(descriptor: int) -> None:
    if sys.platform == "linux":  # The end of the connection is not noticed while a call holds the interpreter lock.
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # These may be sent to all of `serve`'s group.
        signal.signal(number, lambda *_: None)
    gc.set_threshold(GC_THRESHOLD)
    connection, sending = socket.socket(fileno=descriptor), threading.Lock()
    threads = {LIGHT: ThreadPoolExecutor(_MAX_THREADS), BULKY: ThreadPoolExecutor(_MAX_BULKY_THREADS)}
    connection.set_inheritable(False)

    def call(*job: Any) -> None:
        reply = _reply(*job)
        with sending, suppress(OSError):
            reply.send(connection)

    with suppress(EOFError, OSError, pickle.UnpicklingError), connection.makefile("rb") as jobs:
        jobs.read(1)
        call(*pickle.load(jobs))
        gc.freeze()
        while kind := jobs.read(1):
            if kind == ALONE:
                call(*pickle.load(jobs))
            else:
                threads[kind].submit(call, *pickle.load(jobs))
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
