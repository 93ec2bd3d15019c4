"""`enforcer profile`: each static sandbox of a brokered run, as a platform would be given it."""

import shlex
from collections.abc import Iterator

from enforcer.sandbox.brokered.arrangement import Arrangement
from enforcer.sandbox.listeners import USUAL_PORTS
from enforcer.sandbox.macos.profile import canonical, profile
from enforcer.sandbox.plan.layout import CHANGE, LIST, READ, RUN, WRITE
from enforcer.sandbox.plan.planner import Plan
from enforcer.sandbox.static import Static
from ingest.errors import InputError, did_you_mean
from ingest.paths import as_text
from ingest.text import printable

FOLDER = "/tmp/enforcer-RUN"
"""Each run has a folder and, on macOS, ports of its own. These stand for them."""

_RIGHTS = {READ: "read", LIST: "list", WRITE: "write", CHANGE: "change", RUN: "start"}


def _for_linux(sandbox: Static, directory: str) -> Iterator[str]:
    from enforcer.sandbox.linux import mounts

    line = ["bwrap"]
    for word in (*mounts.arguments(sandbox, directory), "--"):
        if word.startswith("--"):
            yield shlex.join(line)
            line = []
        line.append(word)
    for path, rights in mounts.rules(sandbox).items():
        yield f"landlock {','.join(name for right, name in _RIGHTS.items() if rights & right)} {shlex.quote(path)}"


def profiles(plan: Plan, platform: str, only: str | None) -> Iterator[str]:
    arrangement = Arrangement(plan, FOLDER, platform, USUAL_PORTS, "")
    every = arrangement.every()
    if only is not None and only not in every:
        raise InputError(f"there is no sandbox `{only}`{did_you_mean(only, every)}; there are {', '.join(every)}")
    for name in every if only is None else [only]:
        directory = "/" if name == "interpreters" else plan.workspace
        if platform == "macos":
            yield f";; {name}\n{profile(every[name], canonical(plan.home), canonical(directory), [])}"
        else:
            yield "".join(
                f"{printable(as_text(line))}\n" for line in (f"# {name}", *_for_linux(every[name], directory))
            )
