"""A set of strings whose memory is bounded, however many are added and never removed."""

from typing import Any

_IN_MEMORY = 20_000
_FILTER_SLOTS = 1 << 22


class SpillingSet:
    """The latest members are in memory, and the rest in a temporary database, behind a filter that saves lookups."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._database: Any = None
        self._maybe = bytearray()

    def add(self, member: str) -> None:
        self._recent.add(member)
        if len(self._recent) < _IN_MEMORY:
            return
        if self._database is None:
            import sqlite3

            self._database, self._maybe = sqlite3.connect(""), bytearray(_FILTER_SLOTS)
            self._database.execute("CREATE TABLE members (member TEXT PRIMARY KEY) WITHOUT ROWID")
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO members VALUES (?)", zip(sorted(self._recent)))
        for spilt in self._recent:
            self._maybe[hash(spilt) % _FILTER_SLOTS] = 1
        self._recent.clear()

    def take(self, member: str | None) -> bool:
        """Remove `member`, and say whether it was there."""
        if member is None:
            return False
        found = member in self._recent
        if found:
            self._recent.remove(member)
        if self._maybe and self._maybe[hash(member) % _FILTER_SLOTS]:
            found |= self._database.execute("DELETE FROM members WHERE member = ?", (member,)).rowcount > 0
        return found
