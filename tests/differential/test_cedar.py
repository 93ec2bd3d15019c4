"""Random Cedar expressions, a good many of them ill-typed, against Cedar itself."""

import random

import cedarpy
import pytest

from ingest.event import Event
from ingest.plain import Readers, untyped
from ingest.values import Entity
from tests.helpers.seeds import seeds
from tests.helpers.support import agreed, program_of

SCHEMA = """
entity Org; entity Team in [Org, Team]; entity Repo;
entity User in [Team] = { dept: String, level: Long, boss?: User } tags Long;
action All; action Change in All; action Write in Change appliesTo { principal: User, resource: Repo };
"""


def entity(type_, id_):
    return {"__entity": {"type": type_, "id": id_}}


def data(type_, id_, attrs=None, parents=(), **more):
    return {
        "uid": {"type": type_, "id": id_},
        "attrs": attrs or {},
        "parents": [{"type": t, "id": i} for t, i in parents],
        **more,
    }


ENTITIES = [
    data("User", "ann", {"dept": "ops", "level": 1, "boss": entity("User", "bob")}, [("Team", "core")], tags={"a": 1}),
    data("User", "bob", {"dept": "a*b", "level": 0}),
    data("Team", "core", parents=[("Team", "all")]),
    data("Team", "all", parents=[("Org", "o")]),
]
ACTIONS = [
    data("Action", "Write", parents=[("Action", "Change")]),
    data("Action", "Change", parents=[("Action", "All")]),
]
_STRINGS = ["", "a", "ab", "abab", "a*b", "ops", "é\n", "b/a"]
ATOMS = {
    "bool": ["true", "false", "context.flag"],
    "long": [
        "0",
        "1",
        "2",
        "(-1)",
        "9223372036854775807",
        "(-9223372036854775808)",
        "4611686018427387904",
        "context.n",
        "context.r.n",
    ],
    "string": [
        '""',
        '"a"',
        '"ab"',
        '"a*b"',
        '"ops"',
        r'"\u{e9}\n"',
        r'"\x61"',
        "context.s",
        "context.r.s",
        'context["t"]',
    ],
    "entity": [
        "principal",
        "resource",
        "action",
        "context.who",
        'User::"ann"',
        'User::"eve"',
        'Team::"all"',
        'Org::"o"',
        'Action::"All"',
    ],
    "set": ["context.items", "[]"],
    "record": ["context.r", "context", "{}"],
    "decimal": [
        "context.d",
        *(
            f'decimal("{text}")'
            for text in [
                "1.0",
                "1.00",
                "-0.0001",
                "922337203685477.5807",
                "922337203685477.5808",
                "01.5",
                "1",
                "1.23456",
                "-0.0",
            ]
        ),
    ],
    "ip": [
        "context.ip",
        *(
            f'ip("{text}")'
            for text in [
                "10.0.0.1",
                "10.0.0.0/8",
                "10.0.0.1/8",
                "127.0.0.1",
                "127.0.0.1/4",
                "::1",
                "::1/127",
                "ff00::1",
                "ff00::/7",
                "224.0.0.1",
                "0.0.0.0/0",
                "::ffff:1.2.3.4",
                "10.0.0.01",
                "10.0.0.1/08",
                "10.0.0.1/32",
                "fe80::1%1",
            ]
        ),
    ],
    "datetime": [
        f'datetime("{text}")'
        for text in [
            "2024-02-29",
            "2023-02-29",
            "1969-12-31T23:59:59.999Z",
            "0000-01-01",
            "2024-02-29T01:00:00+0100",
            "2024-02-29T00:00:00-2400",
            "2024-02-29T00:00:60Z",
            "9999-12-31T23:59:59Z",
            "2024-02-29T00:00:00",
        ]
    ],
    "duration": [
        f'duration("{text}")'
        for text in [
            "1h",
            "60m",
            "-1d2h3m4s5ms",
            "1ms",
            "-1500ms",
            "9223372036854775807ms",
            "-9223372036854775808ms",
            "106751991168d",
            "1m1h",
            "",
            "0s",
        ]
    ],
}
_ORDER = ["<", "<=", ">", ">="]
FORMS = {
    "bool": [
        *["(<bool> && <bool>)", "(<bool> || <bool>)", "(<bool> || <bool> || <bool> && <bool>)", "(!<bool>)"] * 3,
        *(f"(<{type_}> {operator} <{type_}>)" for type_ in ATOMS for operator in ("==", "!=")),
        *(
            f"(<{type_}> {operator} <{type_}>)"
            for type_ in ("long", "long", "datetime", "duration")
            for operator in _ORDER
        ),
        *(
            f'(<string> like "{pattern}")'
            for pattern in ["a*", "*b", "*a*", "a*b", r"a\*b", "*", "", "*a*b*", "a*ab", "a**"]
        ),
        *(
            f"(<{type_}> has {name})"
            for type_ in ("record", "entity")
            for name in ("n", "boss", '"s"', "boss.dept", "r.n", "dept.x")
        ),
        *["(<entity> in <entity>)", "(<entity> in [<entity>, <entity>])", "(<entity> in <set>)", "(<entity> is User)"]
        * 2,
        *["(<entity> is User in <entity>)", "<entity>.hasTag(<string>)", "<set>.isEmpty()", "(<bool> == <long>)"],
        *["<set>.contains(<any>)", "<set>.containsAll(<set>)", "<set>.containsAny(<set>)", "[1, 0].contains(<any>)"]
        * 2,
        *(
            f"<decimal>.{name}(<decimal>)"
            for name in ("lessThan", "lessThanOrEqual", "greaterThan", "greaterThanOrEqual")
        ),
        *(f"<ip>.{name}()" for name in ("isIpv4", "isIpv6", "isLoopback", "isMulticast")),
        *["<ip>.isInRange(<ip>)"] * 3,
    ],
    "long": [
        *[
            "(<long> + <long>)",
            "(<long> - <long>)",
            "(<long> * <long>)",
            "(-<long>)",
            "(<long> - <long> * <long> + <long>)",
        ],
        *["<entity>.level", "<record>.n", "<entity>.getTag(<string>)"],
        *(f"<duration>.to{unit}()" for unit in ("Milliseconds", "Seconds", "Minutes", "Hours", "Days")),
    ],
    "string": ["<entity>.dept", "<record>.s"],
    "entity": ["<entity>.boss"],
    "set": ["[<any>]", "[<long>, <long>]", "[<bool>, <long>]", "[<string>, <string>, <string>]", "[<record>]"],
    "record": ["{n: <long>}", '{n: <bool>, "s": <string>}', "{s: <string>, n: <long>}"],
    "decimal": ["decimal(<string>)"],
    "ip": [],
    "datetime": ["<datetime>.offset(<duration>)", "<datetime>.toDate()"],
    "duration": ["<datetime>.durationSince(<datetime>)", "<datetime>.toTime()"],
}


