"""`@ask`, `@delay` and `@observe`, through a real `serve`."""

import json
import os
import pty
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from enforcer import Client, Engine, connect
from tests.helpers.admin import answer, answer_next, awaited, waiting
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.support import ENFORCER, assert_replays, compiled, eventually, post, read, replayed, run

POSTS = 'count_within({}, Box::Action::"http:request"::request{{verdict: "allow"}}) >= {}'
ASK = PERMIT_ALL + '@ask @description("Posts need a yes.") ' + forbid("posting", "http:request")
TAINT = forbid("taint", "http:request", temporal='formerly within 1h Box::Action::"fs:read"::request{}')


@pytest.fixture
def pool():
    yield (pool := ThreadPoolExecutor(128))
    pool.shutdown(wait=False)


def rows(state, query):
    with connect(state) as connection:
        return connection.execute(query).fetchall()


def test_a_yes_lets_one_request_through_and_all_is_logged_and_replays(serve, pool, engine, tmp_path):
    server = serve(ASK, "--engine", engine)
    state, client = server.state, Client(server.state, timeout=0.5 + 5 * (engine == "pydatalog"))
    first = pool.submit(client.decide, "http:request", post(path="/a\x1b[2J"), session="s")
    number = awaited(state)[0].request_id.partition("-")[0]
    assert client.decide("fs:read", read("~/a"))  # The same client is not held up.
    shown = run("approvals", "--state", state).stdout
    assert f"request {number}: http:request waits for a person" in shown and "posting: Posts need a yes." in shown
    assert "| host: slack.com" in shown and "\x1b" not in shown and "[2J" in shown
    assert run("approve", number, "--by", "operator", "--state", state).stdout == f"request {number} is allowed\n"
    client.outcome(first.result(60).request_id, {"status": 200})
    assert "no request" in run("approve", number, "--state", state, status=2).stderr
    second = pool.submit(client.decide, "http:request", post(path="/a\x1b[2J"), session="s")
    run("deny", awaited(state)[0].request_id, "--by", "operator", "--note", "not today", "--state", state)
    assert second.result(60).reason.endswith("[policy: posting]: Posts need a yes. operator said no: not today.")
    assert rows(state, "SELECT approver, verdict, cause, rules FROM holds ORDER BY seq") == [
        ("operator", "allow", "permitted", ["posting"]),
        ("operator", "deny", "declined", ["posting"]),
    ]
    assert rows(state, "SELECT action, session FROM events WHERE action LIKE 'approval:%' ORDER BY seq") == [
        ("approval:yes", "s"),
        ("approval:no", "s"),
    ]
    causes = ["held", "permitted", "permitted", "held", "refused"]
    assert assert_replays(state) == assert_replays(state, server.policy, "--engine", engine) == causes
    assert (
        "operator said yes, which lifted posting" in run("explain", first.result().request_id, "--state", state).stdout
    )
    run("export", "--state", state, "-o", trace := tmp_path / "t.jsonl")
    assert [one["cause"] for one in replayed(server.policy, "--trace", trace)["verdicts"]] == causes


def test_a_policy_with_no_ask_counts_a_held_request_and_its_release_once(serve, pool, write):
    server = serve(ASK)
    for yes in (True, False, True):
        asked = pool.submit(server.client().decide, "http:request", post())
        answer_next(server.state, yes)
        assert asked.result(60).allowed == yes
    budget = write("b.dw", PERMIT_ALL + forbid("two", "http:request", temporal=POSTS.format("1h", 2)))
    causes = [one["cause"] for one in replayed(budget, "--state", server.state)["verdicts"]]
    assert causes == ["permitted", "superseded", "permitted", "superseded", "forbidden", "forbidden"]


def test_a_yes_lifts_no_other_forbid_and_stands_in_for_no_permit(serve, pool):
    only = 'permit (principal, action, resource) unless { context.input has host && context.input.host == "x" };'
    server = serve(ASK.replace(PERMIT_ALL, only) + TAINT)
    client = server.client()
    assert "[default-deny]" in client.decide("http:request", post("x")).reason
    asked = pool.submit(client.decide, "http:request", post())
    (request,) = awaited(server.state)
    assert client.decide("fs:read", read("~/a"))
    assert "is approved, but" in run("approve", request.request_id, "--state", server.state, status=1).stdout
    assert asked.result(60).rules == ("taint",)
    assert "taint" in client.decide("http:request", post()).rules and not waiting(server.state)
    assert_replays(server.state)


def test_approving_a_hundred_cannot_overspend_a_budget_of_three(serve, pool):
    server = serve(ASK + forbid("three", "http:request", temporal=POSTS.format("1h", 3)))
    asked = [pool.submit(server.client().decide, "http:request", post()) for _ in range(100)]
    with ThreadPoolExecutor(16) as approvers:
        answers = [*approvers.map(lambda request: answer(server.state, request), awaited(server.state, 100))]
    assert sum(one.verdict == "allow" for one in answers) == sum(one.result(60).allowed for one in asked) == 3
    assert assert_replays(server.state).count("permitted") == 3


