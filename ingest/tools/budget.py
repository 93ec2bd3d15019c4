"""Bounds on the work of following a tool call. One that is reached refuses the call, and never lets it pass."""

from ingest.tools.call import NotUnderstood


class Budget:
    def __init__(self, limit: int, refusal: str) -> None:
        """`refusal` has a `{}` for the limit, and says what to do."""
        self._left, self._refusal = limit, refusal.format(f"{limit:,}")

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise NotUnderstood(self._refusal)


def for_text() -> Budget:
    return Budget(4 << 20, "Once expanded, the call's text is over the limit of {} characters. Split it")


def for_lookups() -> Budget:
    return Budget(500_000, "The call would look through over the limit of {} names. Give it a smaller folder")
