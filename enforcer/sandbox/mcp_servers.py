"""The broker between the agent and each stdio MCP server of a run."""

import os
from collections.abc import Callable
from functools import partial

from enforcer.ipc.link import Link
from enforcer.ipc.mcp_handover import Brokered
from enforcer.sandbox.listeners import Reports
from enforcer.sandbox.notices import Notices
from enforcer.sandbox.plan.planner import Spec


class Brokers:
    """Each is known by the process that stands in for its server."""

    def __init__(
        self,
        link: Link,
        notices: Notices,
        watch: Callable[[int, Callable[[], None]], None],
        unwatch: Callable[[int], None],
    ) -> None:
        self._link, self._notices, self._watch, self._unwatch = link, notices, watch, unwatch
        self._open: dict[int, tuple[Brokered, Reports]] = {}
        self._afterwards: dict[int, Callable[[], None]] = {}

    def insert(self, stand_in: int, server: Spec, streams: list[int]) -> None:
        """Puts the server's own input and output in the place of the caller's, among `streams`."""
        assert server.tool and server.timeout
        brokered = Brokered(self._link, server.tool, server.timeout, streams[0], streams[1])
        callers, streams[:2] = streams[:2], brokered.streams
        if server.is_muted:
            callers.append(streams[2])
            streams[2] = os.open(os.devnull, os.O_WRONLY)
        streams += callers  # They are closed with the rest.
        self._open[stand_in] = brokered, Reports(brokered.reports, self._notices)
        self._watch(brokered.reports.fileno(), partial(self._hear, stand_in))

    def rename(self, old: int, new: int) -> None:
        if old in self._open:
            self._open[new] = self._open.pop(old)
            self._unwatch(descriptor := self._open[new][0].reports.fileno())
            self._watch(descriptor, partial(self._hear, new))

    def _hear(self, stand_in: int) -> None:
        if not self._open[stand_in][1].hear():
            self._close(stand_in)

    def after(self, stand_in: int, finish: Callable[[], None]) -> None:
        """The caller must not find that its server has ended before it has all that the server said."""
        if stand_in in self._open:
            self._afterwards[stand_in] = finish
        else:
            finish()

    def ended(self, pid: int) -> None:
        for brokered, _ in self._open.values():
            brokered.copiers = [copier for copier in brokered.copiers if copier != pid]
        self._afterwards.pop(pid, None)
        if pid in self._open:
            self._close(pid)

    def _close(self, stand_in: int) -> None:
        brokered, reports = self._open.pop(stand_in)
        reports.hear()
        self._unwatch(brokered.reports.fileno())
        brokered.close()
        self._afterwards.pop(stand_in, lambda: None)()

    def close(self) -> None:
        for stand_in in [*self._open]:
            self.ended(stand_in)
