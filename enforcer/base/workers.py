"""Processes for work that would hold up an event loop.

A thread will not do: it keeps the interpreter lock for the whole of a call into C, such as a parse, and it cannot be
stopped. `ProcessPoolExecutor` copies each message under that lock, cannot stop one call, and outlives a killed parent.

A *job* is a call of a module's function. Its arguments and its result are pickled, so what is large should be `bytes`,
which cost the loop nothing.
"""

import asyncio
import itertools
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

from msgspec import Struct

from enforcer.base.worker import ALONE, BULKY, BULKY_BYTES, LIGHT, Pickled

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

Job: TypeAlias = asyncio.Future

LARGE_BYTES = 64 << 10
"""A smaller message is dealt with on the loop, in about the time that it would take to send it away."""

_LONG_SECONDS = 0.1
"""A process that has had a job for this long gets no other, unless all have. Then one more is started."""


class JobFailed(Exception):
    """A job has given no result. The text says why, after "since"."""


class _Running(Struct):
    job: "Job[Any]"
    since: float
    time_limit: float | None
    timer: asyncio.TimerHandle | None = None


class _Worker:
    """One process. Two threads write to it and read from it, and all else happens on the loop."""

    def __init__(self, retired: Callable[["_Worker"], None]) -> None:
        self._loop, self._retired = asyncio.get_running_loop(), retired
        self.running: dict[int, _Running] = {}
        self.is_ready = self._is_retired = False
        self._numbers, self._outbox = itertools.count(), SimpleQueue[Pickled | None]()
        self._connection, its_end = socket.socketpair()
        with its_end:
            command = [sys.executable, "-P", "-m", "enforcer.base.worker", str(its_end.fileno())]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[its_end.fileno()])
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._writer.start()
        self._reader.start()

    def submit(
        self, function: Callable[..., T], arguments: tuple[Any, ...], time_limit: float | None, is_alone: bool = False
    ) -> "Job[T]":
        message = Pickled((number := next(self._numbers), function, arguments))
        message[0] = (ALONE if is_alone else BULKY if sum(map(len, message)) > BULKY_BYTES else LIGHT) + message[0]
        self._outbox.put(message)
        self.running[number] = running = _Running(self._loop.create_future(), self._loop.time(), time_limit)
        running.job.add_done_callback(_note_failure)
        if self.is_ready or number == 0:
            self._time(number, running)
        return running.job

    def _time(self, number: int, running: _Running) -> None:
        if running.time_limit is not None:
            running.timer = self._loop.call_later(running.time_limit, self._overdue, number, running.time_limit)

    def _overdue(self, number: int, seconds: float) -> None:
        """A thread cannot be stopped, so the process is, once its other jobs are over."""
        self.retire()
        self._end(number, None, JobFailed(f"it did not finish within {seconds:g} seconds"))

    def _write(self) -> None:
        with suppress(OSError):
            while message := self._outbox.get():
                message.send(self._connection)
                del message

    def _read(self) -> None:
        with suppress(Exception), self._connection.makefile("rb") as replies:
            while True:
                self._loop.call_soon_threadsafe(self._replied, *pickle.load(replies))
        self._process.kill()
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()
        why = f"the worker process has ended with status {self._process.wait()}"
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.stop, JobFailed(why))

    def _replied(self, number: int, result: object, failure: tuple[type[Exception], Any, Any] | None) -> None:
        error = None
        if failure:
            error = failure[0].__new__(failure[0])
            error.args = failure[1]
            vars(error).update(failure[2])
        self._end(number, result, error)

    def _end(self, number: int, result: object, error: Exception | None) -> None:
        if (running := self.running.pop(number, None)) is None:
            return
        if running.timer:
            running.timer.cancel()
        if not running.job.done():
            running.job.set_exception(error) if error else running.job.set_result(result)
        if number == 0 and error:
            self.stop(error if isinstance(error, JobFailed) else JobFailed(str(error)))
        elif number == 0:
            self.is_ready = True
            for waiting in self.running.items():
                self._time(*waiting)
        if self._is_retired and not self.running:
            self._kill()

    def _kill(self) -> None:
        self._process.kill()
        with suppress(OSError):  # A child of the process may have its end open.
            self._connection.shutdown(socket.SHUT_RDWR)

    def retire(self) -> None:
        """It gets no more jobs, and ends after its last."""
        self._is_retired = True
        self._retired(self)
        if not self.running:
            self._kill()

    def stop(self, error: JobFailed) -> None:
        self.retire()
        for number in [*self.running]:
            self._end(number, None, error)

    @property
    def has_long_job(self) -> bool:
        oldest = next(iter(self.running.values()), None)
        return oldest is not None and self._loop.time() > oldest.since + _LONG_SECONDS

    def join(self) -> None:
        self._reader.join()

    @property
    def has_ended(self) -> bool:
        return not self._reader.is_alive()


