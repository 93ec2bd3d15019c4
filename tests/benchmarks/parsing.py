"""How the cost of reading an input grows with its size. Each shape is read at one size, and at ten times that."""

import json
import time
import tracemalloc
from contextlib import suppress
from functools import partial

import duckdb

from compiler import Sources, compile_policy
from compiler.diagnostics import Source
from enforcer.base.types import PolicyError
from ingest.errors import InputError
from ingest.secrets import Scrubber
from ingest.tools import typed
from ingest.tools.call import ToolCall
from ingest.tools.machine import AgentMachine
from ingest.tools.table import effects
from rules.monitor import Monitor
from tests.benchmarks.measure import Result, in_turn
from tests.helpers.samples import SAMPLES, TIME, each, read_as
from tests.helpers.support import SCHEMA, decisions, events_of, line, program_of

LINEAR = 20
"""The most that ten times the input may cost. Were it quadratic, that would be near 100."""


def when(condition):
    return f"permit() when {{ {condition} }};"


def call(arguments, name="pay", schema=None):
    function = {"name": name, "arguments": arguments}
    message = {"role": "assistant", "timestamp": TIME, "tool_calls": [{"id": "c", "function": function}]}
    return json.dumps({"messages": [message], "tools": [{"name": name, "parameters": schema}]}) + "\n"


def manifest(schema):
    return json.dumps([{"name": "t", "inputSchema": schema}])


READ = 'Action::"Read"::request{input.path: "a#"}'
APPLIES = "appliesTo { principal: User, resource: Repo, context: { input: Args } };\n"
CONFIG = 'name = "a"\nbox_dir = "/a"\n'
EVENT = '{"time": 1, "action": "fs:read", "input": {"path": "a#", "operation": "read_content"}}\n'
STEP = '{ allow = "fs:read", input = { path = "a#" } },\n'

