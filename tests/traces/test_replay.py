import gzip
import json
import os
import pty
import subprocess

import pytest

from ingest.errors import InputError
from ingest.extensions import Decimal
from ingest.values import BadDecimal, Entity, key, set_of
from tests.helpers.support import ENFORCER, SCHEMA, events_of, line, post, read, run, spelt_out

TAINT = """
@id("all") permit (principal, action, resource);
@id("taint") forbid (principal, action == Box::Action::"http:request", resource)
when temporal { formerly within 1h Box::Action::"fs:read"::response{input.path like "*/customers/*"} };
"""
NO_READS = '@id("no_reads") forbid (principal, action == Box::Action::"fs:read", resource);'


@pytest.fixture
def replay(write):
    def replay(policy, trace, *more, schema=SCHEMA, **options):
        schemas = ["--policy-schema", write("s.cedarschema", schema)] if schema else []
        return run("replay", write("p.dw", spelt_out(policy)), *schemas, "--trace", write("t", trace), *more, **options)

    return replay


def verdicts(done):
    return [found["verdict"] for found in json.loads(done.stdout)["verdicts"]]


def jsonl(*objects):
    return "".join(json.dumps(item) + "\n" for item in objects)


def test_piped_output_is_the_dogwood_commands(replay):
    policy = 'permit(action == Action::"Read");' * 2 + 'forbid(action == Action::"Push") when { context.a };'
    done = replay(policy, "\n".join([line(1, "Read"), line(2, "Read::response"), line(9, "Test"), line(9, "Push")]))
    assert done.stdout.splitlines() == [
        "@1 (time point 0): ALLOW  [rules: 0, 1]",
        "@9 (time point 1): DENY",
        "@9 (time point 2): DENY  [rules: 2]",
        "    error: error while evaluating policy `policy_2`: the record does not have the attribute `a`",
    ]
    assert "warning" in done.stderr and "has no `context.a`" in done.stderr


def test_json_output_numbers_decisions(replay):
    found = json.loads(
        replay("permit();", line(1, "Read::response") + "\n" + line(7, "Read"), "--format", "json").stdout
    )
    expected = {"index": 0, "timestamp": 7, "verdict": "allow", "determining_rules": [0], "errors": []}
    assert [{name: verdict[name] for name in expected} for verdict in found["verdicts"]] == [expected]
    assert verdicts(replay("permit();", "", "--format", "json")) == []


def test_on_error_skip_gives_cedars_behaviour(replay):
    arguments = "permit(); forbid() when { context.a };", line(1, "Read"), "--format", "json"
    assert verdicts(replay(*arguments)) == ["deny"]
    assert verdicts(replay(*arguments, "--on-error", "skip")) == ["allow"]


def test_a_terminal_gets_names_and_no_control_characters(write):
    trace = write("t.jsonl", jsonl({"time": "2026-01-31T09:00:00Z", "action": "fs:read", "input": read("\x1b[2J")}))
    ours, theirs = pty.openpty()
    subprocess.run([ENFORCER, "replay", write("p.dw", TAINT), "--trace", trace], stdout=theirs, check=True)
    assert os.read(ours, 1000).decode() == "   0  2026-01-31 09:00:00  ALLOW  fs:read \\u{1b}[2J  [rules: all]\r\n"


def test_a_trace_whose_time_goes_back_is_replayed_by_the_definition_even_from_a_pipe(write, engine):
    policy = write("p.dw", spelt_out("permit() when temporal { formerly within 10s Write{} };"))
    trace = "\n".join([line(0, "Write"), line(100, "Read"), line(5, "Read")])
    done = run(
        "replay",
        policy,
        "--policy-schema",
        write("s", SCHEMA),
        "--trace",
        "-",
        "--format",
        "json",
        "--engine",
        engine,
        input=trace,
    )
    assert verdicts(done) == ["allow", "deny", "allow"]
    assert "time goes back at event 2" in done.stderr


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_trace_may_be_saved_in_the_usual_ways(replay, saved):
    trace = line(1, "Read", 'path: "é\u2028"') + "\n" + line(2, "Read")
    assert verdicts(replay('permit() when { context.input.path like "é*" };', saved(trace), "--format", "json")) == [
        "allow",
        "deny",
    ]