def _note_failure(job: "Job[Any]") -> None:
    """Or asyncio would log the failure of a job that nobody waits for any more."""
    if not job.cancelled():
        job.exception()


class Workers:
    """Up to `most` processes, each started when it is needed. Each first calls `prepare`, within `time_to_prepare`."""

    def __init__(self, most: int, prepare: Callable[[], object] = int, time_to_prepare: float | None = None) -> None:
        self._most, self._prepare, self._time_to_prepare = most, prepare, time_to_prepare
        self._active: list[_Worker] = []
        self._started: list[_Worker] = []
        self._closed: JobFailed | None = None
        self._turns, self._alone = asyncio.Semaphore(most), set[Job[Any]]()

    def _add(self) -> None:
        worker = _Worker(self._retired)
        self._active.append(worker)
        self._started = [*(other for other in self._started if not other.has_ended), worker]
        worker.submit(self._prepare, (), self._time_to_prepare)

    def _retired(self, worker: _Worker) -> None:
        self._active = [other for other in self._active if other is not worker]

    def start(self, count: int = 1) -> None:
        """Work is likely to come, so it need not wait for a process to start."""
        with suppress(OSError):  # The first job will report it.
            while len(self._active) < count and not self._closed:
                self._add()

    def _least_busy(self) -> _Worker:
        if not self._active:
            self._add()
        worker = min(self._active, key=lambda one: (not one.is_ready, one.has_long_job, len(one.running)))
        if worker.has_long_job and all(one.is_ready for one in self._active):
            self.start(min(len(self._active) + 1, self._most))
        return worker

    def submit(self, function: Callable[[*Ts], T], *arguments: *Ts, time_limit: float | None = None) -> "Job[T]":
        """The job raises what the function does, or `JobFailed`. Its time runs from when its process is ready."""
        try:
            if not (error := self._closed):
                return self._least_busy().submit(function, arguments, time_limit)
        except OSError as cause:
            error = JobFailed(f"no worker process could be started: {cause.strerror}")
        failed: Job[T] = asyncio.get_running_loop().create_future()
        failed.set_exception(error)
        _note_failure(failed)
        return failed

    async def _call_alone(self, function: Callable[..., T], arguments: tuple[Any, ...], time_limit: float) -> T:
        try:
            await asyncio.wait_for(self._turns.acquire(), time_limit)
        except TimeoutError:
            raise JobFailed(f"no worker process was free for {time_limit:g} seconds") from None
        try:
            if self._closed:
                raise self._closed
            if not (free := [worker for worker in self._active if worker.running.keys() <= {0}]):
                self._add()
            worker = max(free or self._active[-1:], key=lambda one: one.is_ready)
            return await worker.submit(function, arguments, time_limit, is_alone=True)
        except OSError as cause:
            raise JobFailed(f"no worker process could be started: {cause.strerror}") from None
        finally:
            self._turns.release()

    def submit_alone(self, function: Callable[[*Ts], T], *arguments: *Ts, time_limit: float) -> "Job[T]":
        """For code that may not be safe in threads. It has a process to itself, and may wait as long again for one."""
        self._alone.add(job := asyncio.ensure_future(self._call_alone(function, arguments, time_limit)))
        job.add_done_callback(self._alone.discard)
        job.add_done_callback(_note_failure)
        return job

    @property
    def is_open(self) -> bool:
        return not self._closed

    @property
    def is_running(self) -> bool:
        return not all(worker.has_ended for worker in self._started)

    def retire(self) -> None:
        """The processes end once they have finished the jobs that they have, and no other is taken."""
        self._closed = JobFailed("its worker processes have been retired")
        for worker in self._active:
            worker.retire()

    async def close(self, why: str) -> None:
        """Fails every job, and lets whoever waited for one deal with that."""
        self._closed = JobFailed(why)
        for worker in self._started:
            worker.stop(self._closed)
        for worker in self._started:
            worker.join()
        await asyncio.gather(*self._alone, return_exceptions=True)
        await asyncio.sleep(0)
