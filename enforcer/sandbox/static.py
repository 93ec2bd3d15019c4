"""A sandbox whose rights are fixed when it starts. `linux.static` and `macos` each build one from this description."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from enforcer.sandbox.listeners import Ports
from enforcer.sandbox.plan.layout import READ, RUN, Layout


class Static(Struct, frozen=True):
    layout: Layout
    """Only what is free in it can be had. It has no devices, which each platform adds."""
    links: dict[str, str]
    starts_anything: bool
    """Whether whatever can be read can also be started."""
    ports: Ports
    """Those of the loopback that it can reach."""
    socket: str | None = None
    """The one through which it can ask for a shell."""

    def rights(self, path: str) -> int:
        free = zone.free if (zone := self.layout.zone(path)).is_seen else 0
        return free | RUN * bool(self.starts_anything and free & READ)

    def paths(self) -> list[str]:
        """Each at which the rights may change, after those above it."""
        return [*dict.fromkeys(entry.path for entry in self.layout.entries)]


class Command(Struct, frozen=True):
    program: str
    argv: Sequence[str]
    env: dict[str, str]
    directory: str
    streams: Sequence[int] = (0, 1, 2)
    group: int | None = None
    """The process group to join, if it is in this session; or 0 for a session of its own."""
    limits: dict[int, tuple[int, int]] = {}
    """The soft and the hard, by their `RLIMIT_` numbers."""


class Running(Protocol):
    pid: int
    """A child of this process."""

    def end(self) -> None:
        """Kill whatever is left in the sandbox."""


class Platform(Protocol):
    processes: int
    """How many of its own it keeps for each sandbox."""

    @property
    def ports(self) -> Ports:
        """Where each listener is."""

    def check(self, sandbox: Static) -> None:
        """Raises `InputError` if it cannot be built as it is described."""

    def start(self, sandbox: Static, command: Command) -> Running: ...

    def close(self) -> None: ...
