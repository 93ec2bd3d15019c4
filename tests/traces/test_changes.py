"""`replay --against`, `explain` and `suggest`, on a history that a real `serve` has recorded."""

import json

import pytest
from dogwood import native

from ingest import vocabulary
from tests.helpers.box import NO_ENV, PERMIT_ALL, forbid
from tests.helpers.support import ROOT, SCHEMA, Server, line, post, read, replayed, run, spelt_out, sql

BUDGET = (ROOT / "examples/policies/rate_limit.dw").read_text()
CUSTOMERS = 'formerly within 1d Box::Action::"fs:read"::response{input.path like "*/customers/*"}'
TAINT = forbid("taint", "net:connect", temporal=CUSTOMERS)


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    (folder / "p.dw").write_text(BUDGET + TAINT + NO_ENV)
    server = Server(folder / "p.dw", folder / "state").ready()
    with server.client() as client:
        for session in "aabb":
            client.decide("http:request", post(), session=session)
        for path in ("~/p/src/a.py", '~/p/src/*\x1b[2J"/b.py', "~/p/src/.env", "~/notes", "~/p/customers/ann"):
            if decision := client.decide("fs:read", read(path), session="a"):
                client.outcome(decision.request_id, {"result": "completed"})
        client.decide("net:connect", {"host": "paste.org", "port": 443}, session="b")
        client.decide("fs:read", {"path": 7}, session="b")
    server.stop()
    return server.state


def changes(found):
    return [(c["request"]["session"], c["was"], c["rules"], c["first_divergence"]) for c in found["verdicts"]]


def test_a_policy_changes_nothing_that_it_decided_itself(state):
    done = run("replay", state.with_name("p.dw"), "--state", state, "--fail-on-change")
    assert done.stdout == "0 of 11 verdict(s) changed\n"


@pytest.mark.parametrize("against", ["recorded", "p.dw"])
def test_only_the_changes_are_listed_each_with_its_events(state, write, against, engine):
    stricter = write("new.dw", BUDGET.replace(">= 3", ">= 1") + TAINT + NO_ENV)
    arguments = "--state", state, "--against", against, "--engine", engine, "--fail-on-change"
    found = replayed(stricter, *arguments, status=1, cwd=state.parent)
    assert changes(found) == [("a", "allow", ["slack_rate"], True), ("b", "allow", ["slack_rate"], True)]
    (first,) = sql(state, "SELECT request_id FROM decisions ORDER BY seq LIMIT 1")
    for change in found["verdicts"]:
        (count,) = change["explanation"]["rules"][0]["conditions"][-1]["evidence"]
        assert count["total"] == 1 and [event["request_id"] for event in count["events"]] == [first["request_id"]]


def test_a_read_that_is_now_denied_no_longer_taints(state, write):
    policy = BUDGET + TAINT + NO_ENV + forbid("private", "fs:read", 'context.input.path like "*/customers/*"')
    found = replayed(write("new.dw", policy), "--state", state, "--against", "recorded")
    assert changes(found) == [("a", "allow", ["private"], True), ("b", "deny", ["everything"], True)]
    assert found["never_fired"] == ["taint"]


def test_filters_choose_what_is_shown_and_the_rest_still_counts(state, write):
    policy = write("new.dw", BUDGET.replace(">= 3", ">= 2") + TAINT + NO_ENV)
    arguments = policy, "--state", state, "--against", "recorded"
    assert changes(replayed(*arguments, "--session", "b", "--since", "1h")) == [("b", "allow", ["slack_rate"], True)]
    assert "no request fits" in run("replay", *arguments, "--until", "2020-01-01").stderr
    assert "--since should be" in run("replay", *arguments, "--since", "noon", status=2).stderr
    assert changes(replayed(*arguments, "--per-session", "--session", "b")) == [
        ("b", "deny", ["everything"], True),
        ("b", "deny", ["everything"], False),
    ]


def test_rules_that_a_transcript_cannot_try_are_named(write):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "a", "arguments": "{}"}}]}
    shown = run("replay", write("p.dw", PERMIT_ALL + TAINT), "--trace", "-", "--fail-on-change", input=json.dumps(call))
    assert shown.stdout.splitlines()[1:] == [
        "rules that never fired: taint",
        "rule taint: the source cannot see net:connect, fs:read",
    ]