@pytest.mark.parametrize(
    ("spelling", "value"),
    [
        ("+5", 5),
        ("005", 5),
        ("-0.25", Decimal(-2500)),
        ("1.", BadDecimal("1.")),
        ("1e3", "1e3"),
        ("9223372036854775808", "9223372036854775808"),
        ("some text", "some text"),
        (r'"a\q\""', 'a\\q"'),
        ('N::T::"a)"', Entity("N::T", "a)")),
        ('[1, true, null, 1, {"a b": [],},]', set_of([1, True, {"a b": frozenset()}])),
    ],
)
def test_values_in_a_dogwood_trace(spelling, value):
    assert [key(event.fields["x"]) for event in events_of([f'@1 A::"b"::c(x: {spelling})'] * 30)] == [key(value)] * 30


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("// a comment", "2:1: expected `@`"),
        ('@1.5 A::"b"::c()', "2:1: expected `@`, a time in whole seconds"),
        ('@99999999999999999999 A::"b"::c()', "2:2: the time does not fit"),
        ('@1 A::"b"()', "2:10: expected a kind"),
        ('@1 A::"b"::c(x: 1, x: 2)', "2:20: the key `x` is given twice"),
        ('@1 A::"b"::c(x: "open', "2:17: expected a value"),
        ('@1 A::"b"::c(x: {y: 1)', "2:22: expected `,` or `}`"),
        ('@1 A::"b"::c() more', "2:16: expected the end of the line"),
        ('@1 A::"b"::c(x: ip("1.2"))', "2:17: an address looks like"),
        ('@1 entities(U::"a": {}, U::"a": {}) A::"b"::c()', "2:25: this entity is described twice"),
        ('@1 request_context() scope() A::"b"::c()', "in that order"),
        ('@1 A::"b"::c(x: ' + "[" * 100_000, "limit of 128 levels"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_refused_with_its_place(bad, message):
    with pytest.raises(InputError) as refusal:
        events_of(['@0 A::"b"::c()', bad])
    assert str(refusal.value).startswith("trace.log:2:") and message in str(refusal.value)


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        (line(1, "Read") + "\n\n@2 nonsense", "t:3:4: expected"),
        (line(1, "Read").encode() + b"\n@2 \xff", "t:2: this line is not UTF-8"),
        (gzip.compress(line(1, "Read").encode())[:-9], "cut off"),
        ('{"time": 1, "action": "Read"}\n{"time": 2, "act', "t:2: Input data was truncated"),
        ('[{"time": 1}]', 't:1: `[{"time": 1}]` is not an event'),
        ('{"action": "Read"}', "t:1: Object missing required field `time`"),
        ('{"time": "noon", "action": "Read"}', "t:1: `time` should be"),
        ('{"time": 1769850000000, "action": "Read"}', "smaller unit"),
        ('{"time": 1, "action": "Reed"}', "t:1: the action `Reed` is not in the schema (did you mean `Read`?)"),
        ('{"time": 1, "action": "Read", "inputs": {}}', "t:1: Object contains unknown field `inputs`"),
        ('{"time": 1, "request_id": "7", "output": {}}', "t:1: an outcome needs"),
        ('{"time": 1, "action": "Read", "input": {"a": ' + "[" * 100_000, "t:1: the JSON is nested too deeply"),
    ],
    ids=range(12),
)
def test_a_bad_trace_fails_whole(replay, trace, message):
    done = replay("permit();", trace, status=2)
    assert message in done.stderr and done.stdout == ""


def taint_trace(**recorded):
    return jsonl(
        {"time": 1769850000, "action": "http:request", "input": post()},
        {
            "time": "2026-01-31T09:00:01.5Z",
            "action": "fs:read",
            "input": read("~/customers/a"),
            "request_id": "r",
            **recorded,
        },
        {"time": "2026-01-31 10:00:02+01:00", "request_id": "r", "output": {"result": "completed"}},
        {"time": 1769853602.9, "action": "http:request", "input": post()},
        {"time": 1769853603, "action": "http:request", "input": post()},
    )


def test_json_lines_are_typed_as_live_requests_are(replay, engine):
    done = replay(TAINT, taint_trace(), "--format", "json", "--engine", engine, schema=None)
    assert verdicts(done) == ["allow", "allow", "deny", "allow"]
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("recorded", "flags", "upload"),
    [
        ({}, [], "deny"),
        ({}, ["--counterfactual"], "allow"),
        ({"verdict": "allow"}, [], "allow"),
        ({"verdict": "deny"}, [], "deny"),
    ],
)
def test_an_outcome_is_dropped_only_if_its_request_was_allowed_and_now_is_not(replay, recorded, flags, upload):
    done = replay(TAINT + NO_READS, taint_trace(**recorded), "--format", "json", *flags, schema=None)
    assert verdicts(done) == ["allow", "deny", upload, "allow"]


def test_a_state_directory_is_replayed_while_it_is_served(serve, write, engine):
    server = serve(TAINT)
    with server.client() as client:
        client.outcome(client.decide("fs:read", read("~/customers/a")).request_id, {"result": "completed"})
        assert not client.decide("http:request", post())
        assert not client.decide("http:request", {"host": 5})
    arguments = "--state", server.state, "--format", "json", "--engine", engine
    assert verdicts(run("replay", server.policy, *arguments)) == ["allow", "deny", "deny"]
    assert verdicts(run("replay", write("new.dw", TAINT + NO_READS), *arguments)) == ["deny", "allow", "deny"]


def test_outcomes_are_dropped_however_many_denied_requests_wait_for_one(replay):
    reads = (
        {"time": 1, "action": "fs:read", "input": read("~/customers/a"), "request_id": str(n)} for n in range(45_000)
    )
    outcomes = ({"time": 1, "request_id": str(n), "output": {}} for n in (0, 20_001, 44_999))
    trace = jsonl(*reads, *outcomes, {"time": 1, "action": "http:request", "input": post()})
    done = replay(TAINT + NO_READS, trace, "--counterfactual", schema=None)
    assert done.stdout.endswith("ALLOW  [rules: 0]\n") and "3 outcome(s) were left out" in done.stderr


def test_a_json_line_that_does_not_fit_the_schema_is_judged_as_written_unless_strict(replay):
    trace = jsonl(
        {"time": 1, "action": "fs:read", "input": {"path": "~/customers/a"}, "request_id": "r"},
        {"time": 2, "request_id": "r", "output": {"result": "completed"}},
        {"time": 3, "action": "http:request", "input": post()},
    )
    lenient = replay(TAINT, trace, "--format", "json", schema=None)
    assert verdicts(lenient) == ["allow", "deny"] and "`input.operation`" in lenient.stderr
    strict = replay(TAINT, trace, "--format", "json", "--strict", schema=None)
    assert verdicts(strict) == ["deny", "allow"] and json.loads(strict.stdout)["rejected"][0]["event"] == 1
