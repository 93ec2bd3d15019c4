"""How far a long replay has got: in place on a terminal, and elsewhere a line now and then.

`click.progressbar` cannot do this. Tried on a terminal, it drew a bar for a replay of no events and left it on the
screen. Tried elsewhere, as in a CI log, it printed its label and then nothing for four million events.
"""

import sys
import time


class Progress:
    def __init__(self, unit: str, total: int | None = None) -> None:
        self._unit, self._total, self._count = unit, total, 0
        self._is_terminal, self._is_shown = sys.stderr.isatty(), False
        self._due = time.monotonic() + (1 if self._is_terminal else 30)

    def advance(self, count: int = 1) -> None:
        self._count += count
        if time.monotonic() >= self._due:
            self._due, self._is_shown = time.monotonic() + (0.25 if self._is_terminal else 30), self._is_terminal
            of = f" of {self._total:,}" if self._total else ""
            text = f"replayed {self._count:,}{of} {self._unit}"
            print(f"\r{text}" if self._is_terminal else f"{text}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
