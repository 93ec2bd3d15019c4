"""The token table, in memory. A token is on the disk before anyone sees it, so it never comes to mean another value."""

import re
import threading
import time
from collections.abc import Collection, Iterable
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
        known, self._by_key, self._spellings, self._bytes = KnownValues(), dict[tuple[str, bytes], Entry](), 0, 0
        for entry in entries:
            self._by_key[entry.kind, entry.key] = entry
            for spelling in entry.spellings:
                self._count(known, spelling, entry)
        known.index()
        self.known, self.by_token = known, {entry.token: entry for entry in entries}
        self._changed, self._touched, self._saved = set[Entry](), set[Entry](), time.time_ns()

    def _count(self, known: KnownValues, spelling: bytes, entry: Entry) -> None:
        self._spellings, self._bytes = self._spellings + 1, self._bytes + len(spelling)
        if entry.kind != LITERAL and not (entry.is_bare and spelling in (b"true", b"false")):
            known.add(spelling, entry)

    def entry(self, kind: str, value: bytes, key: bytes, tables: frozenset[str], is_bare: bool = False) -> Entry:
        """A new one belongs to `tables`."""
        if (entry := self._by_key.get((kind, key))) and value in entry.spellings:
            return entry
        with self._lock:
            if self._spellings >= MAX_VALUES or self._bytes + len(value) > MAX_BYTES:
                limit = f"{MAX_VALUES:,} values or {MAX_BYTES:,} bytes"
                raise Unprotectable(f"the token table is at its limit of {limit}; `enforcer prune` makes room")
            if (entry := self._by_key.get((kind, key))) is None:
                self._issued[kind] = number = self._issued.get(kind, 0) + 1
                entry = Entry(b"%b_%03d" % (kind.encode(), number), kind, key, (), is_bare, tables, time.time_ns())
                self._by_key[kind, key] = self.by_token[entry.token] = entry
            if value not in entry.spellings:
                entry.spellings += (value,)
                self._count(self.known, value, entry)
                self._changed.add(entry)
            return entry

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
                    self._changed.add(entry)
            self._touched.update(entries)
            try:
                self._save(with_uses=now > self._saved + _STALE)
            except StateError as error:
                raise Unprotectable(str(error)) from None

    def _save(self, with_uses: bool) -> None:
        if with_uses:
            self._changed, self._touched, self._saved = self._changed | self._touched, set(), time.time_ns()
        if self._changed:
            tokens.write(self._state, self._changed, self._issued)
            self._changed = set()

    def save(self) -> None:
        with self._lock:
            self._save(with_uses=True)

    def prune(self, state: Path, before: int) -> int:
        with self._lock:
            self._save(with_uses=True)
            if removed := tokens.prune(state, before):
                self._load()
            return removed
