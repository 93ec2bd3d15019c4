"""The supervisor, as the worker calls it. A refusal or a failure is an `OSError`."""

import errno
import os
import select
import socket
import stat
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from enforcer.sandbox.brokered.interpreters import messages as m
from enforcer.sandbox.brokered.interpreters.messages import Status

_PIECE_BYTES, _LOOK_SECONDS = 1 << 20, 0.25
_NOWHERE, _RANDOM, _DISCARDED = "/dev/null", "/dev/urandom", 0


class Remote:
    def __init__(self, channel: socket.socket, meanwhile: Callable[[], None]) -> None:
        """A request that is held blocks the worker's loop, which can then do only what is done `meanwhile`."""
        self._channel, self._meanwhile, self._turn = channel, meanwhile, threading.Lock()
        self.mask = 0
        """All that any `umask` of this call has taken away."""

    def ask(self, request: m.Request, descriptors: Sequence[int] = ()) -> Any:
        data = m.encode(request)
        with self._turn:
            try:
                m.send(self._channel, data, descriptors)
                while not select.select([self._channel], [], [], _LOOK_SECONDS)[0]:
                    self._meanwhile()
                reply = m.decode_reply(m.receive(self._channel, []))
            except (OSError, EOFError):  # Nothing more can be decided.
                os._exit(126)
        if reply.error:
            raise OSError(reply.error, os.strerror(reply.error), getattr(request, "path", None))
        return reply.value


class Files:
    """As one command has them. Every path is absolute."""

    def __init__(self, remote: Remote, by: int) -> None:
        self._ask, self._remote, self.by = remote.ask, remote, by
        self._open: dict[str, int] = {}

    def examine(self, path: str, follow: bool = True) -> tuple[Status, str]:
        """With its real path; or for a link, with what that holds."""
        if path in (_NOWHERE, _RANDOM, "/dev"):
            return Status(stat.S_IFDIR | 0o755 if path == "/dev" else stat.S_IFREG | 0o666, 0, 0), path
        status, name = self._ask(m.Stat(path, follow))
        return Status(*status), name

    def mode(self, path: str, follow: bool = True) -> int:
        """Zero if nothing is there."""
        with suppress(OSError):
            return self.examine(path, follow)[0].mode
        return 0

    def read(self, path: str) -> bytes:
        if path in (_NOWHERE, _RANDOM):
            return os.urandom(_PIECE_BYTES * (path == _RANDOM))
        return bytes(self._ask(m.Read(self.by, path)))

    def listing(self, path: str) -> dict[str, Status]:
        return {name: Status(*status) for name, status in self._ask(m.List(self.by, path)).items()}

    def open(self, path: str, mode: Literal["w", "a", "x", "+"]) -> None:
        """This is what is decided. Then any number of writes can follow."""
        self.close(path)
        if len(self._open) >= 8:
            self.close(next(iter(self._open)))
        self._open[path] = _DISCARDED if path == _NOWHERE else self._ask(m.Open(self.by, path, mode, self._remote.mask))

    def write(self, path: str, data: bytes, offset: int | None = None) -> None:
        if path not in self._open:
            self.open(path, "a" if offset is None else "+")
        for at in range(0, len(data) if self._open[path] != _DISCARDED else 0, _PIECE_BYTES):
            self._ask(m.Write(self._open[path], data[at : at + _PIECE_BYTES], None if at else offset))

    def replace(self, path: str, data: bytes) -> None:
        self.open(path, "w")
        self.write(path, data)

    def close(self, *paths: str) -> None:
        for path in paths:
            if self._open.get(path):
                self._ask(m.Close(self._open[path]))
            self._open.pop(path, None)

    def close_all(self) -> None:
        self.close(*self._open)

    def change(self, kind: Any, path: str, other: str = "", number: int = 0) -> None:
        self._ask(m.Change(self.by, kind, path, other, number | self._remote.mask * (kind == "mkdir")))

    def make_directories(self, path: str) -> None:
        if not stat.S_ISDIR(self.mode(path)):
            if path.count("/") > m.MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path)
            if not self.mode(parent := os.path.dirname(path)):
                self.make_directories(parent)
            self.change("mkdir", path)

    def remove(self, path: str, recursive: bool) -> None:
        """As `rm -r` does, it goes on after an entry that it cannot remove."""
        if not stat.S_ISDIR(self.examine(path, follow=False)[0].mode):
            return self.change("unlink", path)
        failure = None
        for name in self.listing(path) if recursive else ():
            try:
                self.remove(f"{path}/{name}", True)
            except OSError as error:
                failure = failure or error
        if failure:
            raise failure
        return self.change("rmdir", path)

    def copy(self, source: str, path: str) -> None:
        is_new, data = not self.mode(path), self.read(source)
        self.replace(path, data)
        self.close(path)
        if is_new and (mode := self.mode(source) & 0o777) & 0o177 != 0o044:
            self.change("chmod", path, number=mode & 0o755)

    def move(self, source: str, path: str) -> None:
        try:
            return self.change("rename", source, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        status, target = self.examine(source, follow=False)
        if stat.S_ISDIR(status.mode):
            self.change("mkdir", path)
            for name in self.listing(source):
                self.move(f"{source}/{name}", f"{path}/{name}")
        elif stat.S_ISLNK(status.mode):
            self.change("symlink", path, target)
        else:
            self.copy(source, path)
        return self.remove(source, False)
