"""Describes a change to one of Git's settings by the keys that it changes, for the input `git_keys`.

The operator's own Git obeys a repository's config, and the *pointers* that say where a repository is: a `.git` file and
`commondir`. So their new content is copied, described and judged, and only then put in place, as a file that no process
of the sandbox has ever had open. The policy says which keys are harmless.

A key that is harmless in itself gets a `!` if its value is a command, or leads to a repository that the agent could
fill, or swap for another, with no rule seeing it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from enforcer.git import config_entries
from enforcer.sandbox.facts import Facts
from enforcer.sandbox.layout import CHANGE, Layout
from ingest.git_index import read_regular
from ingest.paths import as_text, within

MAX_BYTES = 1 << 20
_NEW = ".enforcer-new"
"""The ending of a setting's file while it is being put in place. The pack `git` keeps other runs away from it."""

_CONFIG = re.compile(r"\.git/(?:(?:modules|worktrees)/.+/)?config(?:\.worktree)?\Z", re.DOTALL)
_GIT_DIRECTORY = re.compile(r"\.git(?:/(?:modules|worktrees)/.+)?\Z", re.DOTALL)
_SUBMODULE_REF = re.compile(r"\.git/modules/.*/refs/", re.DOTALL)
_ON_THE_NETWORK = re.compile(r"(?:https?|ssh|git)://[^-]|[\w.][\w.@-]*:(?!:|//)")
_ADDRESSES = ("remote.*.url", "remote.*.pushurl", "submodule.*.url")
_REMOTES = ("branch.*.remote", "branch.*.pushremote", "remote.pushdefault", "extensions.partialclone")

_Config = dict[str, list[str]]


def is_pointer(path: str) -> bool:
    return path.endswith("/.git") or (path.endswith("/commondir") and ".git/" in path)


def is_setting(path: str) -> bool:
    return ".git" in path and bool(is_pointer(path) or (_CONFIG.search(path) and not _SUBMODULE_REF.search(path)))


def is_link_probe(target: str, path: str) -> bool:
    """Whether this is the link that `git init` makes, to see if the file system has links."""
    return target == "testing" and ".git/" in path and bool(re.fullmatch(r"t[A-Za-z0-9]{6}", os.path.basename(path)))


def _generic(key: str) -> str:
    """`branch.main.remote` as `branch.*.remote`."""
    section, *middle, name = key.split(".") if "." in key else ("", key)
    return f"{section}.*.{name}" if middle else key


def put_in_place(directory: int, name: str, content: bytes, mode: int) -> None:
    new = f"{os.urandom(8).hex()}{_NEW}"
    try:
        with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory), "wb") as file:
            file.write(content)
            os.fchmod(file.fileno(), mode & 0o777)
        os.rename(new, name, src_dir_fd=directory, dst_dir_fd=directory)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(new, dir_fd=directory)


