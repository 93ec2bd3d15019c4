import contextlib
import json
import os
import resource
import signal
import socket
import stat
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import duckdb
import psutil
import pytest

from enforcer import Client, OutcomeError
from tests.helpers.serving import ALL, BUDGET, HTTP, TAINT, ask, replayed_and_recorded
from tests.helpers.support import SCHEMA, event_schema, eventually, post, read, run, spelt_out, sql

pytestmark = pytest.mark.fresh


def reload(server, policy, expected):
    before = server.said.count(expected)
    server.policy.write_text(policy)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.said.count(expected) > before)


def open_log(state, **options):
    def attempt():
        try:
            return duckdb.connect(state / "events.duckdb", **options)
        except duckdb.IOException:
            return None

    return eventually(attempt)


@pytest.mark.parametrize("flags", [(), ("--sync",), ("--engine", "pydatalog")])
@pytest.mark.quick
def test_fifty_clients_get_exactly_three_allows_and_a_kill_does_not_restore_the_budget(serve, flags):
    server = serve(BUDGET, *HTTP, *flags)
    barrier = threading.Barrier(50)

    def one(number):
        with Client(server.state, url=server.url if number % 2 else None, timeout=60) as client:
            barrier.wait()
            return client.decide("http:request", post())

    with ThreadPoolExecutor(50) as pool:
        answers = list(pool.map(one, range(50)))
    assert Counter(answer.rules for answer in answers) == {("all",): 3, ("slack",): 47}
    server.kill()
    answers.append(serve(BUDGET, *flags).client().decide("http:request", post()))
    assert (
        answers[-1].reason
        == "policy denied this operation on 'slack.com:443/' [policy: slack]: Three posts in ten minutes."
    )
    logged = sql(server.state, "SELECT request_id, verdict FROM decisions")
    assert sorted(tuple(row.values()) for row in logged) == sorted((a.request_id, a.verdict) for a in answers)


def test_sql_includes_the_event_answered_a_moment_ago(serve):
    server = serve(ALL)
    for number in range(3):
        answer = server.client().decide("fs:read", read(f"/{number}"))
        assert sql(server.state, "SELECT request_id FROM files ORDER BY seq DESC LIMIT 1") == [
            {"request_id": answer.request_id}
        ]


def test_a_second_serve_on_one_state_directory_is_refused(serve):
    server = serve(ALL)
    said = run("serve", "--policy", server.policy, "--state", server.state, status=1).stderr
    assert f"another `enforcer serve` (process {server.process.pid})" in said
    assert server.client().decide("fs:read", read("/a"))


def test_a_policy_with_findings_is_refused_before_any_state_is_made(write, tmp_path):
    policy = write("p.dw", 'permit (action == Box::Action::"fs:read") when { context.input.pth == "" };')
    assert "did you mean `path`" in run("serve", "--policy", policy, "--state", tmp_path / "s", status=2).stderr
    assert not (tmp_path / "s").exists()


def test_a_new_policy_sees_the_past_and_a_broken_one_changes_nothing(serve, engine):
    server = serve(ALL, "--engine", engine)
    client = server.client()
    client.outcome(client.decide("fs:read", read("~/customers/a")).request_id, {"result": "completed"})
    assert client.decide("http:request", post())
    reload(server, TAINT, "is in force")
    assert client.decide("http:request", post()).rules == ("taint",)
    reload(server, "permit (principal, acton, resource);", "the old one stays in force")
    assert "did you mean `action`" in server.said
    assert client.decide("http:request", post()).rules == ("taint",)
    replayed, recorded = replayed_and_recorded(server.state)
    assert replayed == recorded and len(recorded) == 4


def test_a_reload_that_waits_for_the_log_blocks_nothing_and_misses_nothing(serve):
    server = serve(ALL)
    client = server.client()
    with open_log(server.state):
        reload(server, BUDGET, "waiting: another process holds")
        assert all(client.decide("http:request", post()) for _ in range(3))
        assert all(client.decide("fs:read", read("/a")) for _ in range(1000))
    eventually(lambda: server.said.count("is in force") == 2)
    assert client.decide("http:request", post()).rules == ("slack",)


