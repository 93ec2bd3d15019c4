"""Proofs over windows that hold more events than the prover keeps."""

import pytest

from rules.proof import Prover
from rules.terms import leaves
from tests.helpers.support import events_of, line, program_of

KEPT = 20


def reads(paths, size=1):
    return [line(0, "Read", f'path: "{path}", size: {size}', logged=f'requestId: "{path}"') for path in paths]


def proof(formula, lines, is_request_known=False):
    """Its truth for a last request, on the path `a`, and each fact with the numbers of the events that it cites."""
    program = program_of(f"forbid () when temporal {{ {formula} }};")
    events = events_of([*lines, line(0, "Push")])
    prover = Prover(program, about=events[-1] if is_request_known else None, limit=KEPT)
    for event in events:
        prover.commit(event, None)
    holds, facts = prover.prove(*leaves(program.rules[0].condition), steps=1000)
    return holds, [(fact.kind, fact.number, [past.number for past in fact.events]) for fact in facts]


@pytest.mark.parametrize(
    ("total", "kind", "expected"),
    [
        ("count_within(1h, Read{})", "count", 100),
        ("sum_within(n, 1h, Read{input.size: n})", "sum", 700),
        ("count_distinct_within(p, 1h, Read{input.path: p})", "count", 50),
    ],
)
@pytest.mark.parametrize("form", ["{} >= 50", "!({} < 50)"])
def test_a_total_is_exact_and_cites_its_last_ten_events(total, kind, expected, form):
    history = reads([*range(50)] * 2, size=7)
    assert proof(form.format(total), history) == (True, [(kind, expected, [*range(91, 101)])])


def test_a_total_under_its_bound_is_exact_too():
    assert proof("count_within(1h, Read{}) > 100", reads(range(100))) == (False, [("count", 100, [*range(91, 101)])])


@pytest.mark.parametrize(("is_request_known", "cited"), [(True, [1, 2, 3]), (False, [])])
def test_the_total_of_a_key_that_others_have_crowded_out(is_request_known, cited):
    formula = "count_within(1h, Read{input.path: context.input.path}) >= 3"
    assert proof(formula, reads(["a"] * 3 + ["b"] * 100), is_request_known) == (True, [("count", 3, cited)])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ('formerly within 1h Read{input.path like "*.key"}', (True, [("matched", 0, [1])])),
        ("formerly within 1h Read{input.path: context.input.path}", (True, [("matched", 0, [2])])),
        ('formerly within 1h Read{input.path: "other"}', (False, [("absent", 3600, [])])),
        ('!Write{} since within 1h Read{input.path: "a"}', (True, [("matched", 0, [2])])),
        ('Read{} since within 1h Read{input.path: "a"}', (False, [("broken", 0, [2, 103])])),
        ('exists (p: String). formerly within 1h Read{input.path: p} && p like "*.key"', (True, [("unfound", 0, [])])),
    ],
)
def test_a_taint_from_before_many_other_events(formula, expected):
    assert proof(formula, reads(["id.key", "a", *range(100)]), is_request_known=True) == expected


def test_a_join_that_cannot_be_searched_leaves_the_count_beside_it():
    join = "exists (id: String). formerly within 1h Read{requestId: id} && formerly within 1h Write{requestId: id}"
    history = [*reads(range(100)), line(0, "Write", logged='requestId: "0"')]
    holds, facts = proof(f"({join}) && count_within(1h, Read{{}}) > 5", history)
    assert holds and [fact[:2] for fact in facts] == [("count", 100), ("unfound", 0)]