@pytest.mark.parametrize(("number", "why"), [(signal.SIGTERM, "is stopping"), (signal.SIGKILL, "there is no verdict")])
def test_a_restart_denies_those_that_wait(serve, pool, number, why):
    server = serve(ASK)
    asked = [pool.submit(server.client().decide, "http:request", post()) for _ in range(100)]
    (request, *_) = awaited(server.state, 100)
    server.process.send_signal(number)
    assert all(not one.result(60) and why in one.result().reason for one in asked)
    server.process.wait(60)
    state = serve(ASK).state
    assert not waiting(state) and run("approve", request.request_id, "--state", state, status=2)
    assert rows(state, "SELECT verdict, count(*) FROM holds GROUP BY ALL") == [("deny", 100)]


def test_silence_and_a_caller_that_leaves_are_denials(serve):
    server = serve(ASK.replace("@ask", '@ask("2s")') + "@ask " + forbid("reading", "fs:read"))
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(str(server.state / "serve.sock"))
        caller.sendall(json.dumps({"decide": {"action": "fs:read", "input": read("~/a")}}).encode() + b"\n")
        awaited(server.state)
    eventually(lambda: not waiting(server.state))
    assert Client(server.state, timeout=1).decide("http:request", post()).reason.endswith("approved it within 2s.")
    assert rows(server.state, "SELECT cause FROM holds ORDER BY seq") == [("withdrawn",), ("expired",)]


def test_a_reload_decides_waiting_requests_afresh(serve, pool):
    server = serve(ASK)
    asked = [pool.submit(server.client().decide, "http:request", post(host)) for host in "ab"]
    shown = next(one for one in awaited(server.state, 2) if one.request["input"]["host"] == "b")
    server.policy.write_text(PERMIT_ALL + "@ask " + forbid("other", "http:request", 'context.input.host == "b"'))
    server.process.send_signal(signal.SIGHUP)
    assert asked[0].result(60)
    (between,) = awaited(server.state)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: waiting(server.state)[0].request_id != between.request_id)
    for stale in (shown, between):
        assert "has been decided again" in run("approve", stale.request_id, "--state", server.state, status=2).stderr
    assert answer_next(server.state).rules[0]["id"] == "other" and asked[1].result(60)
    assert_replays(server.state)


def test_a_chat_bot_approves_with_a_token_that_the_agent_lacks(serve, pool):
    server = serve(ASK, "--listen", "127.0.0.1:0")
    agents, approvers = ((server.state / name).read_text() for name in ("token", "approver_token"))

    def call(route, token, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"{server.url}/v1/{route}", data, {"Authorization": f"Bearer {token}"})
        try:
            return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60))
        except urllib.error.HTTPError as error:
            return error.code

    asked = pool.submit(call, "decide", agents, {"action": "http:request", "input": post(path=f"/{approvers}")})
    (request,) = eventually(lambda: call("approvals", approvers)["waiting"])
    assert request["request"]["input"]["path"] == "/[REDACTED]"
    yes = {"request_id": request["request_id"], "approver": "operator"}
    assert (
        call("approve", agents, yes) == call("approvals", agents) == call("decide", approvers, {"action": "a"}) == 401
    )
    assert call("approve", approvers, yes | {"approver": " "}) == 400
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(str(server.state / "serve.sock"))
        caller.sendall(json.dumps({"order": "approve"} | yes).encode() + b"\n")
        assert json.loads(caller.recv(9999))["status"] == 400
    assert call("approve", approvers, yes)["verdict"] == asked.result(60)["verdict"] == "allow"
    client = Client(server.state, url=server.url, timeout=0.9)
    asked = pool.submit(client.decide_tool, "WebFetch", {"url": "https://a.example/"}, harness="claude-code")
    (request,) = awaited(server.state)
    assert call("suspend", approvers, {"by": "operator", "all": True})
    assert "operator has suspended all sessions" in asked.result(60).reason
    same = dict.fromkeys(("ENFORCER_TOKEN", "ENFORCER_APPROVER_TOKEN"), "x" * 20)
    server.stop()
    done = run("serve", "--policy", server.policy, "--state", server.state, env=os.environ | same, status=2)
    assert "must differ" in done.stderr


