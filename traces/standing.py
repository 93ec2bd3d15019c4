"""What `enforcer status` reads from the log: the sessions of late, and the use of each budget."""

from pathlib import Path

from msgspec import Struct

from compiler import compile_policy
from ingest.event import NO_ENTITIES, POLICY_CAUSES, SECOND, Event
from ingest.log import controls
from ingest.log.reader import EVENT_SELECTION, history
from ingest.log.row import to_events
from ingest.log.select import needed_events
from ingest.log.store import Connection
from ingest.requests import refitted
from ingest.values import Entity
from rules import budgets
from rules.needs import needs
from rules.program import Program
from rules.proof import Prover
from traces.versions import logged_tools, logged_versions

RECENT_SECONDS = 900
_SAMPLES, _KEYS_SHOWN = 1000, 5


class Session(Struct):
    session: str
    last: int
    """In seconds since the epoch."""
    allowed: int
    denied: int
    observed: int


class Use(Struct):
    rule: str
    description: str | None
    measure: str
    """`count` or `sum`."""
    used: int | None
    comparison: str
    bound: int
    window_seconds: int
    key: dict[str, str]


class Lease(Struct):
    sessions: list[Session]
    budgets: list[Use]
    suspended: list[str | None]
    observes: bool


def _sessions(connection: Connection, now: int, running: list[str]) -> list[Session]:
    query = """SELECT session, max(time_ns) // 1000000000, count(*) FILTER (verdict = 'allow'),
            count(*) FILTER (verdict = 'deny' AND cause <> 'held'), count(*) FILTER (cause = 'observed')
        FROM log WHERE cause IS NOT NULL AND session IS NOT NULL GROUP BY session
        HAVING max(time_ns) > ? OR list_contains(?::VARCHAR[], session) ORDER BY 2 DESC, 1"""
    return [Session(*row) for row in connection.execute(query, [now - RECENT_SECONDS * SECOND, running]).fetchall()]


def _requests(connection: Connection, budget: budgets.Budget, now: int) -> list[Event]:
    """The latest that its rule may have been for."""
    actions = None if budget.rule.actions is None else [action.id for action in budget.rule.actions]
    query = f"""SELECT {EVENT_SELECTION} FROM log WHERE cause IN {POLICY_CAUSES} AND time_ns >= $1
        AND ($2::VARCHAR[] IS NULL OR list_contains($2::VARCHAR[], action)) ORDER BY seq DESC LIMIT {_SAMPLES}"""
    since = max(0, now - (budget.window + 1) * SECOND)
    return [*to_events(connection.execute(query, [since, actions]).fetchall())]


def _uses(connection: Connection, program: Program, now: int, last: int) -> list[Use]:
    found, prover, uses = budgets.budgets(program), Prover(program), list[Use]()
    for event in needed_events(connection, needs(program), now, 1, last) if found else ():
        prover.commit(refitted(event, program.schema), event.recorded.verdict if event.recorded else None)
    moment = Event(now, Entity("", ""), "", {}, {}, None, None, NO_ENTITIES)
    for budget in found:
        totals = [*budgets.used(program, prover, budget, _requests(connection, budget, now), moment)] or [({}, 0)]
        rule, measure = budget.rule, "sum" if budget.aggregate.summed else "count"
        for named, total in sorted(totals, key=lambda pair: -(pair[1] or 0))[:_KEYS_SHOWN]:
            uses.append(
                Use(rule.id, rule.description, measure, total, budget.comparison, budget.bound, budget.window, named)
            )
    return uses


def standing(state: Path, now: int, running: list[str]) -> Lease:
    """Under the policy that was loaded last."""
    with history(state) as connection:
        (versions, last), uses = logged_versions(connection), list[Use]()
        if versions and (compiled := compile_policy(versions[-1][2], stage=True)).program:
            compiled.staging.declare(logged_tools(connection))
            ((latest,),) = connection.execute(f"SELECT time_ns FROM log WHERE seq = {last:d}").fetchall()
            uses = _uses(connection, compiled.program, max(now, latest), last)
        observes = bool(versions and versions[-1][2].observe)
        return Lease(_sessions(connection, now, running), uses, [*controls.suspensions(connection)], observes)
