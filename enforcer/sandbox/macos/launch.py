"""Starts a program under `sandbox-exec`. A profile is inherited and cannot be applied twice, so this stays outside."""

import fcntl
import os
import signal
import socket
import stat
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from enforcer.sandbox import bounds
from enforcer.sandbox.listeners import LISTENERS, Sockets
from enforcer.sandbox.macos.profile import canonical, profile
from enforcer.sandbox.static import Command, Static
from ingest.errors import StateError

SANDBOX_EXEC = "/usr/bin/sandbox-exec"


def _files_behind(streams: list[int]) -> list[str]:
    regular = (stream for stream in streams if stat.S_ISREG(os.fstat(stream).st_mode))
    asking = getattr(fcntl, "F_GETPATH", None)
    names = (fcntl.fcntl(stream, asking, bytes(1024)).partition(b"\0")[0] for stream in regular) if asking else ()
    return [canonical(os.fsdecode(name)) for name in names]


class Sandboxed:
    def __init__(self, process: subprocess.Popen[bytes], has_group: bool) -> None:
        self.pid, self._process, self._has_group = process.pid, process, has_group
        process.returncode = 0  # The supervisor waits for it, so `subprocess` must not.

    def end(self) -> None:
        """What has left the process group lives on, still in its sandbox."""
        with suppress(OSError):
            if self._has_group:
                os.killpg(self.pid, signal.SIGKILL)
            elif not os.waitpid(self.pid, os.WNOHANG)[0]:
                os.kill(self.pid, signal.SIGKILL)


class MacOS:
    """Every sandbox shares the machine's loopback, and so one set of listeners."""

    processes = 0

    def __init__(self, home: str, serve_on: Callable[[Sockets], Callable[[], None]]) -> None:
        sockets = {kind: socket.create_server(("127.0.0.1", 0), backlog=128) for kind in LISTENERS}
        self._home, self.ports = home, {kind: listener.getsockname()[1] for kind, listener in sockets.items()}
        self.close = serve_on(sockets)

    def check(self, sandbox: Static) -> None:
        profile(sandbox, self._home, "/", [])

    def start(self, sandbox: Static, command: Command) -> Sandboxed:
        text, streams = (
            profile(sandbox, self._home, command.directory, _files_behind([*command.streams])),
            command.streams,
        )
        # The loader would heed these in `sandbox-exec` itself, before there is any sandbox.
        env = {name: value for name, value in command.env.items() if not name.startswith(("DYLD_", "LD_"))}
        # `sandbox-exec` would give a program its path for a first word.
        naming = ["/bin/bash", "-pc", 'exec -a "$0" "$@"', command.argv[0]] if sandbox.starts_anything else []
        try:
            process = subprocess.Popen(
                [SANDBOX_EXEC, "-p", text, *naming, command.program, *command.argv[1:]],
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                cwd=command.directory,
                env=env | {"PWD": command.directory},
                start_new_session=command.group == 0,
                preexec_fn=partial(bounds.apply, command.limits) if command.limits else None,
            )
        except OSError as error:
            raise StateError(f"the sandbox cannot be built, so nothing was started: {error}") from None
        return Sandboxed(process, command.group == 0)
