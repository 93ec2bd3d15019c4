"""What a command can do to files, as requests in the form that the sandbox gives the same deed.

A request on what the command does not name, such as an entry of a directory, needs no `permit`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from msgspec import Struct, structs

from ingest.text import shorten
from ingest.tools.budget import Budget
from ingest.tools.call import Effect, NotUnderstood
from ingest.tools.effects import MAKING, REMOVING, Place, is_device, on_file, on_move, on_place, place_of
from ingest.tools.machine import AgentMachine, Kind
from ingest.tools.programs import Use
from ingest.tools.words import Word

Effects: TypeAlias = Iterator[Effect]

_PATTERNS_TO_A_LOOKUP = 5


def admitted(effects: Iterable[Effect]) -> Effects:
    return (structs.replace(effect, is_admitted=True) for effect in effects)


def names_a_file(word: Word) -> bool:
    """False if that is known only when the line runs. A name given in a way that is not followed is refused."""
    if word.obstacle:
        raise NotUnderstood(f"Which files `{shorten(word.text, 60)}` names cannot be told: {word.obstacle}")
    return word.is_known and bool(word.text) and not is_device(word.text)


class Files(Struct, frozen=True):
    """The files as one command of a line sees them."""

    cwd: str | None
    machine: AgentMachine
    changed: dict[str, Kind | None]
    """The line's own record of the directories that its commands have made, and of what they have removed."""
    lookups: Budget

    def absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.cwd or "/", name))

    def is_directory(self, name: str) -> bool:
        path = self.absolute(name)
        return self.changed[path] == "directory" if path in self.changed else self.machine.is_directory(path)

    def receives(self, name: str, source: str) -> bool:
        """Whether `cp source name` copies into a directory."""
        path = self.absolute(name)
        if os.path.basename(name) in (".", "..") or path in (self.machine.home, self.machine.workspace):
            return True
        return self.is_directory(name) if path in self.changed else self.machine.receives(path, source)

    def kind(self, word: Word, follows: bool = False) -> Kind | None:
        """Of what is there before the line runs."""
        return self.machine.kind(self.place(word.text, follows).real) if names_a_file(word) else None

    def _count_lookup(self, name: str) -> None:
        self.lookups.spend(1 + name.count("/") + (self.cwd or "").count("/"))

    def place(self, name: str, follows: bool = True) -> Place:
        self._count_lookup(name)
        return place_of(name, self.cwd, self.machine, follows)

    def is_left_out(self, path: str, patterns: Sequence[str]) -> bool:
        self.lookups.spend(len(patterns) // _PATTERNS_TO_A_LOOKUP)
        return any(fnmatchcase(name, pattern.rstrip("/")) for name in path.split("/") for pattern in patterns)

    def beneath(
        self, place: Place, depth: int | None = None, left_out: Sequence[str] = ()
    ) -> Iterator[tuple[str, Kind]]:
        if self.machine.kind(place.real) == "directory":
            for path, kind in self.machine.beneath(place.real, depth):
                self.lookups.spend(1)
                if not self.is_left_out(path, left_out):
                    yield path, kind

    def on(self, use: Use, word: Word) -> list[Effect]:
        self._count_lookup(word.text)
        return on_file(use, word.text, self.cwd, self.machine) if names_a_file(word) else []

    def on_entry(self, use: Use, directory: Place, path: str) -> list[Effect]:
        return on_place(use, directory.child(path), self.machine, is_admitted=True)

    def on_contents(self, use: Use, word: Word, kinds: Sequence[Kind]) -> Effects:
        if names_a_file(word):
            place = self.place(word.text, follows=use != "move")
            yield from (
                e for path, kind in self.beneath(place) if kind in kinds for e in self.on_entry(use, place, path)
            )

    def create(self, word: Word) -> list[Effect]:
        """A new file of this name, and not a write through a link that has it now."""
        return on_place("write", self.place(word.text, follows=False), self.machine) if names_a_file(word) else []

    def make_directory(self, word: Word) -> list[Effect]:
        if word.is_known:
            self.changed[self.absolute(word.text)] = "directory"
        return self.on("mkdir", word)

    def replace(self, word: Word) -> list[Effect]:
        """What has this name now gives way."""
        if self.kind(word) not in ("file", "link"):
            return []
        return on_place("delete", self.place(word.text, follows=False), self.machine, is_admitted=True, replaced=True)

    def copy(self, source: Word, new: Word, is_deep: bool, left_out: Sequence[str] = ()) -> Effects:
        if not is_deep or self.kind(source, follows=True) != "directory":
            yield from (*self.on("read", source), *self.on("write", new))
            return
        yield from self.on("list", source)
        if not (new.is_known and self.is_directory(new.text)):
            yield from self.make_directory(new)
        old = self.place(source.text)
        for path, kind in self.beneath(old, left_out=left_out):
            yield from self.on_entry("list" if kind == "directory" else "read", old, path)
            yield from admitted(self.on(MAKING[kind], new._replace(text=f"{new.text}/{path}")))

    def move(self, source: Word, new: Word) -> Effects:
        if names_a_file(source) and names_a_file(new):
            self._count_lookup(source.text + new.text)
            yield from on_move(source.text, new.text, self.cwd, self.machine)
            if self.kind(source) == "directory":
                self.changed.update({self.absolute(source.text): None, self.absolute(new.text): "directory"})
        else:
            yield from (*self.on("move", source), *self.on("read", source))
            yield from self.on_contents("move", source, [*MAKING])
            yield from (*self.replace(new), *self.on("move", new), *admitted(self.create(new)))

    def hard_link(self, source: Word, new: Word) -> list[Effect]:
        return [*self.on("read", source), *admitted(self.on("write", source)), *self.create(new)]

    def symbolic_link(self, target: Word, new: Word, is_from_here: bool = False) -> list[Effect]:
        """The target can be read and written under its new name."""
        if new.is_known and not is_from_here:
            target = target._replace(text=os.path.join(os.path.dirname(new.text), target.text))
        return [*admitted(self.on("symlink", target)), *self.on("read", target), *self.on("symlink", new)]

    def remove(self, word: Word, is_deep: bool = False) -> Effects:
        if not names_a_file(word):
            return
        place = self.place(word.text, follows=False)
        yield from on_place(REMOVING[self.machine.kind(place.real) or "file"], place, self.machine)
        if is_deep:
            yield from (
                effect for path, kind in self.beneath(place) for effect in self.on_entry(REMOVING[kind], place, path)
            )
            self.changed[self.absolute(word.text)] = None

    def edit(self, word: Word, backup_suffixes: list[Word]) -> Effects:
        yield from self.on("write", word)
        for suffix in backup_suffixes[-1:]:
            if suffix.text and suffix.is_known:
                yield from admitted(self.on("write", word._replace(text=word.text + suffix.text)))
