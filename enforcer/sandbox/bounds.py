"""Holds a run to its `[limits]`. The kernel bounds a file's size. The rest are sampled, which needs no privilege."""

import os
import resource
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from enforcer.base.logging import say
from enforcer.config.limits import Limits
from enforcer.ipc.link import Link
from enforcer.ipc.messages import LimitReached
from ingest.times import duration_text

KILLED = 137
SAMPLE_SECONDS = 0.1
_THREADS_OF_A_PROCESS, _SPARE_THREADS = 32, 256
_OWN_DESCRIPTORS = 65_536


def _kernel_limits(limits: Limits) -> dict[int, tuple[int, int]]:
    """For a sandbox's first process. Linux counts threads, in each sandbox, which stops a fork bomb between samples."""
    threads = limits.processes and sys.platform == "linux" and limits.processes * _THREADS_OF_A_PROCESS + _SPARE_THREADS
    found = {resource.RLIMIT_NOFILE: resource.getrlimit(resource.RLIMIT_NOFILE)}
    for kind, most in ((resource.RLIMIT_FSIZE, limits.file_size), (resource.RLIMIT_NPROC, threads)):
        soft, hard = (most if now == resource.RLIM_INFINITY else min(now, most) for now in resource.getrlimit(kind))
        found |= {kind: (soft, hard)} if most else {}
    return found


def apply(kernel: dict[int, tuple[int, int]]) -> None:
    for kind, both in kernel.items():
        resource.setrlimit(kind, both)


class Bounds:
    def __init__(self, limits: Limits, link: Link) -> None:
        """Whatever this process has started so far, such as `serve`, is not the run's."""
        self.limits, self.kernel, self._link = limits, _kernel_limits(limits), link
        # This process holds descriptors for all of the run's, each of which gets the operator's limit.
        soft, hard = self.kernel[resource.RLIMIT_NOFILE]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OWN_DESCRIPTORS)), hard))
        self._measures = bool(limits.cpu_time or limits.memory or limits.processes)
        self.is_sampling = self._measures or bool(limits.wall_time)
        self._started = self._due = time.monotonic()
        self._said: set[str] = set()
        self._seconds: dict[Any, float] = {}
        """What each process had used when it was last seen."""
        if self.is_sampling:
            import psutil

            self._psutil, self._self = psutil, psutil.Process()
            self._seconds_of_gone, self._reaped = 0.0, sum(self._self.cpu_times()[2:4])
            is_watcher = os.fork() == 0
            self._others = {*self._self.children()}
            if is_watcher:
                self._watch()

    def _watch(self) -> NoReturn:
        """`run` stops when its agent does, while the agent's children may run on. This wakes it to end them."""
        try:
            os.setsid()
            for name in os.listdir("/dev/fd"):
                with suppress(OSError):
                    os.close(int(name))
            while os.getppid() == self._self.pid:
                if self._self.status() == self._psutil.STATUS_STOPPED and self._exceeded(time.monotonic(), 0):
                    os.kill(self._self.pid, signal.SIGCONT)
                time.sleep(2 * SAMPLE_SECONDS)
        finally:
            os._exit(0)

    def _hit(self, limit: str, bound: str, effect: str) -> None:
        if limit not in self._said:
            self._said.add(limit)
            say(text := f"the limit `limits.{limit}` ({bound}) was hit, so {effect}")
            self._link.send(LimitReached(limit, text))

    def file_too_large(self) -> None:
        if self.limits.file_size:
            self._hit("file_size", f"{self.limits.file_size:,} bytes", "a write has failed")

    def admits_size(self, size: int) -> bool:
        """For what this process does to a file in a sandbox's place."""
        if is_over := 0 < self.limits.file_size < size:
            self.file_too_large()
        return not is_over

    def _processes(self) -> list[Any]:
        found = {*self._self.children(recursive=True)} - self._others
        for other in self._others:
            with suppress(self._psutil.Error):
                found -= {*other.children(recursive=True)}
        return [*found]

    def _cpu(self, processes: list[Any]) -> float:
        """The larger of two counts: a parent need not collect its children's times, and a sample misses brief ones."""
        collected, seconds = sum(self._self.cpu_times()[2:4]) - self._reaped, {}
        for process in processes:
            with suppress(self._psutil.Error):
                times = process.cpu_times()
                seconds[process], collected = sum(times[:2]), collected + sum(times[:4])
        self._seconds_of_gone += sum(used for process, used in self._seconds.items() if process not in seconds)
        self._seconds = seconds
        return float(max(collected, self._seconds_of_gone + sum(seconds.values())))

    def _memory(self, processes: list[Any], is_exact: bool) -> int:
        """Counting shared pages only once is slow."""
        total = 0
        for process in processes:
            with suppress(self._psutil.Error):
                size = process.memory_info().rss
                with suppress(self._psutil.AccessDenied):
                    size = getattr(process.memory_full_info(), "pss", size) if is_exact else size
                total += size
        return total

    def _exceeded(self, now: float, own: int) -> tuple[str, str] | None:
        limits = self.limits
        if limits.wall_time and now - self._started > limits.wall_time:
            return "wall_time", duration_text(limits.wall_time)
        processes = self._processes() if self._measures else []
        if 0 < limits.processes < len(processes) - own and sum(map(self._is_alive, processes)) - own > limits.processes:
            return "processes", f"{limits.processes:,}"
        if limits.cpu_time and self._cpu(processes) > limits.cpu_time:
            return "cpu_time", duration_text(limits.cpu_time)
        if limits.memory and all(self._memory(processes, is_exact) > limits.memory for is_exact in (False, True)):
            return "memory", f"{limits.memory:,} bytes"
        return None

    def _is_alive(self, process: Any) -> bool:
        with suppress(self._psutil.Error):
            return bool(process.status() != self._psutil.STATUS_ZOMBIE)
        return False

    def must_stop(self, own: int) -> bool:
        """`own` is how many of the processes only keep the sandboxes going."""
        if (now := time.monotonic()) < self._due:
            return False
        exceeded = self._exceeded(now, own)
        self._due = now + max(SAMPLE_SECONDS, min(1, 10 * (time.monotonic() - now)))
        if exceeded:
            self._hit(*exceeded, "the run was stopped")
        return bool(exceeded)
