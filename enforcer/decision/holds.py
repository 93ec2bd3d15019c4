"""Requests that wait: for a person under `@ask`, and for their rules to lapse under `@delay`.

A held request has been denied and logged. It ends in exactly one more request, which is a refusal or is decided afresh,
so nothing is ever allowed on a verdict from before the wait. Like the decision point, this never blocks.

Work that may have to wait is a `Resumable` generator, which `begin` runs as far as it can. It goes on in the very call
that releases its request, so nothing else is decided in between.
"""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeAlias, TypeVar, cast

from msgspec import Struct

from enforcer.base.types import Decision
from enforcer.decision.lifecycle import TRANSITIONS, State, Trigger
from enforcer.decision.point import DecisionPoint, Held, Lease
from ingest.event import HELD, SECOND, Cause, Retry
from ingest.requests import DEFAULT_SESSION, Request
from ingest.times import duration_text
from ingest.vocabulary import ACTION_TYPE, target
from rules import monitor
from rules.program import Rule

T = TypeVar("T")

TICK_SECONDS = 0.1
MAX_HELD, MAX_HELD_OF_A_SESSION, MAX_HELD_BYTES = 10_000, 1000, 64 << 20

Earlier: TypeAlias = Sequence[tuple[Request, Lease]]
"""The requests of the same operation that have been allowed."""


class Hold(Struct, eq=False):
    holds: "Holds"
    request: Request
    first: Held
    latest: Held
    lease: Lease | None
    earlier: Earlier
    detail: str
    """What an approver is shown beside the request. It is not logged."""
    weight: int
    approved_rules: frozenset[str] = frozenset()
    approver: str | None = None
    rules: Sequence[Rule] = ()
    """Those that it waits on just now, all of one mode. A person comes before a delay."""
    stale: list[str] = []
    """The ids that it had before `latest`'s."""
    deadlines: dict[str | None, float] = {}
    state: State = State.HELD
    then: Callable[[Decision], None] = lambda _: None

    @property
    def id(self) -> str:
        return self.first.request_id

    @property
    def session(self) -> str:
        return DEFAULT_SESSION if self.request.session is None else self.request.session

    @property
    def asks(self) -> bool:
        return self.rules[0].mode == "ask"

    @property
    def timeout(self) -> int:
        return min(rule.timeout for rule in self.rules)

    @property
    def deadline(self) -> float:
        return self.deadlines[self.rules[0].mode]


Resumable: TypeAlias = Generator[Hold, Decision, T]


class Waiting(Future[T]):
    """Work that is held. To cancel this is to withdraw its request."""

    def __init__(self, steps: Resumable[T], hold: Hold) -> None:
        super().__init__()
        self._steps, self.hold, hold.then = steps, hold, self._go_on
        self.add_done_callback(lambda _: self.hold.holds.withdraw([self.hold], "Its caller has given it up"))

    def _go_on(self, decision: Decision) -> None:
        try:
            self.hold = self._steps.send(decision)
            self.hold.then = self._go_on
        except StopIteration as end:
            if not self.done():
                self.set_result(end.value)
        except Exception as error:
            if not self.done():
                self.set_exception(error)


def begin(steps: Resumable[T]) -> T | Waiting[T]:
    try:
        return Waiting(steps, next(steps))
    except StopIteration as end:
        return cast(T, end.value)


def _subject(request: Request) -> tuple[str, str]:
    return request.action, target(ACTION_TYPE, request.action, request.input)


def _tally(counter: Counter[T], key: T, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]


