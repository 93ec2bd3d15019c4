"""Shows that `serve` is at work even while its loop cannot answer, as during one very slow decision.

A thread touches the socket's file after each second in which the loop has computed. So a `serve` that is stopped,
deadlocked or stuck on its disk shows nothing. A run or a hook looks at the file before it gives up.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from enforcer.base.paths import SOCKET

_LEAST_WORK_SECONDS = 0.005


def _own_clock() -> Callable[[], float]:
    """With it, another thread can read how long this one has computed. On macOS, it counts all but the reader."""
    if sys.platform == "linux":
        return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
    return lambda: time.process_time() - time.thread_time()


@contextmanager
def pulse(state: Path) -> Iterator[None]:
    def beat() -> None:
        worked = clock()
        while not ended.wait(1):
            if (now := clock()) > worked + _LEAST_WORK_SECONDS:
                with suppress(OSError):
                    os.utime(state / SOCKET)
            worked = now

    ended, clock = threading.Event(), _own_clock()
    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
