"""Places in source text, and what is wrong at them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct, structs

from ingest.errors import near_miss
from ingest.text import display_width, printable, shorten

MAX_REPORTED = 100
_CONTEXT = 60  # Characters shown on each side of a span in a very long line.


class Source(Struct, frozen=True, eq=False):
    name: str
    text: str

    def __post_init__(self) -> None:
        # A program may pass text that it has read itself, with the file's byte-order mark still on it.
        structs.force_setattr(self, "text", self.text.removeprefix("\ufeff"))


class Span(Struct, frozen=True, gc=False):
    source: Source
    start: int
    end: int

    def to(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)


def _visible(text: str) -> str:
    return printable(text.replace("\t", "    "))


class Diagnostic(Struct, frozen=True):
    severity: Literal["error", "warning"]
    code: str
    message: str
    span: Span
    help: str | None = None

    def render(self) -> str:
        """The message, then the line with the span underlined."""
        span, text = self.span, self.span.source.text
        first = span.start - span.column + 1
        last = end if (end := text.find("\n", span.start)) >= 0 else len(text)
        stop = min(span.end, last, span.start + 2 * _CONTEXT)
        before, after = text[first : span.start], text[stop:last].rstrip()
        before = _visible(before if len(before) <= 2 * _CONTEXT else "..." + before[-_CONTEXT:])
        marked = _visible(text[span.start : stop])
        margin = " " * len(str(span.line))
        lines = [
            f"{self.severity}: {printable(shorten(self.message, 1000))}",
            f"{margin}--> {printable(span.source.name)}:{span.line}:{span.column}",
            f"{margin} |",
            f"{span.line} | {before}{marked}{_visible(shorten(after, 2 * _CONTEXT))}",
            f"{margin} | {' ' * display_width(before)}{'^' * max(1, display_width(marked))}",
        ]
        return "\n".join(lines + ([f"{margin} = help: {printable(self.help)}"] if self.help else []))


class LoadError(Exception):
    """Source that cannot run at all. `Report.catching` turns it into a diagnostic."""

    def __init__(self, message: str, span: Span, help: str | None = None, code: str = "syntax") -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic("error", code, message, span, help)


class TooManyErrors(Exception):
    """The work is given up. The report says so, with an error."""


class Report:
    """The diagnostics so far, each once. They are limited because the cost of one grows with the source."""

    def __init__(self, limit: float = float("inf")) -> None:
        self._found: dict[Diagnostic, None] = {}
        self._room = {"error": limit, "warning": limit}
        self._last: list[Diagnostic] = []
        self.errors = 0

    def add(self, diagnostic: Diagnostic) -> None:
        severity = diagnostic.severity
        self.errors += severity == "error"
        if diagnostic in self._found:
            return
        if self._room[severity] > 0:
            self._found[diagnostic] = None
        elif self._room[severity] == 0:
            self._last.append(Diagnostic(severity, "limit", f"further {severity}s are not reported", diagnostic.span))
        self._room[severity] -= 1
        if self._room["error"] < 0:
            raise TooManyErrors

    def error(self, code: str, message: str, span: Span, help: str | None = None) -> None:
        self.add(Diagnostic("error", code, message, span, help))

    def warn(self, code: str, message: str, span: Span, help: str | None = None) -> None:
        self.add(Diagnostic("warning", code, message, span, help))

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            self.add(error.diagnostic)

    def in_order(self) -> tuple[Diagnostic, ...]:
        placed = sorted(self._found, key=lambda found: (found.span.source.name, found.span.start, found.message))
        return (*placed, *self._last)


def suggest(name: str, known: Iterable[object]) -> str | None:
    """Help for an unknown name: the near miss, or else the choices if they are few."""
    choices = sorted(map(str, known))
    if found := near_miss(name, choices):
        return f"did you mean `{found}`?"
    return "expected one of " + ", ".join(f"`{choice}`" for choice in choices) if 0 < len(choices) <= 12 else None