POLICIES = {
    "rules": (100, lambda n: [each(when('context.input.path like "*/#/*"') + "\n", n)]),
    "temporal rules": (50, lambda n: [each(f"forbid() when temporal {{ formerly within 1h {READ} }};\n", n)]),
    "alternatives": (300, lambda n: [when(each('context.input.path == "#"', n, " || "))]),
    "conjuncts of a formula": (20, lambda n: [when(f"temporal {{ {each(f'formerly within 1h {READ}', n, ' && ')} }}")]),
    "a set": (2000, lambda n: [when(f"[{each('#', n, ', ')}].contains(context.input.size)")]),
    "annotations": (1000, lambda n: [each('@a#("b") ', n) + "permit();"]),
    "one annotation again": (1000, lambda n: ["@ask " * n + "forbid();"]),
    "field groups": (40, lambda n: [when(f"temporal {{ formerly within 1h {READ}{'{input.size: 1}' * n} }}")]),
    "macros": (200, lambda n: [each("def cedar m#(?x) { ?x > # };" + when("m#(1)"), n)]),
    "parameters": (1000, lambda n: [f"def cedar m({each('?p#', n, ', ')}) {{ [{each('?p#', n, ', ')}] }};"]),
    "syntax errors": (2000, lambda n: ["permit(;\n" * n]),
    "unknown macros": (100, lambda n: [each("def cedar macro#() { true };" + when("macor#()"), n)]),
    "unknown fields": (50, lambda n: [each(when("context.input.pth# == 1"), n)]),
    "type errors in a rule": (30, lambda n: [when(each("context.input.path > #", n, " && "))]),
    "warnings": (300, lambda n: [each(when("false") + " " * 2000 + "\n", n)]),
    "actions": (200, lambda n: ["permit();", SCHEMA + each(f"action a# {APPLIES}", n)]),
    "actions, each with a rule": (
        100,
        lambda n: [each('permit(action == Action::"a#");', n), SCHEMA + each(f"action a# {APPLIES}", n)],
    ),
    "actions with scalars": (
        300,
        lambda n: ["", SCHEMA + each(f"action a# {APPLIES}", n).replace("input: Args", "a: Long, b: Long, c: Bool")],
    ),
    "entity types": (300, lambda n: ["permit();", SCHEMA + each("entity E# in [Team] { a: Long };", n)]),
    "a line of entity types": (10, lambda n: ["permit();", SCHEMA + each("entity E% in [E#];", n) + "entity E0;"]),
    "a line of action groups": (10, lambda n: ["permit();", SCHEMA + each("action g% in g#;", n) + "action g0;"]),
    "unknown types": (100, lambda n: ["", each("entity Thing# { a: Thnig# };", n)]),
    "event fields": (
        25,
        lambda n: ["", SCHEMA, f"decision event <A>::r {{ {each('f#: {pin a: Long = context.a}', n, ',')} }}"],
    ),
    "event kinds": (6, lambda n: ["", SCHEMA, each("decision event <A>::k# { pin a#: Long = context.a }\n", n)]),
}
FILES = {
    "providers.json": {
        "providers": (
            300,
            lambda n: SAMPLES["providers.json"].replace(
                '"Scan', each('"P::p#": {"outputType": {"paramType": "long"}},', n) + '"Scan'
            ),
        ),
        "bad providers": (1000, lambda n: '{"availableProviders": {' + each('"P::p#": 1', n, ",") + "}}"),
    },
    "box.toml": {
        "grants": (1000, lambda n: CONFIG + f"[agent.filesystem]\nread = [{each(chr(39) + '/a#' + chr(39), n, ',')}]"),
        "routes": (
            30,
            lambda n: CONFIG + each('[egress.e#]\ndestinations = ["h#.invalid"]\nsecret.ref = "env://K"\n', n),
        ),
        "servers": (100, lambda n: CONFIG + each('[mcp.s#]\ntype = "stdio"\ncommand = ["a#"]\n', n)),
        "remote servers": (30, lambda n: CONFIG + each('[mcp.s#]\ntype = "http"\ndestinations = ["h#.invalid"]\n', n)),
        "a dotted key": (5000, lambda n: "a." * n + "a = 1"),
    },
    "policy.test.toml": {
        "steps": (300, lambda n: f'[[scenario]]\nname = "a"\nsteps = [{each(STEP, n)}]'),
        "a command": (
            3000,
            lambda n: f'[[scenario]]\nname = "a"\nsteps = [{{allow = "shell:exec", input.command = "{"a" * n}"}}]',
        ),
    },
    "tools.json": {
        "tools": (
            300,
            lambda n: f"[{each(json.dumps({'name': 't#', 'inputSchema': {'properties': {'a#': {}}}}), n, ',')}]",
        ),
        "references": (
            500,
            lambda n: json.dumps(
                [
                    {
                        "name": "t",
                        "inputSchema": {"l": [{}] * n, "properties": {f"p{i}": {"$ref": "#/l/0"} for i in range(n)}},
                    }
                ]
            ),
        ),
        "an enum for each field": (
            200,
            lambda n: manifest(
                {"d": {"enum": [*range(10 * n)]}, "properties": {f"p{i}": {"$ref": "#/d"} for i in range(n)}}
            ),
        ),
        "unions": (150, lambda n: manifest({"properties": {"a": {}}, "allOf": [{"anyOf": [{}, {}]}] * 10 + [{}] * n})),
        "allOf": (
            1000,
            lambda n: json.dumps(
                [{"name": "t", "inputSchema": {"allOf": [{"properties": {f"p{i}": {}}} for i in range(n)]}}]
            ),
        ),
    },
    "dogwood.log": {
        "lines": (2000, lambda n: each(line(1, "Read", 'path: "#"') + "\n", n)),
        "fields": (2000, lambda n: line(1, "Read", each("f#: #", n, ", "))),
        "entities": (500, lambda n: line(1, "Read", entities=each('U::"#": {} in [U::"%"]', n, ", "))),
        "a string with no end": (900, lambda n: "@1 " + '"\\' * n),
    },
    "events.jsonl": {
        "lines": (2000, lambda n: each(EVENT, n)),
        "a line": (1_000_000, lambda n: EVENT.replace("#", "a" * n)),
        "unknown fields": (2000, lambda n: EVENT.replace('"path"', each('"f#": 1, ', n) + '"path"')),
    },
    "claude.jsonl": {"calls": (100, lambda n: each(SAMPLES["claude.jsonl"].replace('"c"', '"c#"'), n))},
    "conversations.jsonl": {
        "calls of one id": (300, lambda n: SAMPLES["conversations.jsonl"].replace('"b"', '"a"') * n),
        "tools": (100, lambda n: each(call({"a": 1}, "t#"), n)),
        "secrets": (1000, lambda n: call({"a": each("password=abcdefgh# ", n)})),
    },
    "spans.json": {
        "spans": (100, lambda n: each(SAMPLES["spans.json"].replace('_id": "', '_id": "#-'), n)),
        "a string with no end": (2000, lambda n: '[\n"' + '\\"' * n),
    },
}
SHELL_LINES = {
    "commands": (90, lambda n: each("a #; ", n)),
    "arguments": (3000, lambda n: "a " + each("b#", n, " ")),
    "a pipeline": (90, lambda n: each("a", n, " | ")),
    "variables": (400, lambda n: each("v#=a; ", n)),
    "a here-document": (2000, lambda n: "cat <<'E'\n" + "a $b\n" * n + "E\n"),
    "a here-document with variables": (1000, lambda n: "cat <<END\n" + "a $b | c\n" * n + "END\n"),
    "quoted bars": (2000, lambda n: "a '" + "b | " * n + "'"),
    "words of a loop": (1000, lambda n: "for a in " + "b " * n + "; do c=d; done"),
    "a range": (900, lambda n: f"a b {{1..{n}}}"),
    "options and files": (400, lambda n: "cp " + each("--a# b# ", n) + "c"),
    "tests for find": (500, lambda n: "find . " + each("-name x#", n, " -o ") + " -delete"),
    "here-documents": (90, lambda n: "cat <<'E'\na\nE\n" * n),
    "a group of options": (20000, lambda n: "cat -" + "a" * n),
    "options for env": (3000, lambda n: "env -" + "n" * n + "."),
    "assignments for env": (600, lambda n: "env " + "a=b " * n + "c"),
    "a file for curl": (5000, lambda n: "curl http://a.invalid -d '@" + "a" * n + ";\n'"),
    "a path": (4000, lambda n: "cat " + "a/" * n),
    "braces": (2000, lambda n: "a b" + "{" * n + "}" * n),
    "brackets": (400, lambda n: "a b" + "'a'[" * n),
    "a test": (200, lambda n: "[ " + each("a", n, " -o ") + " ]"),
    "patterns that multiply": (10, lambda n: "cat " + "*/../" * (n + 2) + "a"),
}
TEXTS = {
    "names of secrets": (1000, lambda n: "token=" * n + "("),
}


