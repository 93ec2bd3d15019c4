"""The prover that explains a decision, against the evaluator that made it."""

import random

import pytest

from rules.monitor import Monitor
from rules.proof import Prover
from rules.terms import leaves
from tests.helpers.formulas import EVENT_SCHEMAS, SCHEMA, Formulas, trace
from tests.helpers.seeds import seeds
from tests.helpers.support import events_of, program_of


@pytest.mark.parametrize("seed", seeds(2))
def test_a_proof_agrees_with_the_evaluator_and_cites_no_later_event(seed):
    rng, truths = random.Random(seed), set()
    for _ in range(50):
        policy, events = Formulas(rng, portable=False).rule(rng.choice([1, 2, 2, 3])), events_of(trace(rng, 40))
        program = program_of(policy, SCHEMA, rng.choice(EVENT_SCHEMAS))
        monitor, prover, names = Monitor(program), Prover(program), leaves(program.rules[0].condition)
        for number, event in enumerate(events, 1):
            verdict = monitor.decide(event).verdict if event.kind == "request" else None
            expected = {name: monitor.evaluator.holds(event, name) for name in names if verdict}
            monitor.commit(event, verdict)
            prover.commit(event, verdict)
            for name, truth in expected.items():
                holds, facts = prover.prove(name, 10**7)
                assert holds == truth, (policy, number)
                assert all(past.number <= number for fact in facts for past in fact.events)
                truths.add(truth)
    assert truths == {True, False}
