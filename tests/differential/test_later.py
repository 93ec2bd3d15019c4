"""Looking ahead and reviewing, against a monitor that does neither."""

import random

import pytest
from msgspec import structs

from ingest.event import SECOND
from rules.later import Later
from rules.monitor import Decision, Monitor
from tests.helpers.formulas import EVENT_SCHEMAS, SCHEMA, Formulas, trace
from tests.helpers.seeds import seeds
from tests.helpers.support import events_of, program_of


@pytest.mark.parametrize("seed", seeds(2))
def test_looking_ahead_foretells_the_verdict_and_leaves_the_windows_as_they_were(seed):
    rng, foretold = random.Random(seed), 0
    events = events_of(trace(rng, 50))
    for _ in range(40):
        policy = "\n".join(Formulas(rng, portable=False).rule(rng.choice([1, 1, 2])) for _ in range(2))
        program = program_of("permit();" + policy.replace("permit", "forbid"), SCHEMA, rng.choice(EVENT_SCHEMAS))
        plain, asked, history = Monitor(program), Monitor(program), []
        later = Later(asked)
        for event in events:
            verdict = None
            if event.kind == "request":
                expected = plain.decide(event)
                assert (made := asked.decide(event)).rules == later.review(event, made, {}).rules == expected.rules, (
                    policy
                )
                verdict = expected.verdict
            history.append((event, verdict))
            for monitor in (plain, asked):
                monitor.commit(event, verdict)
            seconds = verdict == "deny" and later.seconds_until_changed(event, Decision("deny", "forbidden"))
            if seconds and rng.random() < 0.1:
                fresh, foretold = Monitor(program), foretold + 1
                for past in history:
                    fresh.commit(*past)
                waits = [wait for wait in (seconds - 1, seconds) if wait]
                verdicts = [fresh.decide(structs.replace(event, time=event.time + n * SECOND)).verdict for n in waits]
                assert verdicts == ["deny", "allow"][-len(waits) :], policy
    assert foretold