def test_an_outcome_is_accepted_once_for_an_allowed_request_even_after_a_restart(serve):
    server = serve(TAINT + 'forbid (action == Box::Action::"fs:read") when { context.input.path == "/no" };', *HTTP)
    client = server.client()
    ended, denied, still_open = (
        client.decide("fs:read", read(path)).request_id for path in ("/a", "/no", "~/customers/a")
    )

    def statuses(*ids):
        return [ask(server, "/v1/outcome", {"request_id": id_, "output": {"result": "completed"}})[0] for id_ in ids]

    assert statuses(ended, ended, denied, "nonsense", still_open[:-1]) == [200, 409, 409, 404, 404]
    with pytest.raises(OutcomeError, match="should be one of completed") as refusal:
        client.outcome(still_open, {"result": "done"})
    assert refusal.value.status == 400
    server.kill()
    server = serve(TAINT, *HTTP)
    assert client.decide("http:request", post())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(statuses, [still_open] * 4)) == [[200], [409], [409], [409]]
    assert statuses(ended, denied) == [409, 409]
    assert client.decide("http:request", post()).rules == ("taint",)


def test_only_its_enforcement_point_ends_a_tool_call_however_long_ago_it_was_allowed(serve):
    server = serve(ALL, *HTTP)
    client = server.client()
    call = client.decide_tool("slow", {}).request_id
    for _ in range(80):  # Large requests push older ones out of memory sooner.
        assert client.decide("fs:read", read("/" + "a" * 500_000))
    status, reply = ask(server, "/v1/outcome", {"request_id": call, "error": "from elsewhere"})
    assert status == 409 and "is ended by the enforcement point" in reply["error"]
    assert ask(server, "/v1/tool_outcome", {"request_id": call})[0] == 200
    status, reply = ask(server, "/v1/outcome", {"request_id": call, "error": "from elsewhere"})
    assert status == 409 and "already has an outcome" in reply["error"]


@pytest.mark.parametrize("has_waited", [False, True])
def test_a_serve_whose_run_has_used_another_records_no_policy(serve, write, has_waited):
    server = serve(ALL)
    named = f"state={server.state}", f"policy={write('unused.dw', BUDGET)}"
    with subprocess.Popen([sys.executable, "-m", "enforcer.server.transient", *named], stdin=subprocess.PIPE) as spare:
        if has_waited:
            eventually(lambda: any(file.path.endswith("serve.lock") for file in psutil.Process(spare.pid).open_files()))
        spare.send_signal(signal.SIGSTOP)
        try:
            spare.stdin.close()
            server.stop()
        finally:
            spare.send_signal(signal.SIGCONT)
    assert sql(server.state, "SELECT target FROM events") == [{"target": str(server.policy)}]


def test_http_needs_the_token_except_for_health(serve):
    server = serve(ALL, *HTTP)
    body = {"action": "fs:read", "input": read("/a")}
    assert ask(server, "/healthz", None, token="", method="GET")[0] == 200
    assert [ask(server, "/v1/decide", body, token=token)[0] for token in ("", "wrong", "é")] == [401] * 3
    assert [ask(server, "/v1/decide", None, method="GET")[0], ask(server, "/v2", body)[0]] == [405, 404]
    status, reply = ask(server, "/v1/decide", body)
    assert (status, reply) == (
        200,
        {"verdict": "allow", "request_id": reply["request_id"], "rules": ["all"], "reason": ""},
    )
    assert len(sql(server.state, "FROM decisions")) == 1
    assert stat.S_IMODE(server.state.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in server.state.glob("[jst]*")} == {0o600}


def test_the_token_is_masked_before_deciding_and_is_in_no_file(serve):
    token = "a-token-from-the-environment"
    policy = 'permit (action == Box::Action::"fs:read") when { context.input.path == "/[REDACTED]" };'
    server = serve(policy, *HTTP, env=os.environ | {"ENFORCER_TOKEN": token})
    body = json.dumps({"action": "fs:read", "input": read(f"/{token}"), "session": token})
    bodies = [body, body.replace("a-token", "\\u0061-token"), body.replace("path", token), json.dumps({token: 1})]
    bodies.append(json.dumps({"action": "fs:read", "input": read("/"), "principal": f'Box::Agent::"\\x61{token[1:]}"'}))
    replies = [ask(server, "/v1/decide", text.encode(), token)[1] for text in bodies]
    assert [reply["verdict"] for reply in replies] == ["allow", "allow", "deny", "deny", "deny"]
    assert token not in json.dumps([replies, server.said, sql(server.state, "FROM logs")])
    assert not any(token.encode() in path.read_bytes() for path in server.state.glob("journal*"))


