"""The requests of one conversation that have had no reply, each way, and how long each may wait.

The id of a request that was given up stays taken, so that its late reply cannot pass for another's. Ids are kept as
text, since some servers do not tell 1 from "1".
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from enforcer.decision.calls import DecidedCall
from enforcer.mcp.frames import LIST, LISTEN, Id, is_id

_AFTER_RUBBISH_SECONDS, _FOR_A_PERSON_SECONDS = 5, 3600
_MAX_WAITING, _MAX_TAKEN = 10_000, 100_000


class Sent(Struct):
    """A request that the server has."""

    id: Id
    method: str
    call: DecidedCall | None
    cursor: object
    progress_token: Id | None
    heard_at: float
    """When it was sent, or last made progress."""
    doubted_at: float = -1


class Pending:
    """No message costs more for there being many requests."""

    def __init__(self, timeout: float, taken: set[str] | None = None) -> None:
        """`taken` is shared by the conversations of one session over HTTP, where a server may send a reply again."""
        self._timeout, self._is_shared = timeout, taken is not None
        self.taken = set[str]() if taken is None else taken
        self._sent: dict[str, Sent] = {}
        self._undoubted: dict[str, Sent] = {}
        self._by_token: dict[Id | None, Sent] = {}
        self._asked: dict[str, str] = {}
        """The methods of the server's own requests, but for its pings."""
        self._pings: set[str] = set()
        self._asked_at = self._replied_at = 0.0
        self.lists = set[str]()
        """The ids of the requests for tools."""
        self._readings, self._stopped_at, self._stopped_for = 0, 0.0, 0.0
        self._rubbish = ""

    def _now(self) -> float:
        return (self._stopped_at if self._readings else time.monotonic()) - self._stopped_for

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The clock stands still meanwhile: a server is not late for the time that the broker takes over a message."""
        if not self._readings:
            self._stopped_at = time.monotonic()
        self._readings += 1
        try:
            yield
        finally:
            self._readings -= 1
            if not self._readings:
                self._stopped_for += time.monotonic() - self._stopped_at

    def __iter__(self) -> Iterator[Sent]:
        return iter([*self._sent.values()])

    def has(self, id_: Id) -> bool:
        return str(id_) in self._sent

    def is_taken(self, id_: Id) -> bool:
        return str(id_) in self.taken

    @property
    def is_full(self) -> bool:
        return len(self._sent) >= _MAX_WAITING or len(self.taken) >= _MAX_TAKEN

    def add(self, id_: Id, method: str, params: dict[str, Any], call: DecidedCall | None) -> None:
        token = meta.get("progressToken") if isinstance(meta := params.get("_meta"), dict) else None
        cursor = params.get("cursor") if method == LIST else None
        sent = Sent(id_, method, call, cursor, token if is_id(token) else None, self._now())
        self._sent[str(id_)] = self._undoubted[str(id_)] = self._by_token[sent.progress_token] = sent
        self.taken.add(str(id_))
        if method == LIST:
            self.lists.add(str(id_))

    def answered(self, id_: Id) -> Sent | None:
        if (sent := self.give_up(id_)) or not self._is_shared:
            self.free(id_)
        return sent

    def give_up(self, id_: Id) -> Sent | None:
        self._undoubted.pop(str(id_), None)
        self.lists.discard(str(id_))
        if (sent := self._sent.pop(str(id_), None)) and self._by_token.get(sent.progress_token) is sent:
            del self._by_token[sent.progress_token]
        return sent

    def free(self, id_: Id) -> None:
        """No reply can come under this id any more."""
        self.taken.discard(str(id_))

    def ask(self, id_: Id, method: str) -> bool:
        """The server asks the client. Returns whether there is room, and the id is free."""
        key = str(id_)
        if len(self._asked) + len(self._pings) >= _MAX_WAITING or key in self._asked:
            return False
        if method == "ping":
            self._pings.add(key)
        else:
            self._pings.discard(key)
            self._asked[key], self._asked_at = method, self._now()
        return True

    def unask(self, id_: Id) -> str | None:
        """The server waits for this no longer. Returns its method."""
        if (key := str(id_)) in self._pings:
            self._pings.remove(key)
            return "ping"
        if key in self._asked:
            self._replied_at = self._now()
        return self._asked.pop(key, None)

    def renew(self, progress_token: Id) -> None:
        if sent := self._by_token.get(progress_token):
            sent.heard_at, self._undoubted[str(sent.id)] = self._now(), sent

    def doubt(self, rubbish: str) -> None:
        """Many servers print a banner, or a line of their log, and then answer all the same."""
        self._rubbish = rubbish
        for sent in self._undoubted.values():
            sent.doubted_at = self._now()
        self._undoubted.clear()

    def overdue(self, id_: Id) -> str | None:
        """What to say of a request that has waited too long. None has while the server awaits a reply."""
        now, sent = self._now(), self._sent.get(str(id_))
        if sent is None or sent.method == LISTEN or (self._asked and now < self._asked_at + _FOR_A_PERSON_SECONDS):
            return None
        is_late = now > (since := max(sent.heard_at, self._replied_at)) + self._timeout
        if sent.doubted_at >= since and (is_late or now > sent.doubted_at + _AFTER_RUBBISH_SECONDS):
            return f"sent {self._rubbish}, and no reply"
        if is_late:
            return f"has not answered for {self._timeout:g} seconds; the operator can raise its `timeout`"
        return None