def test_a_person_answers_at_a_terminal_and_typing_ahead_counts_for_nothing(serve, pool):
    server, (master, terminal) = serve(ASK), pty.openpty()
    command = [ENFORCER, "approvals", "--state", server.state, "--by", "operator"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as prompt:

        def until(text):
            seen = b""
            while text not in seen:
                seen += os.read(master, 9999)

        try:
            until(b"until Ctrl-C")
            os.write(master, b"y\n")
            for typed, ending in ((b"no, too risky\n", "said no: too risky."), (b"Y\n", "")):
                asked = pool.submit(server.client().decide, "http:request", post())
                until(b"allow it?")
                os.write(master, b"y not this one\n")
                until(b"allow it?")
                os.write(master, typed)
                assert asked.result(60).reason.endswith(ending) and asked.result().allowed == (not ending)
            pool.submit(server.client().decide, "http:request", post())
            until(b"allow it?")
            os.write(master, b"\x04")
            assert prompt.wait(60) == 0
        finally:
            prompt.kill()


def test_delayed_requests_go_in_order_of_arrival_and_no_newcomer_passes_them(serve, pool):
    gate = 'count_within(1h, Box::Action::"fs:read"::request{verdict: "allow"}) == 0'
    server = serve(
        PERMIT_ALL
        + '@delay("1m") '
        + forbid("closed", "http:request", temporal=gate)
        + '@delay("1m") '
        + forbid("pace", "http:request", temporal=POSTS.format("1s", 2))
    )
    client, asked = server.client(), []
    for number in range(4):
        asked.append(pool.submit(client.decide, "http:request", post(path=f"/{number}")))
        (*_, last) = awaited(server.state, number + 1)
    assert "no yes can lift" in run("approve", last.request_id, "--state", server.state, status=2).stderr
    assert client.decide("fs:read", read("~/a"))
    assert client.decide("http:request", post(path="/0")) and all(one.result(60) for one in asked)
    allowed = rows(server.state, "SELECT path FROM requests WHERE verdict = 'allow' ORDER BY seq")
    assert allowed == [("/0",), ("/1",), ("/2",), ("/3",), ("/0",)]
    assert assert_replays(server.state).count("held") == 5


def test_an_embedded_engine_delays_and_cannot_ask():
    pace = '@delay("9s") ' + forbid("pace", "http:request", temporal=POSTS.format("1s", 1))
    never = '@delay("1s") ' + forbid("never", "net:connect", temporal=POSTS.format("1h", 1))
    engine = Engine(PERMIT_ALL + pace + never + "@ask " + forbid("reading", "fs:read"))
    started = int(time.time())
    assert engine.decide("http:request", post()) and engine.decide("http:request", post())
    assert int(time.time()) >= started + 2
    assert engine.decide("net:connect", {"host": "a", "port": 1}).reason.endswith("It had not lapsed after 1s.")
    assert "only `enforcer serve` can ask" in engine.decide("fs:read", read("~/a")).reason


def test_an_observed_rule_allows_counts_as_allowed_and_hides_no_other(serve):
    watched = "@observe " + forbid("watched", "http:request")
    server = serve(PERMIT_ALL + watched + forbid("one", "http:request", temporal=POSTS.format("1h", 1)))
    first, second = (server.client().decide("http:request", post()) for _ in range(2))
    assert (
        first.allowed
        and first.reason == "policy would have denied this operation on 'slack.com:443/' [policy: watched]."
    )
    assert not second and second.rules == ("one",)
    assert "OBSERVED  http:request" in run("log", "--cause", "observed", "--state", server.state).stdout
    assert assert_replays(server.state) == ["observed", "forbidden"]


FAULTS = {
    "@aks forbid": "did you mean `@ask`?",
    '@Ask("5m") forbid': "did you mean `@ask`?",
    '@dealy("5m") forbid': "did you mean `@delay`?",
    '@dealy("two") forbid': "did you mean `@delay`?",
    "@observed forbid": "did you mean `@observe`?",
    "@obsrve permit": "did you mean `@observe`?",
    "@ask permit": "only for a `forbid`",
    "@observe permit": "only for a `forbid`",
    '@ask("soon") forbid': "takes a time from 1s to 1d",
    '@ask("0s") forbid': "takes a time",
    "@delay forbid": "takes a time",
    '@observe("1m") forbid': "takes no value",
    "@ask @observe forbid": "has `@ask` already",
}


@pytest.mark.parametrize("head", FAULTS)
def test_a_faulty_annotation_is_an_error_and_softens_nothing(head):
    result = compiled(f"{head} (principal, action, resource);", None)
    assert [FAULTS[head] in error.render() for error in result.errors] == [True]
    assert result.program.rules[0].mode is None


def test_an_authors_own_annotations_are_left_alone():
    assert not compiled('@task("billing") @advice @owner("a") forbid (principal, action, resource);', None).diagnostics


def test_scenarios_can_expect_a_hold_and_approve_it(write):
    write("a.dw", ASK + TAINT)
    steps = '{hold = "P"}, {allow = "P", approved = true}, {allow = "fs:read"}, {deny = "P"}'
    text = f'[[scenario]]\nname = "a"\nsteps = [{steps}]'.replace('"P"', '"http:request"')
    text = text.replace('"http:request"', '"http:request", input = {host = "a"}').replace(
        'read"', 'read", input = {path = "a"}'
    )
    run("test", write("a.test.toml", text))
    assert (
        "expected deny, and got hold"
        in run("test", write("a.test.toml", text.replace("hold", "deny")), status=1).stdout
    )
