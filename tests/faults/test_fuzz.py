"""Whatever is sent to `serve` gets an answer or a clean refusal, and leaves a log that drains and replays."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import duckdb
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from enforcer.decision.large import MAX_JSON_DEPTH
from enforcer.ipc.messages import VERSION
from enforcer.server.agent_api import MAX_BODY_BYTES
from ingest.log import journal
from ingest.log.reader import last_seq
from tests.helpers.load import HTTP, POLICY, ROUNDS, SEED, audit, connected, line_for
from tests.helpers.support import Server, post, read, run

pytestmark = pytest.mark.fresh

_ODD = [
    *(b"1e999", b"-0", b"9" * 400, b"9" * 5000, b"1e-400", b"9223372036854775808", b"NaN", b'"\\ud800"', b'"\\u0000"'),
    *(b'"\xff"', b'""', b'"a\\nb"', b'"/a\\u0000b"', b'"%b"' % (b"a/" * 3000), b'{"a":1,"a":2}', b'{"":{"":null}}'),
    *(b'{"__entity":{"type":"A\\nB","id":""}}', b'{"__extn":{"fn":"ip","arg":"::/999"}}', b'"A::\\"\\\\u{d800}\\""'),
    *(b'{"type":"Box::Agent","id":"a\\nb"}', b'"1-0000000000000000"', b'{"$ref":"#"}', b'"response"', b'"codex"'),
    *(b"[" * depth + b"]" * depth for depth in (127, 250, 500, 980, 20_000)),
    *(b'{"a":' * depth + b"1" + b"}" * depth for depth in (127, 250, 500, 980)),
]
_VALUES = st.sampled_from(_ODD) | st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
).map(lambda value: json.dumps(value).encode())
_SCHEMA = {"type": "object", "properties": {"q": {"type": "array", "items": {"type": "string"}}}, "required": ["q"]}
_AGENT = {"type": "Box::Agent", "id": "self"}
_ENTITIES = [{"uid": _AGENT, "attrs": {}, "parents": [], "tags": {}}]
_BODIES = [
    ("decide", {"action": "http:request", "input": post(), "session": "s", "channel": "api", "kind": "request"}),
    ("decide", {"action": "fs:read", "context": {"input": read("/a")}, "principal": _AGENT, "entities": _ENTITIES}),
    ("outcome", {"request_id": "ID", "output": {"status": 200, "other": 1}, "kind": None}),
    ("outcome", {"request_id": "ID", "error": "no"}),
    ("tool", {"tool": "t", "arguments": {"q": ["a"]}, "input_schema": _SCHEMA, "output_schema": _SCHEMA}),
    ("tool", {"tool": "Bash", "arguments": {"command": "ls a"}, "harness": "claude-code", "cwd": "/", "session": "s"}),
    ("tool", {"tool": "Read", "arguments": {"file_path": "/a"}, "harness": "claude-code", "cwd": "/"}),
    ("tool_outcome", {"request_id": "ID", "text": "a", "structured": {"q": ["a"]}, "is_error": False, "status": 0}),
]
_ORDERS = [
    ("approve", {"request_id": "1", "approver": "a", "note": "b"}),
    ("suspend", {"by": "a", "session": "other", "note": "b"}),
    ("resume", {"by": "a", "session": "other", "all": False}),
]
_HOOK = {"hook_event_name": "PostToolUse", "tool_name": "Bash", "tool_input": {"command": "ls"}, "cwd": "/"}
_HOOK |= {"session_id": "s", "tool_use_id": "a", "tool_response": {"stdout": "a"}}
_OWN = "own" * 9
"""A name too long to be generated, so that no input suspends this session or declares this tool."""
_GREETING = b'{"type":"Attach","version":%d,"session":"%b","texts":null,"egress":null}' % (VERSION, _OWN.encode())
_STEP = ["fs:read", read("/a"), {"result": "completed"}]
_OF_A_RUN = [["Decide", [_STEP], "native", False, False], ["Report", 1, {}, None], ["Refuse", _STEP, "native", "why"]]
_OF_A_RUN += [["Withdraw", 1], ["Recheck", 1], ["LimitReached", "memory", "a"], ["OpenBuffer", ""]]


def _variants(value):
    """It, with a hole in place of each of its parts in turn."""
    yield "HOLE"
    if isinstance(value, dict):
        yield from (value | {name: part} for name in value for part in _variants(value[name]))
    elif isinstance(value, list):
        yield from ([*value[:at], part, *value[at + 1 :]] for at in range(len(value)) for part in _variants(value[at]))


@st.composite
def spoilt(draw, value):
    text = json.dumps(draw(st.sampled_from([*_variants(value)]))).encode().replace(b'"HOLE"', draw(_VALUES))
    if draw(st.integers(0, 7)) == 7:
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.binary(max_size=3)) + text[at + draw(st.integers(0, 3)) :]
    return text.replace(b"\n", b" ")


def routed(bodies):
    return st.one_of(*(st.tuples(st.just(route), spoilt(body)) for route, body in bodies))


def fuzz(strategy, check, count=100):
    """The server has a history, so a failure is not tried again to make it smaller."""
    quiet = {"deadline": None, "database": None, "suppress_health_check": [*HealthCheck], "phases": [Phase.generate]}
    seed(SEED)(settings(max_examples=count * ROUNDS, **quiet)(given(strategy)(check)))()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (policy := tmp_path_factory.mktemp("fuzz") / "policy.dw").write_text(POLICY)
    server = Server(policy, policy.with_name("state"), *HTTP).ready()
    try:
        yield server
        server.stop()
    finally:
        server.kill()
    assert not any(words in server.said for words in ("internal error", "Traceback", "kept in the journal")), (
        server.said
    )
    with duckdb.connect(server.state / "events.duckdb", read_only=True) as log:
        assert not journal.snapshot(server.state, last_seq(log))
        assert not log.execute("FROM log WHERE reason LIKE '%engine failed%'").fetchall()
    audit(server.state)
    run("export", "--state", server.state)


def with_id(server, route, body):
    if b'"ID"' not in body:
        return body
    with server.client() as client:
        if route == "outcome":
            asked = client.decide(
                "shell:exec", {"command": "ls", "program": "ls", "arg_count": 0, "cwd": "/"}, session=_OWN
            )
        else:
            asked = client.decide_tool(_OWN, {"q": []}, input_schema=_SCHEMA, output_schema=_SCHEMA, session=_OWN)
    assert asked, asked
    return body.replace(b'"ID"', json.dumps(asked.request_id).encode())


def require_clean(reply):
    assert reply.get("status", 200) in (200, 400, 404, 409), reply
    assert "status" not in reply or (reply["verdict"] == "deny" and 0 < len(reply["error"]) < 5000), reply


def exchange(link, line):
    link.sendall(line + b"\n")
    return link.makefile("rb").readline()


def test_each_line_on_the_socket_gets_one_clean_answer(server):
    def ask(case):
        require_clean(json.loads(exchange(link, b'{"%b":%b}' % (case[0].encode(), with_id(server, *case)))))

    def hook(payload):
        assert exchange(link, b"hook claude-code\0/\0/bin\0" + payload).startswith((b"allow\n", b"deny "))

    with connected(server.state) as link:
        fuzz(routed(_BODIES), ask, 200)
        fuzz(spoilt(_HOOK), hook, 50)


def test_so_does_each_line_of_a_run_and_of_an_operator(server):
    def ask(line):
        with connected(server.state) as link:
            assert not json.loads(exchange(link, _GREETING))["error"]
            assert json.loads(exchange(link, json.dumps(_OF_A_RUN[0]).encode()))["ticket"] == 1
            require_clean(json.loads(exchange(link, line)))

    def order(line):
        with connected(server.state, "desk.sock") as link:
            require_clean(json.loads(exchange(link, line)))

    fuzz(st.one_of(*map(spoilt, _OF_A_RUN)), ask)
    fuzz(st.one_of(*(spoilt(body | {"order": name}) for name, body in _ORDERS)), order, 50)


def head(server, route, length):
    token = (server.state / ("approver_token" if route in dict(_ORDERS) else "token")).read_text()
    return f"POST /v1/{route} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n{length}\r\n\r\n".encode()


def over_http(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 60)


def reply_to(server, data):
    with over_http(server) as link:
        link.sendall(data)
        (response := http.client.HTTPResponse(link)).begin()
        return response.status, json.loads(response.read())


def test_each_http_request_gets_a_clean_answer(server):
    def ask(case):
        body = with_id(server, *case)
        status, reply = reply_to(server, head(server, case[0], f"Content-Length: {len(body)}") + body)
        require_clean(reply)
        assert reply.get("status", 200) == status

    def framed(case):
        at, data, cut = case
        with over_http(server) as link:
            link.sendall(whole[:at] + data + whole[at + cut :])
            link.shutdown(socket.SHUT_WR)
            assert link.makefile("rb").readline()[9:10] in (b"", b"2", b"4")

    fuzz(routed(_BODIES + _ORDERS), ask)
    body = json.dumps(_BODIES[0][1]).encode()
    whole = head(server, "decide", "Transfer-Encoding: chunked") + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    assert reply_to(server, whole)[0] == 200
    fuzz(st.tuples(st.integers(0, len(whole)), st.binary(max_size=4), st.integers(0, 4)), framed, 50)


def test_the_limits_are_exact_and_a_refusal_does_not_wait_for_the_rest(server):
    def nested(depth):
        body = b'{"action":"\\\\\\"[[","input":{"a":%b}}' % (b"[" * (depth - 2) + b"]" * (depth - 2))
        return reply_to(server, head(server, "decide", f"Content-Length: {len(body)}") + body)

    assert nested(MAX_JSON_DEPTH)[0] == 200
    assert all(f"the limit is {MAX_JSON_DEPTH}" in nested(depth)[1]["error"] for depth in (MAX_JSON_DEPTH + 1, 10**6))
    assert reply_to(server, head(server, "decide", f"Content-Length: {MAX_BODY_BYTES + 1}"))[0] == 413
    endless = head(server, "decide", "Transfer-Encoding: chunked") + b"fffffff\r\n" + bytes(MAX_BODY_BYTES + 1)
    assert reply_to(server, endless)[0] == 413
    with connected(server.state) as link:
        assert json.loads(exchange(link, line_for("/a").strip().ljust(MAX_BODY_BYTES)))["request_id"]
        link.sendall(bytes(MAX_BODY_BYTES + 1))
        assert json.loads(link.makefile().readline())["status"] == 413
        assert json.loads(exchange(link, b"the rest\n" + line_for("/a").strip()))["request_id"]
        exchange(link, _GREETING)
        refusal = b'["Refuse",["fs:read",{"a":%b},null],"native",""]' % (b"[" * 970 + b"]" * 970)
        assert json.loads(exchange(link, refusal))["status"] == 400
    with connected(server.state, "desk.sock") as link:
        assert json.loads(exchange(link, bytes(65_537)))["status"] == 413
