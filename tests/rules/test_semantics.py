"""The consequences of Dogwood's definition that authors rely on. Every case runs on both evaluators."""

import pytest

from tests.helpers.semantics import BOB, holds, verdicts
from tests.helpers.support import agreed, event_schema, events_of, line, program_of

OK = "output: {ok: true}"


def sized(at, size, action="Write"):
    return line(at, action, f'path: "a", size: {size}')


def test_a_budget_and_a_gate_together():
    policy = """
        permit (principal, action in [Action::"Test", Action::"Write"], resource);
        permit (principal, action == Action::"Push", resource)
        when temporal { !Write{} since within 1h Test::response{ output.ok: true } };
        forbid (principal, action == Action::"Write", resource)
        when temporal { sum_within(n, 1m, Write{ input.size: n }) > 10 };"""
    lines = [sized(0, 6), line(1, "Test::response", logged=OK), line(2, "Push"), sized(3, 6), line(4, "Push")]
    assert verdicts(policy, [*lines, sized(61, 5), sized(64, 5)]) == "aaddda"


def test_both_ends_of_a_window_are_closed():
    assert holds("formerly within 10s Write{}", [line(0, "Write"), line(10, "Read"), line(11, "Read")]) == "aad"


def test_the_request_being_decided_and_denied_ones_are_counted():
    assert holds("count_within(1h, Read{}) == 3", [line(0, "Read")] * 4) == "ddad"


def test_a_verdict_is_on_earlier_requests_only_so_retries_cost_nothing():
    lines = [line(at, "Read") for at in (0, 1, 2, 3, 10, 11, 12, 13)]
    assert holds('count_within(10s, Read{verdict: "allow"}) < 2', lines) == "aadddaad"
    assert holds("formerly within 1h Read{verdict: *}", lines[:2]) == "da"


def test_a_schemas_own_verdict_field_wins():
    lines = [line(0, "Read", logged='verdict: "guilty"'), line(5, "Read")]
    events = event_schema("callerPrincipal: principalType(A), verdict: String")
    assert holds('formerly within 1s Read{verdict: "guilty"}', lines, events) == "ad"


def test_like_works_in_patterns_and_on_variables():
    lines = [line(at, "Read", f"path: {path}") for at, path in enumerate(['"x/keys"', "7", '"x/keys/a"', '"b"'])]
    assert holds('formerly within 1h Read{input.path like "*/keys/*"}', lines) == "ddaa"
    assert holds('exists (p: String). formerly within 1h Read{input.path: p} && p like "*/keys/*"', lines) == "ddaa"


def test_previous_is_the_last_event_of_any_kind():
    lines = [line(0, "Test"), line(0, "Read"), line(1, "Test"), line(1, "Test::response"), line(1, "Read")]
    assert holds("previous within 1h Test{}", lines) == "dadd"


def test_the_left_of_since_must_hold_now_and_need_not_at_the_anchor():
    lines = [line(0, action) for action in ("Test", "Read", "Read", "Write", "Read")]
    assert holds("Read{} since within 1h Test{}", lines) == "aaadd"


def test_nested_windows_add_up():
    lines = [line(0, "Test"), line(10, "Write"), line(20, "Read"), line(21, "Read")]
    assert holds("formerly within 10s (Write{} && formerly within 10s Test{})", lines) == "daad"


def test_aggregates_are_over_sets():
    lines = [sized(0, 5), sized(1, 5), sized(2, 2)]
    assert holds("(sum n for (n: Long). where formerly within 1h Write{input.size: n}) == 7", lines) == "dda"
    assert holds("sum_within(n, 1h, Write{input.size: n}) == 12", lines) == "dda"
    assert holds("(count for (t: Timepoint). where formerly within 1h Write{} && tp(t)) == 1", lines) == "aaa"


def test_a_sum_is_exact_on_the_way_and_clamped_at_the_end():
    most = 2**63 - 1
    lines = [sized(0, size) for size in (most, most, -most, -most + 1)]
    assert holds(f"sum_within(n, 1h, Write{{input.size: n}}) == {most}", lines) == "aaad"


def test_a_missing_value_matches_nothing_and_compares_false_both_ways():
    lines = [line(0, "Read")]
    assert holds("Read{input.note: *}", lines) == "d"
    assert holds("Read{input.note: context.input.note}", lines) == "d"
    assert holds('Read{} && context.input.note != "x"', lines) == "d"
    assert holds('Read{} && !(context.input.note == "x")', lines) == "a"


def test_true_is_not_one_and_one_is_not_a_decimal():
    lines = [sized(0, size) for size in ("true", "1.0", '"1"', "1")]
    assert holds("Write{input.size: 1}", lines) == "ddda"
    assert holds("(count for (n: Long). where formerly within 1h Write{input.size: n}) == 4", lines) == "ddda"
    assert holds("sum_within(n, 1h, Write{input.size: n}) == 1", lines) == "ddda"


