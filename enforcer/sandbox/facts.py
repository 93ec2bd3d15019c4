"""What a run knows about a file besides its path: who made it, and whether Git has its content.

These become the inputs `created`, `scratch`, `new_checkout` and `tracked`. Rules use them only to make exceptions, so
whatever is not known, or has been forgotten, is left out.
"""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from enforcer.sandbox.operations import Access, Operation
from ingest.git_index import is_env_file, is_in_index
from ingest.git_parts import git_directory_of, git_part
from ingest.paths import ancestors

_MAX_REMEMBERED = 200_000
_WRITING_NANOSECONDS = 2_000_000_000
"""A change to a file this soon after the run opened it for writing is taken to be the run's own."""


class Facts:
    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._checkouts: set[str] = set()
        """The folders that were empty until the run gave them a `.git`."""
        self._inner_repositories: set[str] = set()
        """The Git directories of the submodules and linked worktrees that the run has made."""
        self._makers: OrderedDict[str, Hashable] = OrderedDict()
        """The process that made each name, for as long as nothing older has been moved there."""
        self._written: dict[str, int] = {}
        """When the run last wrote each `.env` file whose content it could already know."""

    def inputs(self, operation: Operation, path: str, process: Callable[[], Hashable]) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        is_env = is_env_file(path) and not operation.creates
        if is_env and self._is_tracked(path):
            inputs["tracked"] = True
        if operation.action == "fs:read":
            return inputs
        if self._is_created(operation, path) and (inputs or not is_env):  # The operator may have filled it since.
            inputs["created"] = True
        if self._checkouts and not self._checkouts.isdisjoint(ancestors(path)):
            inputs["new_checkout"] = True
        is_removal = operation.action == "fs:delete" and "replaced" not in operation.inputs
        if is_removal and path in self._makers and self._makers[path] == process():
            inputs["scratch"] = True
        return inputs

    def _is_created(self, operation: Operation, path: str) -> bool:
        directory = git_directory_of(path, self._workspace)
        if directory in (None, path) or git_part(path, self._workspace) == "other":
            return operation.creates or path in self._makers
        return directory in self._makers or not self._inner_repositories.isdisjoint(ancestors(path))

    def _is_tracked(self, path: str) -> bool:
        try:
            return os.lstat(path).st_ctime_ns <= self._written.get(path, 0) + _WRITING_NANOSECONDS or is_in_index(path)
        except OSError as error:  # A new file that is opened to be read too has nothing to give away.
            return isinstance(error, FileNotFoundError)

    def known_env_files(self, accesses: Iterable[Access]) -> list[str]:
        """Those that `accesses` will write, and that hold no secret beforehand."""
        written = (access for access in accesses if access[0].action == "fs:write" and is_env_file(access[1]))
        return [path for operation, path in written if operation.creates or self._is_tracked(path)]

    def note_written(self, paths: Iterable[str]) -> None:
        for path in paths:
            if len(self._written) < _MAX_REMEMBERED:
                self._written[path] = time.time_ns()

    def note_done(self, accesses: Sequence[Access], process: Callable[[], Hashable]) -> None:
        makers = self._makers
        # An exchange is two renames at once, so all the old names go before any new one comes.
        moved = {operation.source: makers.pop(operation.source, None) for operation, _ in accesses if operation.source}
        for operation, path in accesses:
            if operation.action in ("fs:delete", "fs:move"):
                self._checkouts.discard(path)
            if operation.creates and path.endswith("/HEAD") and len(self._inner_repositories) < _MAX_REMEMBERED:
                self._note_inner_repository(os.path.dirname(path))
            if operation.source:
                if (maker := moved[operation.source]) is None:
                    makers.pop(path, None)
                elif operation.creates:
                    makers[path] = maker
            elif operation.creates and operation.action == "fs:write":
                makers[path] = process()
                if path.endswith("/.git"):
                    self._note_checkout(os.path.dirname(path))
            elif operation.action == "fs:delete" and "replaced" not in operation.inputs:
                makers.pop(path, None)
        while len(makers) > _MAX_REMEMBERED:
            makers.popitem(last=False)

    def _note_inner_repository(self, folder: str) -> None:
        is_inner = git_directory_of(folder, self._workspace) not in (None, folder)
        if is_inner and folder in self._makers and git_part(folder, self._workspace) == "other":
            self._inner_repositories.add(folder)

    def _note_checkout(self, folder: str) -> None:
        with suppress(OSError):
            if folder != self._workspace and len(self._checkouts) < _MAX_REMEMBERED and os.listdir(folder) == [".git"]:
                self._checkouts.add(folder)

    def forget(self, path: str) -> None:
        """From now on it counts as older than the run."""
        self._makers.pop(path, None)
