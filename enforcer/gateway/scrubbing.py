"""Takes echoes of secrets out of a reply, wherever its pieces happen to be cut."""

import re
import string
from functools import lru_cache

MASK = b"[REDACTED]"

_MIN_PART_CHARS = 8
_TOKEN = (string.ascii_letters + string.digits + "-._~+/=%\\:").encode()


def telling(*parts: str) -> list[str]:
    """Those parts of a secret that are too long to be ordinary text, or a dummy such as `X`."""
    return [part for part in parts if len(part) >= _MIN_PART_CHARS]


@lru_cache(64)
def _prepared(secrets: frozenset[bytes]) -> tuple[re.Pattern[bytes], bytes, int]:
    longest_first = sorted(secrets, key=len, reverse=True)
    alphabet = bytes(set(_TOKEN).union(*secrets))
    return re.compile(b"|".join(map(re.escape, longest_first))), alphabet, len(longest_first[0]) - 1


class Scrubber:
    """What it holds back does not depend on how well that matches a secret, or a client could guess one by the delay.

    It is the end of the last run of characters that secrets are made of. A line break ends a run, so no event waits.
    """

    def __init__(self, secrets: frozenset[bytes]) -> None:
        self._secrets = secrets
        self._pattern, self._alphabet, self._most_held = _prepared(secrets)
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(MASK, data) if any(secret in data for secret in self._secrets) else data

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        tail = data[max(0, len(data) - self._most_held) :]
        cut = len(data) - len(tail) + len(tail.rstrip(self._alphabet))
        if any(secret in data for secret in self._secrets):
            cut = max([cut, *(found.end() for found in self._pattern.finditer(data) if found.start() < cut)])
        self._held = data[cut:]
        return self.whole(data[:cut])

    def rest(self) -> bytes:
        held, self._held = self._held, b""
        return self.whole(held)