def test_a_bad_body_gets_its_cause_and_never_an_allow(serve):
    server = serve(BUDGET, *HTTP)
    request = {"action": "http:request", "input": post()}
    cases = [
        (b"", 400, "truncated"),
        (b"{'action': 1}", 400, "byte 1"),
        (b'{"action": "\xff"}', 400, "not a request"),
        (b'{"action": "a", "input": {"a": ' + b"[" * 100_000, 400, "nested too deeply"),
        (b" " * (17 << 20), 413, "limit"),
        ([request], 400, "Expected `object`"),
        ({"input": {}}, 400, "missing required field `action`"),
        (request | {"verdict": "allow"}, 400, "unknown field `verdict`"),
        (request | {"action": "http:reqest"}, 200, "did you mean `http:request`"),
        (request | {"kind": "response"}, 200, "does not get a verdict"),
        (request | {"principal": 'User::"a"'}, 200, "`principal` should be Box::Agent"),
        (request | {"context": {"input": post("other")}}, 200, "given twice"),
        (request | {"entities": [5]}, 200, "`entities[0]` should look like"),
        (request | {"input": {"host": "slack.com"}}, 200, "`input.port` (Long) is required"),
        (request | {"input": post(port="443")}, 200, "`input.port` should be Long, not a string"),
        (request | {"input": post(port=True)}, 200, "`input.port` should be Long, not a Boolean"),
        (request | {"input": post(port=2**63)}, 200, "beyond 64 bits"),
        (request | {"input": post(hots="a")}, 200, "did you mean `host`"),
        (request | {"input": post(path="/" * (1 << 20))}, 200, "larger than the limit"),
        (request | {"input": post(path=json.loads("[" * 200 + "]" * 200))}, 200, "should be String, not an array"),
    ]
    for body, status, words in cases:
        found, reply = ask(server, "/v1/decide", body)
        assert (found, reply["verdict"]) == (status, "deny") and words in reply.get("error", reply.get("reason")), reply
    assert [ask(server, "/v1/decide", request)[1]["verdict"] for _ in range(4)] == ["allow"] * 3 + ["deny"]
    causes = Counter(row["cause"] for row in sql(server.state, "SELECT cause FROM decisions"))
    assert causes == {"invalid_request": 12, "permitted": 3, "forbidden": 1}


def test_the_socket_answers_each_line_in_order_whatever_it_holds(serve):
    server = serve(ALL)
    good = json.dumps({"decide": {"action": "fs:read", "input": read("/a")}}).encode()
    lines = [b"rubbish", b"{}", b'{"outcome": {"request_id": "1-a"}}', b"x" * (17 << 20), *[good] * 300]
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(server.state / "serve.sock"))
        link.sendall(b"\n".join(lines))
        link.shutdown(socket.SHUT_WR)
        replies = [json.loads(line) for line in link.makefile("rb")]
    assert [reply.get("status", reply["verdict"]) for reply in replies] == [400, 400, 404, 413, *["allow"] * 300]


def test_a_request_that_cannot_be_recorded_is_denied_and_does_not_count(serve):
    server = serve(BUDGET, *HTTP)
    client = server.client()
    eventually(lambda: open_log(server.state, read_only=True).execute("FROM events").fetchall())
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert all("could not be recorded" in client.decide("http:request", post()).reason for _ in range(5))
    assert ask(server, "/healthz", None, method="GET")[0] == 503
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert [client.decide("http:request", post()).verdict for _ in range(4)] == ["allow"] * 3 + ["deny"]
    assert len(sql(server.state, "FROM decisions")) == 4


def test_an_oversized_output_keeps_what_fits_and_what_the_policy_reads(serve, write):
    schema = write("s", SCHEMA.replace("{ ok: Bool }", "{ ok: Bool, page: String, text: String }"))
    policy = spelt_out('permit(); forbid() when temporal { formerly within 1h Read::response{output.text like "*!"} };')
    server = serve(policy, "--policy-schema", schema)
    client, request = server.client(), {"input": {"path": "a", "size": 1}, "principal": 'Bot::"b"'}
    client.outcome(
        client.decide("Read", **request).request_id, {"page": "p" * 2**21, "ok": True, "text": "t" * 2**21 + "!"}
    )
    query = (
        "SELECT json_keys(output) AS kept, length(extra ->> 'output_sha256') AS hash FROM logs WHERE kind = 'response'"
    )
    assert sql(server.state, query) == [{"kept": ["ok", "text"], "hash": 64}]
    assert not client.decide("Read", **request)


def test_a_client_with_no_server_denies_and_says_why(tmp_path):
    decision = Client(tmp_path).decide("fs:read", read("/a"))
    assert not decision and "cannot ask `enforcer serve`" in decision.reason
    with pytest.raises(OutcomeError) as refusal:
        Client(tmp_path).outcome("1")
    assert refusal.value.status == 503


