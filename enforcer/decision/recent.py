"""What became of the latest requests, so that each allowed one gets one outcome, and no other gets any."""

from typing import Generic, TypeVar, cast
from weakref import WeakValueDictionary

from enforcer.base.types import OutcomeError
from ingest.text import shorten

T = TypeVar("T")

DENIED, ENDED, _TAKEN = "was denied", "already has an outcome", "is ended by the enforcement point that made it"


class Recent(Generic[T]):
    """Each request that is open, or else why it can have no outcome. It holds between one and two generations."""

    def __init__(self, generation: int) -> None:
        self._young: dict[str, T | str] = {}
        self._old: dict[str, T | str] = {}
        self._room = self._generation = generation
        self._taken = WeakValueDictionary[str, T]()
        """However old they are, for as long as their takers can still end them."""

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._young or request_id in self._old or request_id in self._taken

    def add(self, request_id: str, found: T | str, size: int = 0) -> None:
        """Each KiB of its `size` takes the room of another request."""
        self._young[request_id] = found
        self._room -= 1 + (size >> 10)
        if self._room <= 0:
            self._old, self._young, self._room = self._young, {}, self._generation

    def open(self, request_id: str) -> T:
        found = self._young.get(request_id) or self._old.get(request_id)
        if found is None and request_id in self._taken:
            found = _TAKEN
        if found is None:
            raise OutcomeError(f"there is no request `{shorten(request_id, 80)}`", 404)
        if isinstance(found, str):
            raise OutcomeError(f"the request `{request_id}` {found}", 409)
        return found

    def close(self, request_id: str, why: str) -> T:
        """For a request that is open."""
        generation = self._young if request_id in self._young else self._old
        found, generation[request_id] = generation[request_id], why
        return cast(T, found)

    def take(self, request_id: str) -> T:
        """Close it to all but the caller, who must keep what this returns until it has been ended."""
        found = self._taken[request_id] = self.close(request_id, _TAKEN)
        return found
