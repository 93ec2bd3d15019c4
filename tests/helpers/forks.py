"""Starts `enforcer` as a fork of a process that has already imported it, since imports are most of a command's time.

A fork is a real process, with its own environment, streams, signals and exit status. It shows nothing about start-up,
and /proc gives its parent's command line and environment. A test that is about those is marked `fresh`.
"""

import gc
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile

from tests.helpers.as_nobody import become_nobody

enabled = False
"""`tests/conftest.py` sets this for each test. Benchmarks and scripts never do."""

_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ")
_FIRST_ENVIRONMENT = dict(os.environ)
_NOT_PRELOADED = {"__main__", "sandbox", "strands", "demo", "doctor"}


def can_fork(cwd=None, env=None, **other_options):
    """Whether a fork would do for a `subprocess.Popen` with these options."""
    changed = (name for name, text in (env or os.environ).items() if _FIRST_ENVIRONMENT.get(name) != text)
    return enabled and not other_options and not any(name.startswith(_READ_AT_START) for name in changed)


@cache
def _parent():
    """It ends when this process does."""
    ours, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with its_end:
        command = [sys.executable, "-m", __name__]
        return ours, subprocess.Popen(
            command, stdin=its_end, cwd=Path(__file__).parents[2], env=_FIRST_ENVIRONMENT, stdout=subprocess.PIPE
        )


class Fork:
    """As much of `subprocess.Popen` as the tests use. `as_nobody` is what `become_nobody` takes."""

    def __init__(self, command, stdout=None, stderr=None, cwd=None, env=None, as_nobody=None):
        self.args, self.returncode = [*map(os.fsdecode, command)], None
        variables = {name: os.fsdecode(text) for name, text in (os.environ if env is None else env).items()}
        request = json.dumps([self.args, os.path.abspath(cwd or "."), variables, as_nobody]).encode()
        self._reports, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with its_end, open(os.devnull, "r+") as nothing:
            streams = nothing, stdout or nothing, stderr or nothing, its_end
            socket.send_fds(_parent()[0], [request], [stream.fileno() for stream in streams])
        self.pid = int(self._reports.recv(16))

    def _has_ended(self, timeout):
        if self.returncode is None:
            reports = select.poll()
            reports.register(self._reports, select.POLLIN)
            if reports.poll(timeout and timeout * 1000):
                with self._reports:
                    self.returncode = int(self._reports.recv(16))
        return self.returncode is not None

    def poll(self):
        self._has_ended(0)
        return self.returncode

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_forked(command, timeout, **options):
    """Like `subprocess.run` with `capture_output` and `text`."""
    reading, writing = os.pipe()
    with open(reading) as out, TemporaryFile("w+") as err, ThreadPoolExecutor(1) as reader:
        with open(writing, "w") as its_end:
            process = Fork(command, its_end, err, **options)
        printed = reader.submit(out.read)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        err.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, printed.result(), err.read())


def _preload(name):
    for inner in pkgutil.iter_modules(getattr(import_module(name), "__path__", ())):
        if inner.name not in _NOT_PRELOADED:
            with suppress(ImportError):  # It is left to fail in the forks that need it.
                _preload(f"{name}.{inner.name}")


def _next_request():
    """Returns only in a fork. Its parent, a fork too, reports its id and then its exit status."""
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 4)
        if not request:
            os._exit(0)
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    requests.detach()
    *streams, reports = descriptors
    pid = os.fork()
    for number, descriptor in enumerate(streams):
        if not pid:
            os.dup2(descriptor, number)
        os.close(descriptor)
    if not pid:
        os.close(reports)
        return json.loads(request)
    try:
        os.write(reports, b"%d" % pid)
        os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


if __name__ == "__main__":
    del sys.path[0]
    gc.disable()
    for package in ("compiler", "traces", "enforcer"):
        _preload(package)
    import_module("cedarpy")  # The compiler loads it only when it checks a policy.
    assert "enforcer.sandbox.linux.superuser" not in sys.modules, "it would take every fork for root"
    gc.freeze()
    gc.enable()
    sys.argv, cwd, variables, as_nobody = _next_request()
    sys.modules["__main__"].__package__ = sys.modules["__main__"].__spec__ = None  # As in the installed script.
    os.environ.clear()
    os.environ.update(variables)
    if as_nobody:
        become_nobody(as_nobody)
    os.chdir(cwd)
    import_module("enforcer.cli").main()
