"""The two servers on a sandbox's loopback: the gateway and the telemetry sink. Each starts with its first client."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from enforcer.attachment import Denial
from enforcer.sandbox.judge import Denied
from enforcer.sandbox.link import Link, Lost
from enforcer.sandbox.notices import Notices

_SINK_LISTENER = 3


class Services:
    def __init__(
        self,
        telemetry: socket.socket,
        gateway: socket.socket,
        link: Link,
        notices: Notices,
        watch: Callable[[int, Callable[[], None]], None],
        unwatch: Callable[[int], None],
    ) -> None:
        self.telemetry, self._gateway, self._link, self._notices = telemetry, gateway, link, notices
        self._watch, self._unwatch = watch, unwatch
        self._sink: int | None = None
        self._heard: bytes | None = None
        watch(telemetry.fileno(), self._start_sink)
        watch(gateway.fileno(), self._start_gateway)

    def _start_sink(self) -> None:
        self._unwatch(self.telemetry.fileno())
        its_input, self._sink = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, its_input, 0),
            (os.POSIX_SPAWN_DUP2, self.telemetry.fileno(), _SINK_LISTENER),
            *((os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)),
        ]
        command = [sys.executable, "-P", "-m", "enforcer.sandbox.sink"]
        os.posix_spawn(sys.executable, command, os.environ, file_actions=streams, setsid=True, setsigmask=())
        os.close(its_input)

    def _start_gateway(self) -> None:
        self._unwatch(self._gateway.fileno())
        with self._gateway as listener:
            self._gateway, self._heard = self._link.hand_over(listener), b""
        self._watch(self._gateway.fileno(), self._hear_of_denials)

    def _hear_of_denials(self) -> None:
        with suppress(BlockingIOError):
            if not (data := self._gateway.recv(1 << 20, socket.MSG_DONTWAIT)):
                raise Lost("`enforcer serve` has ended")
            *lines, self._heard = ((self._heard or b"") + data).split(b"\n")
            for line in lines:
                with suppress(ValueError):  # One may be cut short if they came faster than they were read.
                    self._notices.denied(
                        Denied(*msgspec.structs.astuple(msgspec.json.decode(line, type=Denial))), 0, None
                    )

    def close(self) -> None:
        if self._heard is not None:
            with suppress(Lost, OSError):
                self._hear_of_denials()
        for server in (self.telemetry, self._gateway):
            self._unwatch(server.fileno())
            server.close()
        if self._sink is not None:
            os.close(self._sink)
