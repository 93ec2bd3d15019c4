"""The globs by which a search picks files, as ripgrep reads them: one with no `/` fits a name at any depth."""

import glob
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TypeAlias

from ingest.tools.budget import Budget
from ingest.tools.call import NotUnderstood
from ingest.tools.machine import AgentMachine
from ingest.tools.words import alternatives

Glob: TypeAlias = list[str]
"""A pattern for each part of a path, or `**` for any number of parts."""

_MAX_CHARS, _MAX_FOLDERS, _PARTS_TO_A_LOOKUP = 1000, 100, 10


def globs_by_folder(pattern: str, lookups: Budget) -> dict[str, list[Glob]]:
    """Each fixed folder that `pattern` starts in, with what follows it. A negated pattern picks nothing."""
    if len(pattern) > _MAX_CHARS:
        raise NotUnderstood(f"A search's pattern is over the limit of {_MAX_CHARS:,} characters. Shorten it")
    if pattern.startswith("!"):
        return {".": []}
    found: dict[str, list[Glob]] = {}
    for text in alternatives(pattern):
        lookups.spend(len(text))
        text = re.sub(r"\\(.)", lambda escaped: glob.escape(escaped[1]), text).replace("[^", "[!")
        parts = text.split("/") if "/" in text or text == ".." else ["**", text]
        parts += ["**"] if parts[-1] in ("", ".", "..") else []
        fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        if ".." in parts[fixed:]:
            raise NotUnderstood("Where a `..` after a wildcard leads cannot be told. Give the folder's own path")
        folder = "".join(f"{part}/" for part in parts[:fixed]) or "."
        found.setdefault(folder, []).append([part for part in parts[fixed:] if part not in ("", ".")])
    if len(found) > _MAX_FOLDERS:
        raise NotUnderstood(f"A search's pattern starts in over the limit of {_MAX_FOLDERS} folders. Split it")
    return found


def _fits(names: list[str], parts: Glob) -> bool:
    # A bare `*` singles nothing out, so with it a search beside a hidden file is judged like one with no glob.
    if not fnmatchcase(names[-1], parts[-1]) or (names[-1].startswith(".") and not parts[-1].strip("*")):
        return False
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
    return len(names) in reached


def picked(globs: list[Glob], folder: str, machine: AgentMachine, lookups: Budget) -> Iterator[str]:
    """The relative paths of the files in `folder` that fit any of `globs`."""
    depth = None if any("**" in parts for parts in globs) else max(map(len, globs), default=0)
    weight = 1 + sum(map(len, globs)) // _PARTS_TO_A_LOOKUP
    for path, kind in machine.beneath(folder, depth):
        lookups.spend(weight)
        if kind == "file" and any(_fits(path.split("/"), parts) for parts in globs):
            yield path
