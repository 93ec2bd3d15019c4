"""The names that a file has through symbolic links, where a rule speaks of the link and not of the file.

If `.env` is a link to `conf/dev.vars`, a rule on `.env` is meant for that file, however it is reached.
"""

import fnmatch
import glob
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Protocol

from ingest.paths import ancestors, links_to, spelt, within

_DEPENDENCIES = {"node_modules", "site-packages", "__pycache__"}
_MARKS = {"pyvenv.cfg", "CACHEDIR.TAG"}
"""A folder with one of these is a virtual environment or a cache."""
_FRESH_SECONDS, _MAX_PROJECTS = 10, 64


class Watched(Protocol):
    """A path that a rule names."""

    @property
    def action(self) -> str: ...

    @property
    def pieces(self) -> tuple[str, ...]:
        """Those of a `like` pattern."""


def _links_in(trees: Iterable[str]) -> Iterator[str]:
    pending = [(tree, True) for tree in trees]
    while pending:
        folder, is_top = pending.pop()
        with suppress(OSError), os.scandir(folder) as listing:
            entries = [*listing]
            if not is_top and any(entry.name in _MARKS for entry in entries):
                entries = [entry for entry in entries if entry.is_symlink() and entry.name != "lib64"]
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path
                elif entry.is_dir() and entry.name not in _DEPENDENCIES and not entry.path.endswith(".git/objects"):
                    pending.append((entry.path, False))


class WatchedLinks:
    """The trees are searched once, at the first question, and only if a rule names a path."""

    def __init__(self, trees: Iterable[str], watches: Iterable[Watched], home: str) -> None:
        self._trees, self._home = [*trees], home
        self._watches = [watch for watch in watches if any(watch.pieces)]

    @cached_property
    def _patterns(self) -> defaultdict[str, set[str]]:
        patterns = defaultdict[str, set[str]](set)
        for watch in self._watches:
            patterns[watch.action].add("*".join(map(glob.escape, watch.pieces)))
        return patterns

    @cached_property
    def _links(self) -> dict[str, list[str]]:
        """By what they lead to, and by each other link on their way, since to change that would lead them elsewhere."""
        links = defaultdict(list)
        for link in _links_in(self._trees) if self._watches else ():
            with suppress(OSError):
                for path in {os.path.realpath(link), *links_to(link)} - {link}:
                    links[path].append(link)
        return dict(links)

    def names(self, action: str, path: str) -> list[str]:
        """Those other names of the real `path` that match a pattern which it does not match itself."""
        if not self._links or self._links.keys().isdisjoint((path, *ancestors(path))):
            return []
        own = spelt(path, self._home)
        patterns = [pattern for pattern in self._patterns[action] if not fnmatch.fnmatchcase(own, pattern)]
        found = []
        for name in self._every_name(path):
            if matched := {p for p in patterns if fnmatch.fnmatchcase(spelt(name, self._home), p)}:
                patterns = [pattern for pattern in patterns if pattern not in matched]
                found.append(name)
        return found

    def _every_name(self, path: str) -> Iterator[str]:
        """Each link is used once, at the fewest steps from `path`."""
        level, used = [path], set[str]()
        while level:
            names, level = level, []
            for name in names:
                for target in (name, *ancestors(name)):
                    links = [link for link in self._links.get(target, ()) if link not in used]
                    used.update(links)
                    level += [link + name[len(target.rstrip("/")) :] for link in links]
            yield from level


class RecentLinks:
    """For tool calls, which may come from any project at any time. A search is used for a few seconds."""

    def __init__(self, watches: Iterable[Watched]) -> None:
        self._watches, self._found = [*watches], dict[str, tuple[float, WatchedLinks]]()

    def around(self, cwd: str, workspace: str | None, home: str) -> WatchedLinks | None:
        """In the project of `cwd`. A home is too large to search, and is no project."""
        cwd = os.path.realpath(cwd)
        tops = [folder for folder in (cwd, *ancestors(cwd)) if folder == workspace or os.path.lexists(f"{folder}/.git")]
        tree = next((folder for folder in (*reversed(tops), cwd) if not within(home, folder)), None)
        if tree is None:
            return None
        now, found = time.monotonic(), self._found.get(tree)
        if found is None or now > found[0] + _FRESH_SECONDS:
            if len(self._found) >= _MAX_PROJECTS:
                self._found.clear()
            found = self._found[tree] = now, WatchedLinks([tree], self._watches, home)
        return found[1]