def test_a_client_that_timed_out_does_not_take_the_late_answer_for_the_next(serve):
    server = serve('permit (action == Box::Action::"fs:read");')
    client = Client(server.state, timeout=2)
    server.process.send_signal(signal.SIGSTOP)
    assert "timed out" in client.decide("fs:read", read("/a")).reason
    server.process.send_signal(signal.SIGCONT)
    assert "default-deny" in client.decide("http:request", post()).reason


def test_a_state_directory_may_be_deeper_than_a_socket_address(serve, tmp_path):
    assert serve(ALL, state=tmp_path / ("é d" * 50)).client().decide("fs:read", read("/a"))


def test_a_client_does_not_guess_at_a_value_that_is_not_json(serve):
    assert "a bytes is not a JSON value" in serve(ALL).client().decide("fs:read", read(b"/etc/shadow")).reason


def test_an_output_that_the_schema_lacks_does_not_lose_the_outcome(serve):
    server = serve(TAINT, *HTTP)
    request = server.client().decide("fs:read", read("~/customers/a")).request_id
    status, reply = ask(server, "/v1/outcome", {"request_id": request, "output": {"result": "completed", "size": 0.5}})
    assert status == 200 and "`output.size`" in reply["warning"]
    assert not server.client().decide("http:request", post())
    query = "SELECT output, extra ->> 'undeclared_output' AS rest FROM logs WHERE kind = 'response'"
    assert sql(server.state, query) == [{"output": {"result": "completed"}, "rest": '{"size":0.5}'}]


def test_a_pin_that_is_added_later_applies_to_the_past(serve, write):
    policy = spelt_out('permit(); forbid(action == Action::"Push") when temporal { formerly within 1h Read{} };')
    events = write("e", event_schema())
    server = serve(policy, "--policy-schema", write("s", SCHEMA), "--event-schema", events)

    def allowed(action, path):
        return server.client().decide(action, {"path": path, "size": 1}, principal='Bot::"b"').allowed

    assert [allowed("Read", "a"), allowed("Read", "b"), allowed("Push", "c")] == [True, True, False]
    events.write_text(event_schema("pin subject: String = context.input.path"))
    for _ in range(2):
        reload(server, policy, "is in force")
        assert [allowed("Push", path) for path in "abc"] == [False, False, True]
    replayed, recorded = replayed_and_recorded(server.state)
    assert replayed == recorded


def test_connections_without_the_token_cannot_use_up_the_descriptors(serve):
    server = serve(ALL, *HTTP)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    idle = [socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) for _ in range(200)]
    with contextlib.suppress(ConnectionResetError):
        assert idle[100].recv(1) == b""
    assert server.client().decide("fs:read", read("/a"))
    assert ask(server, "/v1/decide", {"action": "fs:read", "input": read("/a")})[1]["verdict"] == "allow"


def test_an_input_need_not_be_a_record_for_its_request_to_be_logged(serve, write):
    schema = write("s", "entity E; action go appliesTo { principal: E, resource: E, context: { input: E } };")
    server = serve("permit();", "--policy-schema", schema)
    assert server.client().decide("go", {"type": "E", "id": "a"})
    assert sql(server.state, "SELECT input FROM decisions") == [{"input": "a"}]


def test_messages_that_arrive_together_are_each_answered_as_if_alone(serve):
    server = serve(BUDGET)
    good, bad = ({"decide": {"action": "http:request", "input": inputs}} for inputs in (post(), post(port="x")))
    messages = [good, bad, {"outcome": {"request_id": "?"}}, good, "rubbish", good, bad, good]
    links = [socket.socket(socket.AF_UNIX) for _ in messages]
    server.process.send_signal(signal.SIGSTOP)
    for link, message in zip(links, messages, strict=True):
        link.connect(str(server.state / "serve.sock"))
        link.sendall(json.dumps(message).encode() + b"\n")
    server.process.send_signal(signal.SIGCONT)
    replies = [json.loads(link.makefile().readline()) for link in links]
    assert [reply.get("status", "not valid" in reply.get("reason", "")) for reply in replies] == [
        *(False, True, 404, False, 400, False, True, False)
    ]
    assert sum(reply["verdict"] == "allow" for reply in replies) == 3
    rows = sql(server.state, "SELECT seq, time_ns, request_id, verdict FROM events WHERE kind = 'request' ORDER BY seq")
    assert all(row["request_id"].startswith(f"{row['seq']}-") for row in rows)
    assert [row["time_ns"] for row in rows] == sorted({row["time_ns"] for row in rows})
    answered = {reply["request_id"]: reply["verdict"] for reply in replies if "request_id" in reply}
    assert {row["request_id"]: row["verdict"] for row in rows} == answered
