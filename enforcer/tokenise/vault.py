"""The token table, in memory. A token is on the disk before anyone sees it, so it never comes to mean another value."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import compress
from operator import attrgetter
from pathlib import Path

from enforcer.config.protect import LITERAL
from enforcer.tokenise import Unprotectable
from enforcer.tokenise.known import KnownValues
from ingest.errors import StateError
from ingest.event import SECOND
from ingest.log import tokens
from ingest.log.tokens import Entry

MAX_VALUES, MAX_BYTES = 1_000_000, 64 << 20

_STALE = 60 * SECOND
"""How long a token's last use may go unwritten."""
_BOOLEANS = frozenset((b"true", b"false"))
_FULL = "the token table is at its limit of {:,} values or {:,} bytes; `enforcer prune` makes room"


def _is_sought(spelling: bytes, entry: Entry) -> bool:
    return entry.kind != LITERAL and not (entry.is_bare and spelling in _BOOLEANS)


class Vault:
    """Any thread may use it. What changes it holds the lock."""

    def __init__(self, state: Path, kinds: Iterable[str]) -> None:
        self._state, self._lock = state, threading.Lock()
        self._load()
        names = {kind.encode() for kind in (*kinds, *self._issued, LITERAL)}
        self.token = re.compile(b"(?:%b)_[0-9]{3,}" % b"|".join(sorted(names)))
        """Whatever this matches is taken for a token on the way out, so it must not come in as it is."""
        self.prefixes = {
            kind.decode(): found
            for kind in names
            if (found := tuple(other.removesuffix(kind) for other in names if other != kind and other.endswith(kind)))
        }
        """By kind, the text before a token that would make it one of another kind."""

    def _load(self) -> None:
        entries, self._issued = tokens.read(self._state)
        known, self._by_key = KnownValues(), defaultdict[str, dict[bytes, Entry]](dict)
        spellings = [(spelling, entry) for entry in entries for spelling in entry.spellings]
        self.spellings, self._bytes = len(spellings), sum(len(spelling) for spelling, _ in spellings)
        for entry in entries:
            self._by_key[entry.kind][entry.key] = entry
        sought = [pair for pair in spellings if _is_sought(*pair)]
        known.add_all([spelling for spelling, _ in sought], [entry for _, entry in sought])
        known.index()
        self.known, self.by_token = known, {entry.token: entry for entry in entries}
        self._changed, self._touched, self._saved = list[Entry](), set[Entry](), time.time_ns()

    def entries(
        self, kind: str, values: Iterable[tuple[bytes, bytes]], tables: frozenset[str], is_bare: bool = False
    ) -> list[Entry]:
        """One for each value and its key. A new one belongs to `tables`."""
        found, new_values, new_entries = list[Entry](), list[bytes](), list[Entry]()
        form, now = kind.encode() + b"_%03d", time.time_ns()
        with self._lock:
            by_key, by_token, number = self._by_key[kind], self.by_token, self._issued.get(kind, 0)
            room, room_in_bytes = MAX_VALUES - self.spellings, MAX_BYTES - self._bytes
            try:
                for value, key in values:
                    if (entry := by_key.get(key)) is None or value not in entry.spellings:
                        if (room := room - 1) < 0 or (room_in_bytes := room_in_bytes - len(value)) < 0:
                            raise Unprotectable(_FULL.format(MAX_VALUES, MAX_BYTES))
                        if entry is None:
                            token = form % (number := number + 1)
                            entry = by_key[key] = by_token[token] = Entry(
                                token, kind, key, (value,), is_bare, tables, now
                            )
                        else:
                            entry.spellings += (value,)
                        new_values.append(value)
                        new_entries.append(entry)
                    found.append(entry)
            finally:
                if new_values:
                    self._issued[kind] = number
                    self._learn(new_values, new_entries)
        return found

    def _learn(self, values: list[bytes], entries: list[Entry]) -> None:
        """They are all of one kind."""
        self._changed += entries
        if entries[0].kind == LITERAL or not _BOOLEANS.isdisjoint(values):
            sought = [*map(_is_sought, values, entries)]
            self.known.add_all([*compress(values, sought)], [*compress(entries, sought)])
        else:
            self.known.add_all(values, entries)
        self.spellings, self._bytes = self.spellings + len(values), self._bytes + sum(map(len, values))

    def indexed(self) -> KnownValues:
        with self._lock:
            self.known.index()
            return self.known

    def commit(self, entries: Collection[Entry], tables: frozenset[str] = frozenset()) -> None:
        """These are about to be used. They have been seen in the sources of `tables`."""
        now = time.time_ns()
        with self._lock:
            for entry in entries:
                entry.used = now
                if not tables <= entry.tables:
                    entry.tables |= tables
                    self._changed.append(entry)
            self._touched.update(entries)
            try:
                self._save(with_uses=now > self._saved + _STALE)
            except StateError as error:
                raise Unprotectable(str(error)) from None

    def _save(self, with_uses: bool) -> None:
        self._touched.update(self._changed)
        if with_uses and self._touched:
            tokens.write(self._state, sorted(self._touched, key=attrgetter("token")), self._issued)
            self._touched, self._saved = set(), time.time_ns()
        elif self._changed:
            tokens.append(self._state, self._changed, self._issued)
        self._changed = []

    def save(self) -> None:
        with self._lock:
            self._save(with_uses=True)

    def prune(self, state: Path, before: int) -> int:
        with self._lock:
            self._save(with_uses=True)
            if removed := tokens.prune(state, before):
                self._load()
            return removed