def test_a_denial_is_explained_with_its_count_its_events_and_its_lapse(state):
    posts = sql(state, "SELECT request_id, time_ns // 1000000000 AS at FROM events WHERE action = 'http:request'")
    shown = run("explain", posts[3]["request_id"], "--state", state).stdout
    assert "forbid slack_rate (line 8): At most three" in shown and "the count is 3:" in shown
    assert all(row["request_id"] in shown for row in posts)
    found = json.loads(run("explain", "5", "--state", state, "--format", "json").stdout)
    assert found["lapses_in"] == posts[0]["at"] + 601 - posts[3]["at"]
    assert "could not be evaluated" in run("explain", "last", "--state", state).stdout
    assert "no request `nine`" in run("explain", "nine", "--state", state, status=2).stderr


@pytest.mark.parametrize(("last_time", "count"), [(30, 14), (5, 7)])
def test_the_last_denial_of_a_trace_is_explained_whichever_way_its_time_goes(write, last_time, count):
    policy = "permit (); forbid () when temporal { count_within(1h, Read{input.path: context.input.path}) > 2 };"
    lines = [*(line(at, "Read") for at in range(13)), line(last_time, "Read"), line(40, "Read", 'path: "b", size: 1')]
    files = "--policy", write("p.dw", spelt_out(policy)), "--policy-schema", write("s", SCHEMA)
    shown = run("explain", "last", *files, "--trace", write("t.log", "\n".join(lines)), "--format", "json").stdout
    (evidence,) = json.loads(shown)["rules"][0]["conditions"][0]["evidence"]
    assert evidence["total"] == count
    assert [event["timestamp"] for event in evidence["events"]] == [*range(count - 1), last_time][-10:]


def test_a_default_denial_is_explained_by_the_nearest_permits(state, write):
    rule = '@id("{}") permit (principal, action == Box::Action::"{}", resource) when {{ {} }};\n'.format
    policy = rule("far", "fs:read", 'context.input.path == "/etc/hosts"') + rule("other", "fs:write", "true")
    policy += rule("near", "fs:read", 'context.input.path like "~/p/*" && context.input.path like "*.md"')
    shown = run("explain", "8", "--state", state, "--policy", write("p.dw", policy)).stdout
    assert "\x1b" not in shown and "other" not in shown and shown.index("permit near") < shown.index("permit far")
    assert 'FAILS  context.input.path like "*.md"' in shown and 'holds  context.input.path like "~/p/*"' in shown


def test_a_suggestion_permits_what_was_allowed_and_its_neighbours_alone(state, write):
    from enforcer import Engine

    policy = write("s.dw", run("suggest", "--state", state).stdout)
    assert "\x1b" not in policy.read_text()
    run("check", policy, "--portable")
    engine = Engine(policy)
    paths = "~/p/src/new.py", "~/notes", "~/p/src/.env", "~/other", "~/p/top", "~/p/src2/a"
    assert [engine.decide("fs:read", read(path)).allowed for path in paths] == [True] * 2 + [False] * 4
    asked = post(), post("evil.com"), post(method="DELETE")
    assert [engine.decide("http:request", one).allowed for one in asked] == [True, False, False]
    found = replayed(policy, "--state", state)["verdicts"]
    assert all(verdict["verdict"] == "allow" for verdict in found if verdict["recorded"] == "allow")
    wider = write("w.dw", run("suggest", "--state", state, "--include-denied").stdout)
    assert [v["cause"] for v in replayed(wider, "--state", state)["verdicts"] if v["verdict"] == "deny"] == ["refused"]


def test_a_sandboxed_run_replays_as_recorded_here_and_in_the_reference(box, write):
    after_key = 'formerly within 1h Box::Action::"fs:read"::response{input.workspace_path: "key"}'
    box.policy(policy := PERMIT_ALL + NO_ENV + forbid("frozen", "fs:write", temporal=after_key))
    for name in (".env", "key", "notes"):
        box.write(name, "text")
    box.sh("cat notes .env; echo > one; cat key; echo > two; cat notes")
    assert [rule for *_, rule in box.denials()] == ["no_env", "frozen"]
    run("check", own := write("own.dw", policy), "--portable")
    assert replayed(own, "--state", box.state, "--fail-on-change")["changed"] == 0
    stricter = write("new.dw", policy + forbid("no_key", "fs:read", 'context.input.path like "*/key"'))
    found = replayed(stricter, "--state", box.state, "--against", "recorded")["verdicts"]
    assert [(c["request"]["target"], c["verdict"]) for c in found] == [
        ("~/project/key", "deny"),
        ("~/project/two", "allow"),
    ]
    trace = run("export", "--state", box.state, "--format", "dogwood").stdout
    theirs = native.replay(policy, vocabulary.ACTION_SCHEMA, trace, vocabulary.EVENT_SCHEMA).splitlines()
    recorded = box.rows("SELECT verdict = 'allow' FROM decisions ORDER BY seq")
    assert [(line.endswith("true"),) for line in theirs] == recorded
