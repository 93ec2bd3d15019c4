"""A program without its history, against the whole program."""

import random

import pytest

from rules.monitor import Monitor
from rules.stateless import without_history
from tests.helpers.formulas import EVENT_SCHEMAS, SCHEMA, Formulas, trace
from tests.helpers.seeds import seeds
from tests.helpers.support import events_of, program_of

TESTS = ("context.input.size > 1", 'context.input.path == "a"', "context.input has note", "principal is Bot")


@pytest.mark.parametrize("seed", seeds(1))
def test_a_decision_with_no_error_is_that_of_the_whole_program(seed):
    rng, settled, left = random.Random(seed), 0, 0
    events = events_of(trace(rng, 40))
    for _ in range(30):
        rules = [Formulas(rng, portable=False).rule(1).rstrip().removesuffix(";") for _ in range(2)]
        guard = f"{rng.choice(['when', 'unless'])} {{ {rng.choice(TESTS)} }}"
        policy = f"permit() {guard};" + "".join(rng.choice([r.replace(")", f") {guard}", 1), r]) + ";" for r in rules)
        program = program_of(policy, SCHEMA, rng.choice(EVENT_SCHEMAS))
        whole, part = Monitor(program), Monitor(without_history(program))
        for event in events:
            verdict = None
            if event.kind == "request":
                expected, made = whole.decide(event), part.decide(event)
                assert made.errors or (made.verdict, made.rules, ()) == (
                    expected.verdict,
                    expected.rules,
                    expected.errors,
                )
                verdict, settled, left = expected.verdict, settled + (not made.errors), left + bool(made.errors)
            whole.commit(event, verdict)
    assert settled > 50 and left > 50