class GitSettings:
    def __init__(self, layout: Layout, facts: Facts, git: str | None) -> None:
        """`git` is a program that the agent cannot have changed."""
        self._layout, self._facts, self._git = layout, facts, git

    def changed_keys(self, path: str, content: bytes) -> list[str] | None:
        """None if that cannot be told."""
        if is_pointer(path):
            return [self._pointer_key(path, os.fsdecode(content).rstrip("\r\n"))]
        before = read_regular(path, MAX_BYTES) if os.path.lexists(path) else b""
        old, new = self._parsed(before), self._parsed(content)
        return None if old is None or new is None else sorted({*map(as_text, self._config_keys(path, old, new))})

    def _parsed(self, content: bytes | None) -> _Config | None:
        entries = config_entries(self._git, content) if self._git and content else [] if content == b"" else None
        config = defaultdict(list)
        for key, value in entries or ():
            config[key].append(value)
        return None if entries is None else dict(config)

    def _pointer_key(self, path: str, text: str) -> str:
        key, prefix = ("gitdir", "gitdir: ") if path.endswith("/.git") else ("commondir", "")
        way = self._way(os.path.dirname(path), text.removeprefix(prefix)) if text.startswith(prefix) else None
        if not (way and _GIT_DIRECTORY.search(way[-1])) or _SUBMODULE_REF.search(way[-1]):
            return f"{key}!"
        return key if self._is_anchored(way, way[-1], path) else f"{key}!"

    def _config_keys(self, path: str, old: _Config, new: _Config) -> Iterator[str]:
        for key in old.keys() | new.keys():
            generic, values = _generic(key), new.get(key, [])
            if generic in _REMOTES:  # Git takes a name that no remote has for an address.
                added = [v for v in values if v not in old.get(key, ()) or f"remote.{v}.url" in old]
                added = [value for value in added if f"remote.{value}.url" not in new]
            else:
                added = [value for value in values if value not in old.get(key, ())]
            if not all(self._is_safe_value(path, generic, value) for value in added):
                yield f"{generic}!"
            elif values != old.get(key, []):
                yield generic

    def _is_safe_value(self, path: str, key: str, value: str) -> bool:
        if key in _ADDRESSES or key in _REMOTES:
            return bool(_ON_THE_NETWORK.match(value)) or self._is_safe_repository(path, value.removeprefix("file://"))
        if key == "core.worktree":  # Only a submodule needs it. A checkout writes there.
            way = self._way(os.path.dirname(path), value)
            return bool(".git/modules/" in path and way and self._layout.zone(way[-1]).decided)
        return not (key == "submodule.*.update" and value.startswith("!"))

    def _is_safe_repository(self, path: str, address: str) -> bool:
        """A push to a repository on this machine runs that repository's hooks."""
        own = self._facts.git_directory_of(path) or path
        way = None if re.search(r"\A[~-]|:|%", address) else self._way(own.removesuffix("/.git"), address)
        if not way:
            return False
        if not any(map(self._is_loose, way)) and not self._is_free(way[-1]):
            return True
        return self._is_anchored(way, way[-1] if way[-1].endswith(".git") else f"{way[-1]}/.git", path)

    def _is_free(self, path: str) -> bool:
        """The sandbox's own `/tmp` is not the one that the operator's Git would look in."""
        zone = self._layout.zone(path)
        return bool(zone.free & CHANGE) and zone.base != "scratch"

    def _is_loose(self, path: str) -> bool:
        """Whether the agent might put something else at `path`."""
        can_change = self._is_free(path) or self._layout.zone(path).decided & CHANGE
        return bool(can_change) and path not in self._layout.pinned

    def _way(self, start: str, spelling: str) -> list[str] | None:
        """The real paths that `spelling` enters, and last where it leads. None if that is by a link of the agent's."""
        if not spelling.isprintable() or spelling != spelling.strip():
            return None
        here, way = "/" if spelling.startswith("/") else start, []
        for name in spelling.split("/"):
            if os.path.islink(step := os.path.normpath(os.path.join(here, name))):
                if self._is_loose(step) or self._is_loose(step := os.path.realpath(step)):
                    return None
            elif name not in ("", ".", ".."):
                way.append(step)
            here = step
        return [*way, here]

    def _is_anchored(self, way: list[str], directory: str, named_in: str) -> bool:
        """Whether `way` will go on leading to the Git directory `directory`, in which every change is decided.

        The pack `git` lets a run remove only the repositories that it made. So one that is named from outside stops
        counting as such, and then no folder above it can be swapped for a link.
        """
        if not (os.path.isdir(directory) and not os.path.islink(directory)) or self._is_free(directory):
            return False
        if not all(within(directory, step) for step in way if self._is_loose(step)):
            return False
        outermost = self._facts.git_directory_of(directory) or directory
        if not os.path.isfile(f"{outermost}/config"):
            return False
        if not within(named_in, outermost.removesuffix("/.git")):
            self._facts.forget(outermost)
        return self._layout.zone(directory).base != "scratch"
