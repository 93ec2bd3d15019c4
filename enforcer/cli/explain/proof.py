"""Finds one request, brings a monitor up to it, and prints the proof of its verdict."""

from collections.abc import Callable, Iterator

from enforcer.cli.history import chosen_histories
from enforcer.cli.replay.options import ReplayOptions, plan_of
from enforcer.cli.replay.plan import ReplayPlan
from enforcer.cli.replay.worker import policy_periods
from ingest.errors import InputError
from ingest.event import Event
from ingest.log.row import json_text
from ingest.log.state import LIVE
from ingest.text import printable, shorten
from rules.monitor import Decision
from rules.terms import leaves
from traces.changes import Side
from traces.explanation import Explainer, Explanation
from traces.histories import History, Opened, stored_events
from traces.mismatches import CONFORMS
from traces.replay import Replay

LAST = "last"


def _numbers(history: History, request: str) -> list[int]:
    """The rows that `request` could mean, in a stored history."""
    test = "verdict = 'deny'" if request == LAST else "seq = TRY_CAST($1 AS BIGINT) OR request_id = $1"
    with history.log() as connection:
        query = f"SELECT seq FROM log WHERE cause IS NOT NULL AND ({test}) ORDER BY seq DESC LIMIT 1"
        return [seq for (seq,) in connection.execute(query, [] if request == LAST else [request]).fetchall()]


def as_recorded(opened: Opened, seqs: list[int]) -> Iterator[Explanation | None]:
    """Under the policy that was in force, with the verdicts given before. None if that does not give its verdict."""
    from traces.versions import rebuild

    plan, history = ReplayPlan(sources=None), opened.history
    for compiled, sources, start, end in policy_periods(plan, opened, min(seqs, default=opened.last + 1)):
        for seq in (seq for seq in seqs if start <= seq <= end):
            monitor = plan.monitor(compiled, history)
            side = Side(monitor.program.rules, Explainer(compiled, monitor))
            (event,) = stored_events(history, seq, seq, lambda _: CONFORMS)
            rules = (rule for rule in monitor.program.rules if rule.actions is None or event.action in rule.actions)
            if any(leaves(rule.condition) for rule in rules):
                rebuild(monitor, sources, history.log, seq - 1)
            Replay(side).stepper(monitor)(event)
            assert side.last and event.recorded
            is_same = side.last.verdict == event.recorded.verdict
            yield side.explainer.explain(event, side.last, with_lapse=True) if is_same else None


def _replayed(
    plan: ReplayPlan, opened: Opened, is_meant: Callable[[int, Event, Decision], bool], is_last: bool
) -> Explanation | None:
    """Of the first request that `is_meant`, or the last, under the plan's policy."""
    assert plan.sources
    compiled = plan.compile(plan.sources)
    compiled.staging.declare(opened.tools)
    monitor = plan.monitor(compiled, opened.history, ordered=opened.history.format == LIVE)
    side, found, index = Side(monitor.program.rules, Explainer(compiled, monitor)), None, 0
    step = Replay(side, counterfactual=plan.counterfactual, per_session=plan.per_session).stepper(monitor)
    for event in opened.events(plan.sources, compiled):
        step(event)
        if (decision := side.last) is None:
            continue
        if is_meant(index, event, decision):
            found = side.explainer.explain(event, decision, with_lapse=True)
            if not is_last:
                break
        side.last, index = None, index + 1
    return found


def _explanation(request: str, plan: ReplayPlan, history: History) -> Explanation | None:
    if plan.sources and (request == LAST or history.state is None):
        return _replayed(
            plan,
            Opened(history, plan.home),
            lambda at, event, decision: (
                decision.verdict == "deny" if request == LAST else request in (str(at), event.request_id)
            ),
            is_last=request == LAST,
        )
    if not (numbers := _numbers(history, request) if history.state is not None else []):
        return None
    if plan.sources is None and history.format == LIVE:
        if explanation := next(as_recorded(Opened(history, plan.home), numbers)):
            return explanation
        raise InputError(f"the verdict on event {numbers[0]} rests on events that {history.place} does not have")
    if plan.sources is None and request == LAST:
        return None
    if plan.sources is None:
        raise InputError(f"`{request}` is in {history.source}, which no policy decided; give one with --policy FILE")
    (meant,) = stored_events(history, numbers[0], numbers[0], lambda _: None)
    opened = Opened(history, plan.home, numbers[0])
    same = meant.time, meant.request_id, meant.action
    return _replayed(
        plan, opened, lambda _, event, __: (event.time, event.request_id, event.action) == same, is_last=True
    )


def run_explain(request: str, options: ReplayOptions) -> None:
    if options.traces and options.policy is None and not all(trace.endswith(".parquet") for trace in options.traces):
        raise InputError("a trace has no policy of its own; give one with --policy FILE")
    if options.per_session and options.policy is None:
        raise InputError("--per-session is for a replay; give the policy with --policy FILE")
    plan = plan_of(options)
    with chosen_histories(options.traces, options.states, options.config, options.only) as histories:
        every = filter(None, (_explanation(request, plan, history) for history in histories))
        found = (
            max(every, key=lambda one: one.request.timestamp, default=None) if request == LAST else next(every, None)
        )
    if found is None:
        what = "denial" if request == LAST else f"request `{shorten(request, 80)}`; `enforcer log` shows their ids"
        raise InputError(f"there is no {what}")
    if options.format_ == "json":
        print(json_text(found))
        return
    asked = found.request
    session = f"  in session {asked.session}" if asked.session else ""
    print(printable(f"{found.verdict.upper()}  {asked}{session}"))
    print(found.text(), end="")
