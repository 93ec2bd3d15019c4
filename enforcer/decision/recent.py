"""The states of the latest requests, by id, so that each allowed one gets one outcome, and no other gets any."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from msgspec import Struct

from enforcer.base.types import OutcomeError
from enforcer.decision.lifecycle import TRANSITIONS, State, Trigger
from ingest.event import Event
from ingest.text import shorten

_FROM_OPEN, _TAKE = TRANSITIONS[State.OPEN], Trigger.TAKE
_WHY_NO_REPORT = {
    State.DENIED: "was denied",
    State.HELD: "was denied",
    State.ENDED: "already has an outcome",
    State.GRANTED: "is ended by the enforcement point that made it",
}


class Open(Struct, weakref=True):
    """An allowed request that has no outcome yet."""

    event: Event
    channel: str


class Recent:
    """It holds between one and two generations. Of a request that is no longer open, it keeps only the state."""

    def __init__(self, generation: int) -> None:
        self._young: dict[str, Open | State] = {}
        self._old: dict[str, Open | State] = {}
        self._places_left = self._generation = generation
        self._taken = WeakValueDictionary[str, Open]()
        """However old they are, for as long as their takers can still finish them."""
        self._reserved: set[str] = set()
        """Likewise those that a run has allowed by itself, and has yet to end."""

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._young or request_id in self._old or self._is_taken(request_id)

    def _is_taken(self, request_id: str) -> bool:
        return request_id in self._taken or request_id in self._reserved

    def reserve(self, request_ids: Iterable[str]) -> None:
        self._reserved.update(request_ids)

    def unreserve(self, request_ids: Iterable[str]) -> None:
        self._reserved.difference_update(request_ids)

    def add(self, request_id: str, found: Open | State, size: int = 0) -> None:
        """Each KiB of its `size` takes the place of another request."""
        self._young[request_id] = found
        self._places_left -= 1 + (size >> 10)
        if self._places_left <= 0:
            self._old, self._young, self._places_left = self._young, {}, self._generation

    def open(self, request_id: str) -> Open:
        """The request, if its outcome can be reported. Otherwise this raises `OutcomeError`."""
        found = self._young.get(request_id) or self._old.get(request_id)
        if isinstance(found, Open):
            return found
        if found is None and not self._is_taken(request_id):
            raise OutcomeError(f"there is no request `{shorten(request_id, 80)}`", 404)
        raise OutcomeError(f"the request `{request_id}` {_WHY_NO_REPORT[found or State.GRANTED]}", 409)

    def close(self, request_id: str, trigger: Trigger) -> tuple[Open, State]:
        """Moves an open request on. Whoever takes one must keep it until it has been finished."""
        generation = self._young if request_id in self._young else self._old
        found, state = generation[request_id], _FROM_OPEN[trigger]
        assert isinstance(found, Open)
        generation[request_id] = state
        if trigger is _TAKE:
            self._taken[request_id] = found
        return found, state
