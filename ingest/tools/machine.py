"""The machine on which a tool call is made: its files, links and programs."""

import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ingest.paths import as_text, spelt
from ingest.tools.call import NotUnderstood

_MAX_PARTS, _NAMES_TO_A_LISTING = 256, 10


class Machine(Struct, frozen=True):
    """Where a call is made. This one is the machine that the code runs on; a transcript's cannot be looked at."""

    home: str
    workspace: str | None
    search_path: str

    @classmethod
    def here(cls, workspace: str | None) -> "Machine":
        home = os.path.realpath(os.path.expanduser("~"))
        return cls(home, workspace and os.path.realpath(workspace), os.environ.get("PATH", os.defpath))

    def real(self, path: str) -> str:
        if path.count("/") > _MAX_PARTS:  # Each is looked up with all those before it.
            raise NotUnderstood(f"A path is over the limit of {_MAX_PARTS} parts")
        return os.path.realpath(path)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def matches(self, pattern: str, directory: str, look: Callable[[int], None]) -> list[str]:
        """`look` is told the work of each step, and may raise: `*/../*/../*` multiplies it at every `*`."""
        found = [""]
        for part in re.findall(r"[^/]+/*|/+", pattern):
            name, before, found = part.rstrip("/"), found, []
            if not glob.has_magic(name):
                look(len(before))
                found = [path + part for path in before]
                continue
            look(len(name) * (1 + name.count("[")) + _NAMES_TO_A_LISTING * len(before))
            for path in before:
                with suppress(OSError):
                    look(len(names := os.listdir(os.path.join(directory, path))))
                    shown = (each for each in names if each[0] != "." or name[0] == ".")
                    found += [path + each + part[len(name) :] for each in fnmatch.filter(shown, name)]
        return sorted(path for path in found if os.path.lexists(os.path.join(directory, path)))

    def program(self, name: str) -> str | None:
        return shutil.which(name, path=self.search_path)

    def located(self, field: str, path: str) -> dict[str, Any]:
        """The inputs that say where a file is, given its real path."""
        inputs = {field: spelt(path, self.home)}
        if self.workspace and f"{path}/".startswith(f"{self.workspace}/"):
            inputs["workspace_path"] = as_text(path[len(self.workspace) + 1 :]) or "."
        return inputs
