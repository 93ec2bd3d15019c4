"""Which class `compile --cost` puts a rule in. `make bench` measures that the classes mean what they say."""

import pytest

from rules.incremental import IncrementalEvaluator
from tests.helpers.support import SCHEMA, program_of, run, spelt_out

SAME = "input.path: context.input.path"
FLAT = [
    f"formerly within 1h Read{{{SAME}}}",
    'formerly within 1h (Read{input.path like "*.key"} && context.input.size > 9)',
    'exists (p: String). formerly within 1h Read{input.path: p} && p like "*.key"',
    "exists (p: String). formerly within 1h Read{input.path: p} && p == context.input.path",
    "exists (n: Long). formerly within 1h (Write{input.size: n} && !(n < 100))",
    f"previous within 1h Read::response{{{SAME}}}",
    f"!Write{{{SAME}}} since within 1h Test::response{{output.ok: true}}",
    f"Read{{}} since within 1h Test{{{SAME}}}",
    f'count_within(1h, Read{{{SAME}, verdict: "allow"}}) >= context.input.size',
    f"bind(total, sum_within(n, 1h, Write{{{SAME}, input.size: n}} && n > 0), total > 5 && total < 9)",
    "count_distinct_within(p, 1h, Read{input.path: p, callerResource: resource}) > 5",
    "(count for (t: Timepoint). where !Test{} since within 1h (Write{} && tp(t))) > 5",
    "formerly within 1h (Write{} && count_within(1m, Read{}) > 5)",
    "formerly within 1h (exists (p: String). Write{input.path: p} && formerly within 1h Read{input.path: p})",
    "exists (p: String). formerly within 1h Write{input.path: p} && !formerly within 1h Read{input.path: p}",
    "exists (p: String). formerly within 1h Read{input.path: p} && count_within(1h, Write{input.path: p}) > 3",
    f"exists (r: String). formerly within 1h Read{{{SAME}, requestId: r}}"
    " && formerly within 1m Read::response{requestId: r}",
    "count_within(1h, exists (r: String). Read::response{requestId: r}"
    f" && formerly within 1h Read{{{SAME}, requestId: r}}) > 3",
]
SCAN = [
    "exists (n: Long). formerly within 1h (Write{input.size: n} && n > context.input.size)",
    f"formerly within 1h (Write{{}} && formerly within 1h Read{{{SAME}}})",
    f"formerly within 1h (Write{{}} && count_within(1m, Read{{{SAME}}}) > 5)",
    f"count_within(1h, Write{{}} && !Write{{{SAME}}}) > 5",
    "formerly within 1h (Test{}"
    " && formerly within 1h (exists (n: Long). Write{input.size: n} && n > context.input.size))",
]
NESTED = [f"formerly within 1h (Write{{}} && count_distinct_within(r, 1h, Read{{{SAME}, requestId: r}}) > 5)"]


def rule(formula):
    return f"forbid () when temporal {{ {formula} }};"


@pytest.mark.parametrize(
    ("formula", "power"), [(f, n) for n, formulas in enumerate([FLAT, SCAN, NESTED]) for f in formulas]
)
def test_the_class_of_a_formula(formula, power):
    assert IncrementalEvaluator(program_of(rule(formula)), ordered=True).costs == [power]


def test_compile_names_each_rules_class(write):
    policy = write("p.dw", spelt_out('@id("all") permit();' + "".join(rule(kind[0]) for kind in (FLAT, SCAN, NESTED))))
    shown = run("compile", policy, "--policy-schema", write("s", SCHEMA), "--cost").stdout
    assert shown.splitlines()[1:5] == [
        "   0  stateless    all",
        "   1  flat         policy_1",
        "   2  scan         policy_2",
        "   3  nested scan  policy_3",
    ]
