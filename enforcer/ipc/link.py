"""The connection of `run` or `enforcer mcp` to the state directory's `serve`, which it starts if there is none."""

import os
import select
import socket
import struct
import sys
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self

import msgspec

from enforcer.base.paths import HANDOVER_SOCKET, socket_address
from enforcer.base.types import PolicyError
from enforcer.config.packs import packs_for
from enforcer.ipc.messages import (
    RELEASED,
    Answer,
    Attach,
    AttachReply,
    Decide,
    Handover,
    LimitReached,
    OpenBuffer,
    Recheck,
    Refuse,
    Released,
    Report,
    Trust,
    Withdraw,
)
from ingest.errors import InputError, StateError
from ingest.paths import as_text
from ingest.text import read_text

ASKED_BEFORE_BUFFERING = 200
"""To load the evaluator takes about as long as this many round trips, so a short run does without."""

_ANSWER_SECONDS = 30
_ATTACH_SECONDS = 120
_READY = "enforcer: listening on "

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Answer).decode


_Question = Decide | Report | Refuse | Trust | Withdraw | Recheck | LimitReached


class Shortcut(Protocol):
    """Does without `serve` where it can."""

    def answer(self, message: object, name: Hashable) -> Answer | None: ...

    def repeat(self, name: Hashable) -> bool: ...


class Lost(StateError):
    """No more verdicts can be had, so the agent must stop."""


def _lost(error: OSError | None) -> Lost:
    is_silent = isinstance(error, BlockingIOError)
    return Lost(f"`enforcer serve` has {f'not answered for {_ANSWER_SECONDS} seconds' if is_silent else 'ended'}")


def policy_texts(files: dict[str, str], state: Path, config: str | None) -> dict[str, str]:
    for path in [*map(os.path.abspath, files.values()), str(state)]:
        if as_text(path) != path:
            raise InputError(f"{as_text(path)} is not UTF-8, so it cannot hold a policy or a log; use another place")
    for name in files.values():
        if os.path.exists(name) and not os.path.isfile(name) and name != os.devnull:
            raise InputError(f"{name} must be a regular file, since `serve` reads it too")
    texts = {part: read_text(Path(name), name) for part, name in files.items()}
    return texts | {"packs": packs} if (packs := packs_for(files["policy"], config)) else texts


class Link:
    def __init__(self, state: Path, session: str) -> None:
        self._state, self.session = state, session
        self.released: list[Released] = []
        """Those that have come, for whoever waits for them to take."""
        self._unread = b""
        self._shortcut: Shortcut | None = None
        self._make_shortcut: Callable[[], Shortcut] | None = None
        self._asked = 0
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # Python's own time-outs cost a call each.
                self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _ANSWER_SECONDS, 0))
            with socket_address(state) as address:
                self.socket.connect(address)
        except OSError:
            self.socket.close()
            raise

    def exchange(self, message: Attach | OpenBuffer | _Question) -> bytes:
        try:
            self.socket.sendall(_encode(message) + b"\n")
        except OSError as error:
            raise _lost(error) from None
        while not (line := self.hear()):
            pass
        return line

    def hear(self) -> bytes:
        """Reads once, and returns an answer if that completes one."""
        try:
            if not (chunk := self.socket.recv(65536)):
                raise _lost(None)
        except OSError as error:
            raise _lost(error) from None
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        answer = b""
        for line in lines:
            if line.startswith(RELEASED):
                self.released.append(msgspec.json.decode(line, type=Released))
            else:
                answer = line
        return answer

    def once_busy(self, make_shortcut: Callable[[], Shortcut]) -> None:
        self._make_shortcut = make_shortcut

    def repeat(self, name: Hashable) -> bool:
        """Whether the `Decide` that was sent under this name has been allowed and recorded once more."""
        return self._shortcut is not None and self._shortcut.repeat(name)

    def send(self, message: _Question, name: Hashable = None) -> Answer:
        """`name` is for a `Decide` that is `done`. The same name must always stand for the same message."""
        if self._make_shortcut and self._asked >= ASKED_BEFORE_BUFFERING:
            make, self._make_shortcut = self._make_shortcut, None
            with suppress(Exception):  # enforcer has been removed or upgraded since the run began.
                self._shortcut = make()
        if self._shortcut and (answer := self._shortcut.answer(message, name)):
            return answer
        self._asked += len(message.steps) if isinstance(message, Decide) else 1
        return _decode(self.exchange(message))

    @cached_property
    def certificate(self) -> bytes:
        return self.send(Trust()).certificate.encode()

    def hand_over(self, handover: Handover, reports: socket.socket, *descriptors: int) -> None:
        """`serve` attends to `descriptors` until the other end of `reports` is closed."""
        try:
            with socket.socket(socket.AF_UNIX) as connection, socket_address(self._state, HANDOVER_SOCKET) as address:
                connection.connect(address)
                socket.send_fds(connection, [_encode(handover)], [reports.fileno(), *descriptors])
        except OSError as error:
            raise Lost(f"`enforcer serve` cannot be reached: {error.strerror}") from None