def expression(rng, type_, depth):
    if type_ == "any" or rng.random() < 0.04:
        type_ = rng.choice(list(ATOMS))
    if depth <= 0 or rng.random() < (0.05 if type_ == "bool" else 0.45):
        return rng.choice(ATOMS[type_])
    text = rng.choice([*FORMS[type_], f"(if <bool> then <{type_}> else <{type_}>)"])
    for name in [*ATOMS, "any"]:
        text = text.replace(f"<{name}>", f"\0{name}\0")
    return "".join(
        expression(rng, part, depth - 1) if index % 2 else part for index, part in enumerate(text.split("\0"))
    )


def context(rng):
    values = {
        "flag": rng.random() < 0.5,
        "n": rng.choice([0, 1, -2, 2**63 - 1]),
        "s": rng.choice(_STRINGS),
        "t": rng.choice(_STRINGS),
        "r": {"n": rng.choice([0, 1, True]), "s": rng.choice(_STRINGS)},
        "who": entity("User", rng.choice(["ann", "bob"])),
        "items": rng.sample([0, 1, True, "a", {"n": 1}, entity("Team", "core")], rng.randrange(3)),
        "d": {"__extn": {"fn": "decimal", "arg": "1.0"}},
        "ip": {"__extn": {"fn": "ip", "arg": "10.1.2.3"}},
    }
    others = [1, True, "a", entity("User", "ann"), ["a"]]
    return {
        name: value if rng.random() > 0.08 else rng.choice(others)
        for name, value in values.items()
        if rng.random() > 0.08
    }