class Holds:
    def __init__(self, point: DecisionPoint, has_approvers: bool) -> None:
        """While any is `waiting`, the owner calls `tick` every `TICK_SECONDS`."""
        self.point, self._has_approvers = point, has_approvers
        self.waiting: dict[str, Hold] = {}
        """By id, in the order of their arrival."""
        self.is_delaying = False
        """Whether a request may be waiting for a rule to lapse. A new one then needs `time_for`."""
        self._wake: Callable[[], None] = lambda: None
        self._sessions, self._subjects = Counter[str](), Counter[tuple[str, str]]()
        self._weight = self._probed = 0
        self._is_busy, self._closed = False, ""

    def on_arrival(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def wait(
        self, request: Request, held: Held, lease: Lease | None = None, earlier: Earlier = (), detail: str = ""
    ) -> Resumable[Decision]:
        size = len(repr(request)) + len(detail)
        hold = Hold(self, request, held, held, lease, earlier, detail, size, held.decision.approved_rules)
        self._schedule(hold)
        is_full = len(self.waiting) >= MAX_HELD or self._sessions[hold.session] >= MAX_HELD_OF_A_SESSION
        if self._closed or is_full or self._weight + size > MAX_HELD_BYTES:
            return self._refusal(hold, Cause.WITHDRAWN, self._closed or "Too many requests are waiting already")
        if hold.asks and not self._has_approvers:
            return self._refusal(
                hold, Cause.WITHDRAWN, "It needs a person's yes, and only `enforcer serve` can ask for one"
            )
        self.waiting[hold.id] = hold
        self._count(hold, 1)
        self._wake()
        return (yield hold)

    def _count(self, hold: Hold, change: int) -> None:
        self._weight += change * hold.weight
        _tally(self._sessions, hold.session, change)
        _tally(self._subjects, _subject(hold.request), change)
        self.is_delaying = bool(self.waiting) and self.point.may_delay

    def _schedule(self, hold: Hold) -> None:
        rules = [self.point.rules[index] for index in hold.latest.decision.rules]
        hold.rules = [rule for rule in rules if rule.mode == "ask"] or rules
        mode, deadline = hold.rules[0].mode, time.monotonic() + hold.timeout
        hold.deadlines[mode] = min(deadline, hold.deadlines.get(mode, deadline))

    def _refusal(self, hold: Hold, cause: Cause, why: str) -> Decision:
        return self.point.refuse_held(hold.request, hold.latest, cause, why, Retry(hold.id, approver=hold.approver))

    def _give_up(self, hold: Hold, cause: Cause, why: str) -> Decision:
        return self._end(hold, Trigger.GIVE_UP, self._refusal(hold, cause, why))

    def _end(self, hold: Hold, trigger: Trigger, decision: Decision) -> Decision:
        hold.state = TRANSITIONS[hold.state][trigger]
        del self.waiting[hold.id]
        self._count(hold, -1)
        hold.then(decision)
        return decision

    def _release(self, hold: Hold) -> Decision:
        point = self.point
        for request, lease in hold.earlier:
            if (denial := point.review(request, lease)) is not None:
                return self._give_up(hold, Cause.WITHDRAWN, f"While it waited, {denial.reason}")
        retry, admitted = Retry(hold.id, hold.approved_rules, hold.approver), hold.latest.decision.admitted
        decision = point.decide(hold.request, admitted=admitted, lease=hold.lease, retry=retry)
        if not isinstance(decision, Held):
            return self._end(hold, Trigger.RELEASE, decision)
        hold.state = TRANSITIONS[hold.state][Trigger.HOLD]
        hold.stale.append(hold.latest.request_id)
        hold.latest = decision
        self._schedule(hold)
        if hold.asks and not self._has_approvers:
            return self._give_up(hold, Cause.WITHDRAWN, "It now needs a person's yes")
        return decision

    def approve(self, hold: Hold, approver: str) -> Decision:
        """It approves the rules that the approver was shown, and no other."""
        hold.approved_rules, hold.approver = hold.approved_rules | {rule.id for rule in hold.rules}, approver
        del hold.deadlines["ask"]
        return self._release(hold)

    def decline(self, hold: Hold, approver: str, note: str) -> Decision:
        hold.approver = approver
        return self._give_up(hold, Cause.DECLINED, f"{approver} said no: {note}" if note else f"{approver} said no")

    def withdraw(self, holds: Iterable[Hold], why: str, cause: Cause = Cause.WITHDRAWN) -> None:
        for hold in [*holds]:
            if Trigger.GIVE_UP in TRANSITIONS[hold.state]:
                self._give_up(hold, cause, why)

    def close(self, why: str) -> bool:
        """Returns whether any was waiting."""
        self._closed, had_any = why, bool(self.waiting)
        self.withdraw(self.waiting.values(), why)
        return had_any

    def policy_changed(self) -> None:
        """A yes was to the old policy's rules, so it counts no more."""
        self._is_busy = True  # None can be probed until it has been decided under the new policy.
        try:
            for hold in [*self.waiting.values()]:
                if hold.id in self.waiting:
                    hold.approved_rules, hold.approver = frozenset(), None
                    self._release(hold)
        finally:
            self._is_busy = False
        self.is_delaying = bool(self.waiting) and self.point.may_delay

    def _still_holds(self, decision: monitor.Decision | None, hold: Hold) -> bool:
        if decision is None or decision is hold.latest.decision:
            return decision is not None
        return decision.cause == HELD and all(self.point.rules[index].mode == "delay" for index in decision.rules)

    def _release_lapsed(self) -> None:
        if self._is_busy or not self.is_delaying:
            return
        self._is_busy, now = True, self.point.stamp()
        try:
            for hold in [hold for hold in self.waiting.values() if not hold.asks]:
                if hold.id in self.waiting and not self._still_holds(self.point.probe(hold.latest), hold):
                    self._release(hold)
        finally:
            # The second at the start, since a window may have lapsed for those that were probed early.
            self._is_busy, self._probed = False, self.point.time if now // SECOND == self.point.time // SECOND else now

    def time_for(self, request: Request) -> int:
        """The time for a new request, once it can take no turn from one that is delayed."""
        point = self.point
        if point.time != self._probed and _subject(request) in self._subjects:
            self._release_lapsed()
        if (now := point.stamp()) // SECOND == self._probed // SECOND:
            return now
        self._release_lapsed()
        return point.stamp()

    def tick(self) -> None:
        if self.point.time != self._probed or self.point.clock_has_moved_on():
            self._release_lapsed()
        now = time.monotonic()
        for hold in [hold for hold in self.waiting.values() if hold.deadline <= now]:
            limit = duration_text(hold.timeout)
            why = f"Nobody approved it within {limit}" if hold.asks else f"It had not lapsed after {limit}"
            self.withdraw([hold], why, Cause.EXPIRED)
