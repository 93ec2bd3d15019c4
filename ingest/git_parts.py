"""Which part of a Git directory a path is, for the input `git_part`. Patterns cannot tell that, since a branch or a
submodule may be called `config` or `hooks`.

A Git directory is one whose name is, or ends in, `.git`. Each of its `worktrees` is one too, and so is each folder in
its `modules` that has `objects` or a `commondir`, without which Git would not use it.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias

Part: TypeAlias = Literal["config", "pointer", "hook", "history", "other"]
"""A `pointer` says where a repository is. `hook` also stands for all else that Git would obey and no key describes."""

_GIT_DIRECTORY = re.compile(r"\.git(?=/|\Z)")
_CONFIGS = ("config", "config.worktree")
_HISTORY = ("objects", "refs", "logs", "reftable", "packed-refs", "shallow", "HEAD", "index", "lfs")
_MARKS = ("objects", "commondir")
_OF_REFS = ("refs", "logs")
_BY_WEIGHT: tuple[Part, ...] = ("hook", "config", "pointer", "history", "other")

Listing: TypeAlias = Callable[[str], list[str]]


def names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def git_directory_of(path: str, workspace: str | None) -> str | None:
    """The outermost one on `path`. The workspace, and what is above it, does not count for what is in it."""
    if ".git" not in path or (workspace and f"{workspace}/".startswith(f"{path}/")):
        return None
    start = len(workspace) + 1 if workspace and path.startswith(f"{workspace}/") else 0
    return path[: found.end()] if (found := _GIT_DIRECTORY.search(path, start)) else None


def git_part(path: str, workspace: str | None, listing: Listing = names_in) -> Part | None:
    if (directory := git_directory_of(path, workspace)) is None:
        return None
    parts = [_part_of(directory, path, listing)]
    for found in _GIT_DIRECTORY.finditer(path, len(directory) + 1):  # Any folder can be given such a name.
        inner = path[: found.end()]
        if inner.endswith("/.git") or parts[0] != "history":  # But a branch's name may end in `.git` too.
            parts.append(_part_of(inner, path, listing))
    return min(parts, key=_BY_WEIGHT.index)


def _part_of(directory: str, path: str, listing: Listing) -> Part:
    """Git reads a file in the place of a Git directory as a pointer."""
    return "pointer" if path == directory else _part(directory, path[len(directory) + 1 :].split("/"), listing)


def _part(directory: str, names: list[str], listing: Listing) -> Part:
    while names[0] == "worktrees" and names[2:]:
        directory, names = f"{directory}/worktrees/{names[1]}", names[2:]
    if names[0] == "modules" and names[1:]:
        return _part_in_modules(f"{directory}/modules", names[1:], listing)
    return _own_part(names)


def _own_part(names: list[str]) -> Part:
    match names:
        case [name] if name in _CONFIGS:
            return "config"
        case ["commondir"]:
            return "pointer"
        case ["hooks", *_] if not names[-1].endswith(".sample"):
            return "hook"
        case ["remotes" | "branches", _, *_]:  # An old way to define a remote.
            return "hook"
    return "history" if names[0] in _HISTORY else "other"


def _part_in_modules(modules: str, names: list[str], listing: Listing) -> Part:
    """A submodule's name can have slashes, so any folder here may be its Git directory, now or later."""
    folders = {"/".join([modules, *names[:at]]): names[at:] for at in range(len(names))}
    actual = [folder for folder in folders if not set(_MARKS).isdisjoint(listing(folder))]
    parts = {_own_part(folders[folder]) for folder in actual}
    parent, name = "/".join([modules, *names[:-1]]), names[-1]
    is_ref = any(folders[folder][0] in _OF_REFS for folder in actual)
    if name == "commondir" or (name in _CONFIGS and not is_ref):
        parts.add(_own_part([name]))
    if name in _MARKS and parent not in actual and _has_unjudged_settings(parent, names[:-1], listing):
        parts.add("hook")
    return next(part for part in _BY_WEIGHT if part in parts or part == "other")


def _has_unjudged_settings(folder: str, names: list[str], listing: Listing) -> bool:
    """For a folder that is about to become a Git directory. Its config was judged, unless it could pass for a ref."""
    inside = ([name, child] for name in ("hooks", "remotes", "branches") for child in listing(f"{folder}/{name}"))
    has_config = not set(_CONFIGS).isdisjoint(listing(folder))
    return any(_own_part(path) == "hook" for path in inside) or (has_config and not set(_OF_REFS).isdisjoint(names))