def compare_with_cedar(rng, conditions, requests):
    policy = "\n".join(f"permit (principal, action, resource) when {{ {condition} }};" for condition in conditions)
    program, parsed, outcomes = program_of(policy, SCHEMA), cedarpy.PolicySet.from_str(policy), set()
    entities = Readers(program.schema, lenient=False).entities(ENTITIES, [])
    contexts = [context(rng) for _ in range(requests)]
    scope = Entity("User", "ann"), Entity("Repo", "r")
    events = [
        Event(0, Entity("Action", "Write"), "request", {}, untyped(found), *scope, entities) for found in contexts
    ]
    for values, (_, held, errors) in zip(contexts, agreed(program, events), strict=True):
        request = {"principal": 'User::"ann"', "action": 'Action::"Write"', "resource": 'Repo::"r"', "context": values}
        cedar = cedarpy.is_authorized(request, parsed, ENTITIES + ACTIONS).diagnostics
        failed = {error.split("`")[1].replace("_", "") for error in errors}
        cedar_failed = {error.split("`")[1] for error in cedar.errors}
        for index, condition in enumerate(conditions):
            outcome = index in held, f"policy{index}" in failed
            assert outcome == (f"policy{index}" in cedar.reasons, f"policy{index}" in cedar_failed), (condition, values)
            outcomes.add(outcome)
    assert outcomes == {(True, False), (False, False), (False, True)}


@pytest.mark.parametrize("seed", seeds(12))
def test_expressions_hold_fail_and_raise_where_cedars_do(seed):
    rng = random.Random(seed)
    compare_with_cedar(rng, [expression(rng, "bool", rng.choice([1, 2, 3, 4])) for _ in range(250)], 6)


@pytest.mark.parametrize("seed", seeds(8))
def test_the_rule_index_skips_no_rule_that_holds_or_raises(seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices("ab", k=rng.randrange(1, 4)))

    def guard():
        path = rng.choice(["context.s", "context.s", "context.t", "context.r.s"])
        tests = [f'{path} == "{text()}"', f'["{text()}", 1].contains({path})', f'{path} like "{text()}*{text()}"']
        tests += [f'{path} like "{shape.format(text())}"' for shape in ("{}*", "*{}", "*{}*", "{}")]
        others = [
            "context has s",
            "context.n == 1",
            "context.flag",
            "context.n > 0",
            "context.r has s",
            "context.flag == true",
        ]
        return rng.choice([*tests, *tests, f"({' || '.join(rng.choices(tests, k=rng.choice([2, 4])))})", *others])

    compare_with_cedar(rng, [" && ".join(guard() for _ in range(rng.choice([1, 1, 2, 3]))) for _ in range(250)], 25)


@pytest.mark.parametrize("seed", seeds(2))
def test_long_runs_of_patterns_hold_and_raise_where_cedars_do(seed):
    rng = random.Random(seed)

    def likes():
        path = rng.choice(["context.s", "context.s", "context.r.s", "context.items"])
        patterns = ("".join(rng.choices(["a", "b", "ab", "*"], k=rng.randrange(5))) for _ in range(rng.randrange(1, 4)))
        return " || ".join(f'{path} like "{pattern}"' for pattern in patterns)

    def alternative():
        branch = f"(if context has {rng.choice('sst')} then {likes()} else {rng.choice([likes(), 'context.flag'])})"
        return rng.choice([likes(), f"({likes()})", branch, branch])

    compare_with_cedar(rng, [" || ".join(alternative() for _ in range(rng.randrange(1, 5))) for _ in range(200)], 15)
