"""A static sandbox as bubblewrap's mounts, which say what is there, and Landlock's rules, for what may be done.

A rule holds for all that is beneath it. So wherever less is to be had than above, a mount takes it away.
"""

import os

from enforcer.sandbox.plan.layout import CHANGE, LIST, READ, RUN, WRITE
from enforcer.sandbox.static import Static
from ingest.errors import InputError
from ingest.paths import ancestors

FLAGS = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
    *("--die-with-parent", "--cap-drop", "ALL", "--chdir", "/"),
)
_DEVICES = {"/dev": READ | LIST | WRITE, "/dev/shm": READ | LIST | WRITE | CHANGE, "/proc": READ | LIST}
_LIBRARIES = ("/lib", "/lib64")
_EMPTY = "--tmpfs"


def require_fixed_links(sandbox: Static) -> None:
    for entry in sandbox.layout.entries:
        if (
            entry.kind == "frozen"
            and os.path.islink(entry.path)
            and sandbox.rights(os.path.dirname(entry.path)) & CHANGE
        ):
            problem = (
                "is a link to something that is protected, and no mount can keep a `write` grant from replacing it"
            )
            raise InputError(f"{entry.path} {problem}; name the real path, or put its directory in `unchanged`")


def _mounts(sandbox: Static) -> dict[str, str]:
    """How each path is mounted, in order."""
    layout, mounts = sandbox.layout, dict[str, str]()
    for path in sorted({*sandbox.paths(), *layout.pinned}):
        rights, above = sandbox.rights(path), ancestors(path)
        around = next((mounts[folder] for folder in above if folder in mounts), _EMPTY)
        if os.path.realpath(path) != path or not os.path.exists(path):
            continue
        if not layout.zone(path).is_seen or any(sandbox.rights(folder) & ~rights & (READ | LIST) for folder in above):
            mounts |= {path: _EMPTY} if around != _EMPTY else {}
        elif rights & (WRITE | CHANGE):  # Also within another such, since a mount point cannot be renamed.
            mounts[path] = "--bind"
        elif around != "--ro-bind":
            mounts[path] = "--ro-bind"
    return mounts


def arguments(sandbox: Static, directory: str) -> list[str]:
    mounts, words = _mounts(sandbox), [*FLAGS, "--dev", "/dev", "--proc", "/proc"]

    def is_hosts(path: str) -> bool:
        return next((mounts[above] for above in (path, *ancestors(path)) if above in mounts), _EMPTY) != _EMPTY

    emptied = [path for path, how in mounts.items() if how == _EMPTY and os.path.isdir(path)]
    for path, how in mounts.items():
        # A device cannot be opened through such a mount.
        words += (
            [how, path] if path in emptied else ["--ro-bind", os.devnull, path] if how == _EMPTY else [how, path, path]
        )
    for link, target in sorted(sandbox.links.items()):
        words += [] if is_hosts(link) else ["--symlink", target, link]
    words += [] if is_hosts(directory) else ["--dir", directory]
    return [*words, *(word for path in (*emptied, "/") for word in ("--remount-ro", path))]


def rules(sandbox: Static) -> dict[str, int]:
    """The kernel starts a program's loader too."""
    folders = [folder for folder in _LIBRARIES if os.path.isdir(folder)]
    loaders = [f"{folder}/{name}" for folder in folders for name in os.listdir(folder) if name.startswith("ld-")]
    given = (
        _DEVICES
        | dict.fromkeys(map(os.path.realpath, loaders), RUN)
        | {path: sandbox.rights(path) for path in sandbox.paths()}
    )
    return {path: rights for path, rights in given.items() if rights}
