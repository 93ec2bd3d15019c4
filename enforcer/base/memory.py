"""A limit on what large messages may take in all, while each is held whole in memory.

What has arrived counts, not what is announced, so that a sender who stalls takes only as much room as it has filled.
"""

_SMALL_BYTES = 256 << 10
"""These are not counted, so that large messages cannot crowd them out."""


class MemoryBudget:
    def __init__(self, size: int = 512 << 20) -> None:
        self.size, self.used = size, 0

    def why_full(self) -> str:
        return f"the large messages that are being held exceed {self.size:,} bytes in all; try again later"


class Reservation:
    """One message's part of a room, until it is closed."""

    def __init__(self, room: MemoryBudget) -> None:
        self._room, self._size = room, 0

    def resize(self, size: int) -> bool:
        """False if it does not fit. It is then given up at once, so that the others can finish."""
        room, size = self._room, size if size > _SMALL_BYTES else 0
        others = room.used - self._size
        fits = others + size <= room.size
        self._size = size if fits else 0
        room.used = others + self._size
        return fits

    def close(self) -> None:
        self.resize(0)
