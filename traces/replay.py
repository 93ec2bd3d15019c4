"""What a policy decides on a recorded history."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from ingest.event import SECOND, Event
from rules.monitor import Decision, Monitor, admitted
from traces.mismatches import CONFORMS, Mismatches
from traces.spilling import SpillingSet


class Listener(Protocol):
    def decided(self, event: Event, decision: Decision) -> None: ...

    def rejected(self, event: Event, number: int, why: str) -> None:
        """An event that is not a request was left out of the history. `number` counts all events, from 0."""


class TimeWentBack(Exception):
    """The trace needs a monitor that is not `ordered`."""

    def __init__(self, number: int) -> None:
        self.number = number


class Replay:
    """One pass over a history, during which the monitor may be changed."""

    def __init__(
        self, listener: Listener, *, strict: bool = False, counterfactual: bool = False, ordered: bool = True
    ) -> None:
        self._listener = listener
        self._strict = strict
        self._counterfactual = counterfactual
        self._ordered = ordered
        self._never_happened: SpillingSet | None = None
        """The requests that are now denied, and whose outcomes may yet come."""
        self._events = 0
        self.dropped = 0
        """Outcomes left out because their request is now denied."""
        self.mismatches: dict[str, tuple[int, str]] = {}

    def run(self, monitor: Monitor, events: Iterable[Event]) -> None:
        mismatches = Mismatches(monitor.program.schema, self._strict)
        mismatches.first = self.mismatches
        decision_kinds, never_happened = monitor.program.schema.decision_kinds, self._never_happened
        decide, commit, decided, check = monitor.decide, monitor.commit, self._listener.decided, mismatches.check
        if self._ordered and monitor.program.clauses:
            events = _in_order(events)
        for self._events, event in enumerate(events, self._events):  # noqa: B020
            recorded = event.recorded
            if recorded and recorded.refusal:
                decided(event, Decision("deny", "refused", (), (recorded.refusal,)))
                continue
            mismatch = None if event.form is CONFORMS else check(event, self._events)
            if event.kind in decision_kinds:
                if mismatch:
                    decision = Decision("deny", "invalid_request", (), (f"nonconforming request: {mismatch.message}",))
                else:
                    decision = admitted(decide(event)) if recorded and recorded.admitted else decide(event)
                    commit(event, decision.verdict)
                decided(event, decision)
                if decision.verdict == "allow":
                    if never_happened:  # A trace may use one id for several requests.
                        never_happened.take(event.request_id)
                elif event.request_id is not None and (
                    recorded.verdict == "allow" if recorded else self._counterfactual
                ):
                    never_happened = self._never_happened = never_happened or SpillingSet()
                    never_happened.add(event.request_id)
            elif never_happened and never_happened.take(event.request_id):
                self.dropped += 1
            elif mismatch:
                self._listener.rejected(event, self._events, f"nonconforming event: {mismatch.message}")
            else:
                commit(event, None)


def _in_order(events: Iterable[Event]) -> Iterator[Event]:
    latest: float = float("-inf")
    for number, event in enumerate(events):
        if event.time < latest and event.time // SECOND < latest // SECOND:
            raise TimeWentBack(number)
        latest = event.time
        yield event
