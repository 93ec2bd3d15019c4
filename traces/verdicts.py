"""A replay's verdicts as text: as the `dogwood` command prints them, as JSON, or for a person at a terminal."""

import datetime as dt
from collections.abc import Callable

from msgspec import Struct

from ingest.event import SECOND, Event
from ingest.log.row import json_text
from ingest.text import printable, shorten
from ingest.vocabulary import target
from rules.monitor import Decision
from rules.program import Rule

_MAX_REMEMBERED = 10_000
_YEAR_2001, _YEAR_10000 = 978_307_200, 253_402_300_800


class Printer:
    """Formats each distinct decision once, and writes in batches."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._pending: list[str] = []
        self._texts: dict[Decision, str] = {}
        self._rules: tuple[Rule, ...] = ()
        self.decisions = self.denied = self.changed = 0

    def under(self, rules: tuple[Rule, ...]) -> None:
        self._rules = rules

    def decided(self, event: Event, decision: Decision) -> None:
        text = self._texts.get(decision)
        if text is None:
            if len(self._texts) > _MAX_REMEMBERED:
                self._texts.clear()
            text = self._texts[decision] = self._decision(decision)
        self._pending.append(self._line(event, text))
        self.decisions += 1
        if decision.verdict == "deny":
            self.denied += 1
        if event.recorded and event.recorded.verdict != decision.verdict:
            self.changed += 1
        if len(self._pending) > 4096:
            self._flush()

    def rejected(self, event: Event, number: int, why: str) -> None:
        heading = f"@{event.time // SECOND} (event {number} of the trace): REJECTED, not ingested"
        self._pending.append(f"{heading}\n    error: {printable(why)}\n")

    def finish(self) -> None:
        self._flush()

    def _flush(self) -> None:
        self._write("".join(self._pending))
        self._pending.clear()

    def _decision(self, decision: Decision) -> str:
        rules = f"  [rules: {', '.join(map(self._rule, decision.rules))}]" if decision.rules else ""
        return (
            decision.verdict.upper() + rules + "".join(f"\n    error: {printable(error)}" for error in decision.errors)
        )

    def _rule(self, index: int) -> str:
        return str(index)

    def _line(self, event: Event, text: str) -> str:
        return f"@{event.time // SECOND} (time point {self.decisions}): {text}\n"


class TerminalPrinter(Printer):
    def _rule(self, index: int) -> str:
        return printable(self._rules[index].id)

    def _line(self, event: Event, text: str) -> str:
        seconds, action = event.time // SECOND, event.action
        dated = _YEAR_2001 <= seconds < _YEAR_10000
        when = f"{dt.datetime.fromtimestamp(seconds, dt.UTC):%Y-%m-%d %H:%M:%S}" if dated else f"@{seconds:<6}"
        on = target(action.type, action.id, event.context.get("input"))
        what = printable(shorten(action.id if on == action.id else f"{action.id} {on}", 100))
        verdict = "ALLOW" if text.startswith("ALLOW") else "DENY"
        was = (
            f"  (was {event.recorded.verdict})" if event.recorded and event.recorded.verdict != verdict.lower() else ""
        )
        return f"{self.decisions:>4}  {when}  {verdict:<5}  {what}{was}{text.removeprefix(verdict)}\n"


class JsonPrinter(Printer):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__(write)
        self._rejected: list[dict[str, object]] = []
        self._pending.append('{"verdicts":[')

    def rejected(self, event: Event, number: int, why: str) -> None:
        self._rejected.append({"event": number, "timestamp": event.time // SECOND, "errors": [why]})

    def finish(self) -> None:
        self._pending.append(f'\n],"rejected":{json_text(self._rejected)}}}\n')
        self._flush()

    def _decision(self, decision: Decision) -> str:
        ids = [self._rules[index].id for index in decision.rules]
        keys = {"verdict": decision.verdict, "determining_rules": decision.rules, "errors": decision.errors}
        return json_text(keys | {"rules": ids, "cause": decision.cause})[1:-1]

    def _line(self, event: Event, text: str) -> str:
        about = json_text(_About(event.action.id, event.request_id, event.recorded.verdict if event.recorded else None))
        comma, index = "," if self.decisions else "", self.decisions
        return f'{comma}\n{{"index":{index},"timestamp":{event.time // SECOND},{text},{about[1:]}'


class _About(Struct, omit_defaults=True, gc=False):
    action: str
    request_id: str | None = None
    recorded: str | None = None