def test_a_scope_follows_action_groups_and_a_pattern_does_not():
    lines = [line(0, "Write"), line(0, "Read")]
    assert verdicts('permit (principal, action in Action::"Change", resource);', lines) == "ad"
    assert holds('formerly within 1h Action::"Change"::request{}', lines) == "dd"


def test_by_default_each_principal_has_its_own_history():
    lines = [line(0, "Test"), line(1, "Write", who=BOB), line(2, "Read"), line(3, "Read", who=BOB)]
    assert holds("previous within 1h Test{}", lines) == "ddad"
    assert holds("previous within 1h Test{}", lines, event_schema()) == "dadd"
    assert holds("formerly within 1h Test{callerPrincipal: *}", lines) == "adad"


def test_an_event_stamped_later_is_outside_the_window_and_hides_nothing():
    lines = [line(0, "Write"), line(100, "Write"), line(5, "Read"), line(50, "Read")]
    assert holds("count_within(10s, Write{}) == 1", lines, ordered=False) == "aaad"
    assert holds("previous within 1h Write{}", lines, ordered=False) == "dadd"


def test_a_negative_window_holds_nothing():
    assert holds("!(exists (p: String). formerly within -1s Read{input.path: p})", [line(0, "Read")]) == "a"


OVERFLOW = "(principal, action, resource) when { context.input.size + 9223372036854775807 > 0 };"


def test_an_erroring_forbid_denies_and_names_the_error():
    program, events = program_of(f'permit(); @id("cap") forbid {OVERFLOW}'), events_of([line(0, "Read")])
    error = "error while evaluating policy `cap`: integer overflow: the result does not fit in 64 bits"
    assert agreed(program, events) == [("deny", (1,), (error,))]
    assert agreed(program, events, skip_errors=True) == [("allow", (0,), (error,))]


def test_an_erroring_permit_is_skipped():
    assert verdicts(f"permit {OVERFLOW}", [line(0, "Read")]) == "d"
    assert verdicts(f"permit {OVERFLOW} permit();", [line(0, "Read")]) == "a"


@pytest.mark.parametrize(
    ("request_", "error"),
    [
        ('@0 Action::"Read"::request()', "needs a principal and a resource"),
        (line(0, "Read", who='"ann"'), "needs a principal and a resource"),
        (line(0, "Read", "cost: 1.12345"), "decimal that Cedar refuses: 1.12345"),
        (line(0, "Read", entities='User::"ann": {dept: 1}'), "should be String, not Long"),
        (line(0, "Read", entities='User::"ann": {dept: "x"} in [Repo::"r"]'), "cannot be in a Repo"),
        (line(0, "Read", entities='Robot::"r": {}'), "not in the schema"),
    ],
)
def test_a_request_that_cannot_be_evaluated_is_denied_and_stays_in_the_history(request_, error):
    program = program_of("permit(); forbid() when temporal { count_within(1h, Read{}) == 2 };", events=event_schema())
    first, second = agreed(program, events_of([request_, line(1, "Read")]))
    assert first[0] == "deny" and error in first[2][0]
    assert second == ("deny", (1,), ())


def test_text_in_a_policy_or_an_event_is_only_ever_data():
    text = r"""\"); __import__('os')._exit(9) # {0} ''' X <= Y \n"""
    policy = f"""@id("{text}") permit() when {{ context["{text}"] == "{text}" && context.input.path like "{text}*" }}
        when temporal {{ formerly within 1h Read{{input.path: "{text}"}} }};"""
    lines = [line(0, "Read", f'path: "{path}"', context=f'"{text}": "{text}"') for path in (text + "x", text)]
    assert verdicts(policy, lines) == "da"


def test_like_takes_no_time_to_fail():
    policy = f'permit() when {{ context.input.path like "{"*a" * 200}*b*" }};'
    assert verdicts(policy, [line(0, "Read", f'path: "{"a" * 100_000}{end}"') for end in ("", "b")]) == "da"


def test_formulas_and_expressions_run_at_the_limit_of_nesting():
    deep = "formerly within 1s (" * 60 + "Write{}" + ")" * 60
    assert holds(deep, [line(0, "Read"), line(0, "Write"), line(1, "Read")]) == "daa"
    assert (
        verdicts("permit() when { " + "(1 + " * 60 + "context.input.size" + ")" * 60 + " == 61 };", [sized(0, 1)])
        == "a"
    )


def test_independent_variables_are_not_multiplied_out():
    parts = (f"(exists (v{n}: Long). formerly within 1h Write{{input.size: v{n}}}) && " for n in range(10))
    assert holds("".join(parts) + "formerly within 1h Test{}", [sized(0, size) for size in range(12)]) == "d" * 12


def test_a_clause_may_enumerate_more_windows_than_python_nests_loops():
    binders = "".join(f"exists (v{n}: Long). " for n in range(25))
    parts = " && ".join(f"formerly within 1h Write{{input.size: v{n}}} && v{n} > context.input.size" for n in range(25))
    assert holds(binders + parts, [sized(0, 2), sized(1, 1, "Read")]) == "da"