class _Starter:
    """A `serve` that is starting. While another holds the state directory, it waits, until this is closed."""

    def __init__(self, state: Path, files: dict[str, str], observe: bool, say: Callable[[str], None]) -> None:
        named = [f"{part}={os.path.abspath(name)}" for part, name in files.items()] + ["observe=yes"] * observe
        command = [sys.executable, "-P", "-m", "enforcer.server.transient", f"state={state}", *named]
        (its_input, self._wanted), (self._said, its_errors) = os.pipe(), os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, its_input, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, its_errors, 2),
        ]
        self._pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=streams)
        os.close(its_input)
        os.close(its_errors)
        self._say, self._text, self._ready = say, b"", False

    def wait(self) -> bool:
        """Wait a little, and pass on its warnings. Returns False once it has been ready and has gone."""
        if select.select([self._said], [], [], 0.05)[0]:
            chunk = os.read(self._said, 65536)
            self._text += chunk
            if not chunk and not self._ready:
                self._fail()
            self._pass_on()
            return bool(chunk)
        return True

    def _pass_on(self) -> None:
        text = self._text.decode(errors="replace")
        self._ready = self._ready or _READY in text
        # An error comes without the prefix, and is left for `_fail`.
        if text.startswith("enforcer: ") and text.endswith("\n") and "\nerror" not in text:
            self._text = b""
            for message in f"\n{text}".split("\nenforcer: ")[1:]:
                if not message.startswith(("policy ", "listening on ")):
                    self._say(message.rstrip("\n"))

    def _fail(self) -> None:
        status, text = os.waitpid(self._pid, 0)[1], self._text.decode(errors="replace").strip()
        if os.waitstatus_to_exitcode(status) == 2:
            raise PolicyError([text])
        raise StateError(f"`enforcer serve` could not start: {text.removeprefix('error: ') or 'it was killed'}")

    def close(self) -> None:
        while not self._ready and select.select([self._said], [], [], 0)[0] and (chunk := os.read(self._said, 65536)):
            self._text += chunk
            self._pass_on()
        os.close(self._wanted)
        os.close(self._said)


class Attaching:
    """Attaches in two steps, so that other work can be done while a `serve` starts."""

    def __init__(self, state: Path, files: dict[str, str], greeting: Attach, say: Callable[[str], None]) -> None:
        """`files` are the config, and the policy and its schemas by their names in `compiler.Sources`."""
        self._state, self._files, self._greeting, self._say = state, files, greeting, say
        self._starter: _Starter | None = None
        self._attached: tuple[Link, AttachReply] | None = None

    def __enter__(self) -> Self:
        self._try()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._starter:
            self._starter.close()

    def _try(self) -> None:
        # A `serve` that is ending may accept a connection and then drop it.
        with suppress(FileNotFoundError, NotADirectoryError, ConnectionRefusedError, Lost):
            link = Link(self._state, self._greeting.session)
            welcome = msgspec.json.decode(link.exchange(self._greeting), type=AttachReply)
            if welcome.error:
                raise InputError(f"cannot attach to the `enforcer serve` that is using {self._state}: {welcome.error}")
            if not welcome.ending:
                self._attached = link, welcome
                return
        if "policy" not in self._files:
            raise StateError(f"no `enforcer serve` is running in {self._state}; start one, or give --policy FILE")
        self._starter = self._starter or _Starter(self._state, self._files, self._greeting.observe, self._say)

    def finish(self) -> tuple[Link, AttachReply]:
        deadline = time.monotonic() + _ATTACH_SECONDS
        while not self._attached:
            if time.monotonic() > deadline:
                raise StateError(f"no `enforcer serve` has answered in {self._state} for {_ATTACH_SECONDS} seconds")
            if self._starter and not self._starter.wait():
                self._starter.close()
                self._starter = None
            self._try()
        return self._attached
