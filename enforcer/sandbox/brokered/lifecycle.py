"""A brokered run, on this machine's kind of static sandbox."""

import itertools
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress

from enforcer.ipc.link import Link
from enforcer.sandbox.bounds import Bounds
from enforcer.sandbox.brokered.arrangement import Arrangement
from enforcer.sandbox.brokered.supervisor import Supervisor
from enforcer.sandbox.judge import Project
from enforcer.sandbox.listeners import Sockets
from enforcer.sandbox.notices import Notices
from enforcer.sandbox.plan import places
from enforcer.sandbox.plan.planner import Plan
from enforcer.sandbox.static import Platform


def _platform(plan: Plan, serve_on: Callable[[Sockets], Callable[[], None]]) -> Platform:
    if places.PLATFORM == "macos":
        from enforcer.sandbox.macos.launch import MacOS

        return MacOS(plan.home, serve_on)
    from enforcer.sandbox.linux.static import Linux

    return Linux(plan, serve_on)


def _remove(folder: str) -> None:
    """The agent has filled it, to any depth and with any modes. Each entry is first moved to the top, where no sandbox
    can write, so no link is followed."""
    numbers = itertools.count()
    while names := os.listdir(folder):
        for path in (f"{folder}/{name}" for name in names):
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                os.unlink(path)
                continue
            for entry in [*os.scandir(path)]:
                if entry.is_dir(follow_symlinks=False):
                    with suppress(NotImplementedError):  # It has become a link.
                        os.chmod(entry, 0o700, follow_symlinks=False)
                os.rename(entry, f"{folder}/{next(numbers)}")
            os.rmdir(path)
    os.rmdir(folder)


class BrokeredRun:
    def __init__(self, plan: Plan, link: Link, notices: Notices, bounds: Bounds, project: Project) -> None:
        self._plan, self._supervisor = plan, Supervisor(plan, link, notices, bounds, project)
        self.repeat_interruption = self._supervisor.repeat_interruption

    def run(self) -> int:
        supervisor = self._supervisor
        # A socket's address is short, and the operator's own TMPDIR need not be.
        folder = os.path.realpath(tempfile.mkdtemp(prefix="enforcer-", dir="/tmp"))
        try:
            platform = _platform(self._plan, supervisor.serve_on)
            arrangement = Arrangement(self._plan, folder, places.PLATFORM, platform.ports, supervisor.token)
            for sandbox in arrangement.every().values():
                platform.check(sandbox)
            return supervisor.run(platform, arrangement)
        finally:
            with suppress(OSError):
                _remove(folder)
