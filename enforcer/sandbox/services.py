"""The listeners on a sandbox's loopback: for telemetry, the gateway and tool calls. `serve` gets each when needed."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, get_args

import msgspec

from enforcer.ipc.link import Link, Lost
from enforcer.ipc.messages import Denial, Handover
from enforcer.sandbox.judge import Denied
from enforcer.sandbox.notices import Notices

_Kind = Literal["telemetry", "gateway", "tools"]
_KINDS: tuple[_Kind, ...] = get_args(_Kind)


class Reports:
    """The denials that `serve` reports on what it was handed."""

    def __init__(self, connection: socket.socket, notices: Notices) -> None:
        self.connection, self._notices, self._heard = connection, notices, b""

    def hear(self) -> bool:
        """False once `serve` has hung up."""
        try:
            data = self.connection.recv(1 << 20, socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        *lines, self._heard = (self._heard + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # One may be cut short if they came faster than they were read.
                if (told := msgspec.json.decode(line, type=Denial)).is_held:
                    self._notices.tell(told.reason)
                else:
                    self._notices.denied(Denied(told.action, told.target, told.rules, told.reason), 0, None)
        return bool(data)


class Services:
    def __init__(
        self,
        listeners: list[socket.socket],
        link: Link,
        notices: Notices,
        watch: Callable[[int, Callable[[], None]], None],
        unwatch: Callable[[int], None],
        token: str | None = None,
    ) -> None:
        """Only the agent's sandbox has the third listener. With a `token`, the gateway's clients must give it."""
        self._token = token
        self._listeners, self._link, self._notices = listeners, link, notices
        self._watch, self._unwatch = watch, unwatch
        self._reports: list[Reports] = []
        for kind, listener in zip(_KINDS, listeners, strict=False):
            watch(listener.fileno(), partial(self._hand_over, kind, listener))

    def _hand_over(self, kind: _Kind, listener: socket.socket) -> None:
        self._unwatch(listener.fileno())
        ours, its_end = socket.socketpair()
        with listener, its_end:
            self._link.hand_over(Handover(kind, self._link.session, token=self._token), its_end, listener.fileno())
        self._reports.append(reports := Reports(ours, self._notices))
        self._watch(ours.fileno(), partial(self._hear, reports))

    def _hear(self, reports: Reports) -> None:
        if not reports.hear():
            raise Lost("`enforcer serve` has ended")

    def close(self) -> None:
        for reports in self._reports:
            reports.hear()
        for server in (*self._listeners, *(reports.connection for reports in self._reports)):
            self._unwatch(server.fileno())
            server.close()
