"""Where Dogwood 1.2 decides differently from the 1.0.0 reference, which the differential tests therefore avoid."""

import json

import pytest

from tests.helpers.semantics import BOB, holds, verdicts
from tests.helpers.support import SCHEMA, agreed, event_schema, events_of, line, program_of, run


def test_any_field_pinned_on_every_kind_partitions_the_history():
    events = event_schema("pin actor: principalType(A) = principal")
    steps = [("Test", 'User::"ann"'), ("Write", BOB), ("Read", 'User::"ann"')]
    lines = [line(0, action, who=who, logged=f"actor: {who}") for action, who in steps]
    assert holds("previous within 1h Test{}", lines, events) == "dda"


def test_a_pin_to_an_attribute_does_not_partition_it():
    events = event_schema("pin dept: String = principal.dept")
    steps = [("Test", "a"), ("Write", "b"), ("Read", "a")]
    lines = [line(0, name, logged=f'dept: "{d}"', entities=f'User::"ann": {{dept: "{d}"}}') for name, d in steps]
    assert holds("previous within 1h Test{}", lines, events) == "ddd"
    assert holds("formerly within 1h Test{}", lines, events) == "ada"


def test_null_is_absent_everywhere():
    lines = [line(0, "Read", "note: null")]
    assert holds("Read{input.note: *}", lines) == "d"
    assert verdicts("permit() when { context.input has note };", lines) == "d"


def test_arrays_are_sets():
    lines = [line(0, "Write", 'labels: ["a", "b"]'), line(0, "Read", 'labels: ["b", "a", "a"]')]
    assert holds("previous within 1h Write{input.labels: context.input.labels}", lines) == "da"


def test_constructors_in_a_trace_are_values():
    inputs = 'cost: decimal("1.50"), at: datetime("2026-01-02"), from: ip("10.0.0.1"), for: duration("1h")'
    policy = """permit() when { context.input.cost == decimal("1.5") && context.input.at > datetime("2026-01-01")
        && context.input.from.isInRange(ip("10.0.0.0/8")) && context.input.for.toMinutes() == 60 };"""
    assert verdicts(policy, [line(0, "Read", inputs)]) == "a"


def test_the_id_and_type_of_the_scope_are_ordinary_attributes():
    assert holds('Read{} && principal.id == "ann"', [line(0, "Read")]) == "d"
    assert holds('Read{} && principal.type == "User"', [line(0, "Read")]) == "d"


def test_a_key_with_a_dot_is_not_a_path():
    assert (
        holds("Read{input.opt.depth: 1}", [line(0, "Read", '"opt.depth": 1'), line(0, "Read", "opt: {depth: 1}")])
        == "da"
    )


def test_a_common_type_of_the_root_namespace_gives_its_fields():
    schema = """type In = { n: Long };
        namespace N { entity E; action A appliesTo { principal: E, resource: E, context: { input: In } }; }"""
    signature = next(iter(program_of("", schema).schema.signatures.values()))
    assert list(signature.fields.attributes["input"].attributes) == ["n"]


def test_timepoints_have_no_order():
    both = "exists (s: Timepoint). exists (t: Timepoint). previous within 1h tp(s) && tp(t) && "
    assert [holds(both + test, [line(0, "Read")] * 2) for test in ("s < t", "s > t", "s != t")] == ["dd", "dd", "da"]


def test_escapes_are_cedars_everywhere():
    lines = [line(0, "Read", r'path: "A\n\u{e9}\""', who=r'User::"a)\tb"')]
    assert holds(r'Read{input.path: "\x41\né\"", callerPrincipal: User::"a)\u{9}b"}', lines) == "a"
    assert verdicts(r'permit() when { context.input.path like "\x41*\"" };', lines) == "a"


def test_comments_in_formulas_and_macros_are_ignored():
    policy = """def temporal m() { // } ?x
        Read{} }; permit() when temporal { // }
        m() };"""
    assert verdicts(policy, [line(0, "Read"), line(0, "Write")]) == "ad"


def test_a_variable_can_be_shadowed_at_another_type():
    formula = 'exists (x: String). Read{input.path: x} && (exists (x: Long). Read{input.size: x} && x > 0) && x == "a"'
    assert holds(formula, [line(0, "Read")]) == "a"


def test_an_undeclared_provider_denies_every_request():
    program = program_of('permit(); permit(principal, action == Action::"Push", resource) when { A::B(1) };')
    assert agreed(program, events_of([line(0, "Read")])) == [
        ("deny", (), ("the provider call `A::B(1)` failed: it is not declared",))
    ]


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (line(1, "Read", who='Repo::"r"'), "should be User or Bot, not Repo"),
        (line(1, "Read", 'path: "a"'), "`input.size` (Long) is required"),
        (line(1, "Read", "path: 1, size: 1"), "`input.path` should be String, not Long"),
        (line(1, "Read", context="extra: 1"), "`context.extra` is not in the schema"),
        (line(1, "Read", 'path: "a", size: 1, tier: Tier::"mid"'), "should be one of low, high"),
        (line(1, "Reed"), 'did you mean `Action::"Read"`'),
        (
            line(1, "Read").replace('callerPrincipal: User::"ann"', f"callerPrincipal: {BOB}"),
            "not the event's own `principal`",
        ),
        (line(1, "Read").replace('callerPrincipal: User::"ann", ', ""), "`callerPrincipal` (User or Bot) is required"),
    ],
)
def test_a_nonconforming_request_is_judged_as_written_unless_strict(write, bad, why):
    good = [line(0, "Read", 'path: "a", size: 1, tier: Tier::"low"'), line(0, "Read")]
    trace = write("t.log", "\n".join([*good * 3, bad, bad]))
    arguments = [
        "replay",
        write("p.dw", "permit();"),
        "--policy-schema",
        write("s", SCHEMA),
        "--trace",
        trace,
        "--format",
        "json",
    ]
    lenient = run(*arguments)
    assert {found["verdict"] for found in json.loads(lenient.stdout)["verdicts"]} == {"allow"}
    assert why in lenient.stderr and "at event 7" not in lenient.stderr
    strict = json.loads(run(*arguments, "--strict").stdout)["verdicts"]
    assert [found["verdict"] for found in strict] == ["allow"] * 6 + ["deny"] * 2
    assert why in strict[-1]["errors"][0]


def test_strict_replay_leaves_a_nonconforming_outcome_out_of_the_history(write):
    policy = write("p.dw", 'permit() when temporal { formerly within 1h Action::"Test"::response{} };')
    trace = write("t.log", line(3, "Test::response", logged="output: {ok: 1}") + "\n" + line(4, "Read"))
    arguments = ["replay", policy, "--policy-schema", write("s", SCHEMA), "--trace", trace]
    assert run(*arguments).stdout == "@4 (time point 0): ALLOW  [rules: 0]\n"
    assert run(*arguments, "--strict").stdout.splitlines() == [
        "@3 (event 0 of the trace): REJECTED, not ingested",
        "    error: nonconforming event: `output.ok` should be Bool, not Long",
        "@4 (time point 0): DENY",
    ]
