"""A tool's JSON Schema as an action, through the embedded engine."""

import random

import jsonschema
import pytest

from compiler.cedar_schema import actions_text
from compiler.staging import parse_actions
from enforcer import Engine, OutcomeError, PolicyError
from ingest.tools.typed import action_name, declaration
from ingest.vocabulary import ACTION_SCHEMA
from tests.helpers.box import PERMIT_ALL
from tests.helpers.seeds import ROUNDS, SEED
from tests.helpers.support import event_schema

LEAVES = [
    *(
        ({"type": "string"}, 'é"\n'),
        ({"type": "integer"}, 3.0),
        ({"type": "integer"}, -(10**30)),
        ({"type": "null"}, None),
    ),
    *(
        ({"type": "number"}, 1e300),
        ({"type": "number"}, -0.00001),
        ({"type": "boolean"}, False),
        (True, [1, {"a": None}]),
    ),
    *(
        ({"enum": [1, "a", None]}, 1),
        ({"const": 2.5}, 2.5),
        ({"type": "object"}, {"k": [1]}),
        ({"type": "array"}, [None, 1]),
    ),
    ({"type": ["string", "null"]}, None),
    ({"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "integer"}}, ["a", 1]),
    ({"$ref": "#/$defs/tree"}, {"children": [{"children": []}], "size": 1.5}),
    (
        {"type": "object", "properties": {"n": {"type": "integer"}, "n_decimal": {"type": "string"}}},
        {"n": 1, "n_decimal": "x"},
    ),
]
TREE = {
    "type": "object",
    "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}, "size": {"type": "number"}},
}


def generated(chance, depth, kind=None):
    """A schema, and a value that is valid under it."""
    kind = kind or chance.choice(["leaf", "object", "array", "anyOf", "allOf"] if depth else ["leaf"])
    if kind == "leaf":
        return chance.choice(LEAVES)
    parts = [generated(chance, depth - 1) for _ in range(chance.randint(1, 3))]
    if kind == "array":
        return {"type": "array", "items": parts[0][0]}, [parts[0][1]] * 2
    if kind != "object":
        return {kind: [schema for schema, _ in parts[: 3 if kind == "anyOf" else 1]]}, parts[0][1]
    named = dict(zip(chance.sample(["a", "b-c", "if", "", "é"], len(parts)), parts, strict=True))
    required = chance.sample([*named], chance.randint(0, len(named)))
    value = {name: part[1] for name, part in named.items() if name in required or chance.random() < 0.7}
    schema = {"type": "object", "properties": {name: part[0] for name, part in named.items()}, "required": required}
    return schema, value | {"extra": 1}


def test_no_valid_call_is_denied_and_each_schema_reads_back():
    engine, chance = Engine(PERMIT_ALL), random.Random(SEED)
    for number in range(300 * ROUNDS):
        schema, value = generated(chance, 3, "object")
        schema |= {"$defs": {"tree": TREE}}
        assert jsonschema.Draft202012Validator(schema).is_valid(value)
        decision = engine.decide_tool(f"t-{number % 7}", value, input_schema=schema, output_schema=schema)
        assert decision, (schema, value, decision.reason)
        engine.tool_outcome(decision.request_id, structured=chance.choice([value, generated(chance, 2)[1]]))
        actions = {action_name("if", 'a "b"'): declaration(schema, schema)}
        assert parse_actions(actions_text(actions)) == actions


def test_a_schema_that_would_expand_without_end_is_cut_short():
    levels = {f"d{n}": {"properties": {name: {"$ref": f"#/$defs/d{n + 1}"} for name in "abcdefgh"}} for n in range(50)}
    unions = {"allOf": [{"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}] * 60}
    for schema in ({"$ref": "#/$defs/d0", "$defs": levels}, unions, {"$ref": "#"}, {"properties": 3, "type": 4}):
        assert Engine(PERMIT_ALL).decide_tool("t", {"a": {}}, input_schema=schema)


def rule(when, tool="pay"):
    return f'@id("r") forbid (principal, action == Tool::Action::"{tool}", resource) {when};'


PAY = {"properties": {"amount": {"type": "number"}}, "required": ["amount"]}


def test_a_fraction_past_a_limit_is_past_it(engine):
    limits = 'when { context.input.amount > 100 || context.input.amount_decimal.lessThan(decimal("0.5")) }'
    decider = Engine(PERMIT_ALL + rule(limits), engine=engine)
    verdicts = [
        bool(decider.decide_tool("pay", {"amount": n}, input_schema=PAY)) for n in (0.4, 0.5, 100, 100.00001, 1e99, "5")
    ]
    assert verdicts == [False, True, True, False, False, False]


def test_a_rule_that_reads_fields_denies_until_their_schema_is_known_and_one_that_reads_none_needs_none():
    after = 'when temporal { formerly within 1h Tool::Action::"look"::response{ output.text like "*secret*" } }'
    decider = Engine(PERMIT_ALL + rule("when { context.input has amount }") + rule(after, "send").replace('"r"', '"s"'))
    assert "whose schema is not known" in decider.decide_tool("pay", {"amount": 1}).reason
    looked = decider.decide_tool("look", {"for": "x"})
    assert decider.decide_tool("send")
    decider.tool_outcome(looked.request_id, "a secret")
    assert decider.decide_tool("send").rules == ("s",)
    with pytest.raises(OutcomeError, match="has not ended"):
        decider.tool_outcome(looked.request_id)


def test_a_schema_that_the_operator_gave_cannot_be_changed_by_a_caller():
    pinned = ACTION_SCHEMA + actions_text({action_name(None, "pay"): declaration(PAY)})
    policy = PERMIT_ALL + rule("when { context.input.amount > 100 }")
    decider = Engine(policy, policy_schema=pinned, event_schema=event_schema())
    assert [bool(decider.decide_tool("pay", {"amount": n}, input_schema={})) for n in (1, 101)] == [True, False]


@pytest.mark.parametrize(
    "policy",
    [
        'forbid (principal, action == Bx::Action::"fs:read", resource);',
        rule('when temporal { formerly within 1h Box::Action::"fs:read"::response{ input.pth: "a" } }'),
        rule('when temporal { formerly within 1h Box::Action::"fs:raed"::response{} }'),
        rule('when temporal { formerly within 1h Tool::Action::"a"::respons{} }'),
        """forbid (principal, action == Box::Action::"fs:read", resource) when { context.input.pth == "a" }
        when temporal { formerly within 1h crm::Action::"a"::response{ input.x: 1 } };""",
    ],
)
def test_what_no_tools_schema_could_mend_is_refused_at_once(policy):
    with pytest.raises(PolicyError):
        Engine(policy)