def compiling(texts, _):
    result = compile_policy(Sources(*(Source("", text) for text in (texts if texts[1:] else [*texts, SCHEMA]))))
    for found in result.diagnostics:
        found.render()
    if result.program:
        Monitor(result.program)


def reading(name, text, folder):
    typed._declared.clear()
    (folder / name).write_text(text)
    with suppress(InputError, PolicyError):
        read_as(name, folder / name)


def mapping(text, folder):
    for name in "abc":
        (folder / name).mkdir(exist_ok=True)
    machine = AgentMachine(str(folder), str(folder), "/usr/bin")
    effects(ToolCall("Bash", {"command": text}, harness="codex", cwd=str(folder)), machine)


def matching(engine, n, _):
    """Enough rules for an index, on a text in which each pattern nearly matches everywhere."""
    patterns = [f"*{'a' * (n // 100)}b{at}*" for at in range(4)] + ["*a" * (n // 1000) + "*b*"]
    rules = (
        f'permit() when {{ context.input.path like "{pattern}" }};'
        f'forbid() when temporal {{ formerly within 1h Read{{input.path like "{pattern}"}} }};'
        for pattern in patterns
    )
    decisions(program_of("".join(rules)), events_of([line(1, "Read", f'path: "{"a" * n}", size: 1')] * 3), engine)


def selecting(test, wildcard, n, _):
    with duckdb.connect() as connection:
        for pattern in (f"*{'a' * 100}b*", "*a" * (n // 1000) + "*b*"):
            query = f"SELECT text {test} FROM (SELECT repeat('a', n) AS text FROM range(?, ?) t(n))"
            connection.execute(query, [pattern.replace("*", wildcard), n, n + 3]).fetchall()


def shapes():
    for name, (size, make) in POLICIES.items():
        yield f"policy or schema: {name}", size, make, compiling
    for file, table in FILES.items():
        yield from ((f"{file}: {name}", size, make, partial(reading, file)) for name, (size, make) in table.items())
    yield from ((f"shell line: {name}", size, make, mapping) for name, (size, make) in SHELL_LINES.items())
    yield from (
        (f"masking: {name}", size, make, lambda text, _: Scrubber(text)) for name, (size, make) in TEXTS.items()
    )
    for engine in ("incremental", "pydatalog"):
        yield f"like: {engine}", 50_000, int, partial(matching, engine)
    yield "like: in a rebuild's SQL", 50_000, int, partial(selecting, "LIKE ? ESCAPE '!'", "%")
    yield "like: in the log command's SQL", 50_000, int, partial(selecting, "GLOB ?", "*")


def processor_ms(work):
    started = time.process_time()
    work()
    return (time.process_time() - started) * 1000


def allocated_mb(work):
    """The peak of Python's own memory."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def parsing(folder):
    for name, size, make, read in shapes():
        large, small = (partial(read, make(n), folder) for n in (10 * size, size))
        times = in_turn(2, partial(processor_ms, large), partial(processor_ms, small))
        yield Result(f"ten times the size, {name}", *times, "ms", at_most=LINEAR)
        yield Result(f"ten times the size, {name}", allocated_mb(large), allocated_mb(small), "MB", at_most=LINEAR)
