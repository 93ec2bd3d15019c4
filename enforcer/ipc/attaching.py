"""Attaches `run` or `enforcer mcp` to the state directory's `serve`, and starts a transient one if there is none."""

import os
import select
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from enforcer.base.types import PolicyError
from enforcer.ipc.link import Link, Lost
from enforcer.ipc.messages import Attach, AttachReply
from ingest.errors import InputError, StateError

_ATTACH_SECONDS = 120
_READY = "enforcer: listening on "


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
