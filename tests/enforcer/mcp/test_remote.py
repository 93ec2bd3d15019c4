"""A scripted MCP server behind the gateway, and `enforcer schema`."""

import json
import os
import sys
import threading

import pytest

from enforcer.http.event_stream import EventReader
from enforcer.http.refusals import Malformed
from tests.helpers import mcp_mock
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.hosts import AUTHORITY, exchanged
from tests.helpers.mcp_mock import request
from tests.helpers.mcp_remote import KEY, answer, table
from tests.helpers.support import CONFORMANCE, eventually, run, sql

RULE = 'forbid (principal, action == far::Action::"send-email", resource) when { context.input.to like "*evil*" };'


def test_every_body_is_judged_and_every_failure_is_a_json_rpc_error(host, proxy):
    site = host(answer)
    hidden = forbid("path", "http:request", 'context.input.path == "/hidden"')
    gateway = proxy(PERMIT_ALL + RULE + hidden, table(site), KEY=KEY)
    key = {"Authorization": f"Bearer {gateway.variables['KEY']}"}

    def post(message, path="/mcp", **headers):
        reply = gateway.fetch(
            site, path, "POST", message if isinstance(message, str) else json.dumps(message), **key | headers
        )
        return reply.status, reply.body.decode()

    def do(what):
        return post(request(1, "tools/call", name="do", arguments={"what": what}))

    def error(found):
        status, body = found
        message = json.loads(body.rpartition("data: ")[2])
        return status, message["id"], message["error"]["code"], message["error"]["message"]

    evil = request(9, "tools/call", name="send-email", arguments={"to": "eve@evil"})
    assert error(post(evil))[:3] == error(post(evil, "/any/other/path"))[:3] == (403, 9, -32001)
    assert error(post(request(2, "ping"), "/hidden"))[:3] == (403, 2, -32001)
    assert "a batch is not taken" in error(post([evil]))[3]
    assert "it is not JSON" in error(post("to=eve"))[3]
    assert "compressed" in error(post(evil, Content_Encoding="br"))[3]
    assert {json.loads(seen.body)["method"] for seen in site.seen} == {"tools/list"}

    post(request(1, "tools/call", name="seen"), Mcp_Name="send-email", Content_Type="application/json; charset=utf-7")
    assert (site.seen[-1].headers["Mcp-Name"], site.seen[-1].headers["Content-Type"]) == ("seen", "application/json")
    assert site.seen[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert "Bearer [REDACTED]" in do("echo")[1]
    assert json.loads(do("stream")[1].partition("id: 7\ndata: ")[2])["result"] == {"content": [{"text": "done"}]}
    assert b"result" not in gateway.fetch(site, "/mcp", **key).body  # Nothing is waiting for it.
    lapsed = request(1, "tools/call", name="do", arguments={"what": "lapsed"})
    assert [post(lapsed, Mcp_Session_Id="s") for _ in range(2)] == [(404, "no such session")] * 2
    assert post(evil, "/moved")[0] == 307
    assert post({"jsonrpc": "2.0", "method": "notifications/initialized"})[0] == 502  # It answers with a result.
    assert error(do("cut")) == (200, 1, -32603, "the MCP server `far` ended its stream with no reply")
    assert [error(do(what))[:2] for what in ("rubbish", "br", "hang")] == [(502, 1), (403, 1), (504, 1)]
    outputs = sql(gateway.server.state, "SELECT output FROM tool_actions WHERE action = 'do' ORDER BY seq")
    assert [row["output"].get("text") for row in outputs] == ["Bearer [REDACTED]", "done", *[None] * 6]
    assert {row["output"]["reply"] for row in outputs[2:]} == {"indeterminate"}
    assert json.loads(do("gzip")[1])["result"] == {"content": [{"text": "done"}]}
    assert "ended its stream" in do("poll")[1]  # With no session, it cannot be resumed.
    assert "error" not in post(request(1, "tools/call", name="do", arguments={"what": "poll"}), Mcp_Session_Id="s")[1]
    eventually(lambda: not sql(gateway.server.state, "FROM tool_actions WHERE output IS NULL AND verdict = 'allow'"))


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_events_are_the_same_however_their_stream_is_cut(size):
    stream, reader = b"event: a\r\ndata: 1\rdata:2\r\n\r\n: note\nid: 3\n\ndata: cut", EventReader(100)
    events = [event for at in range(0, len(stream), size) for event in reader.feed(stream[at : at + size])]
    assert events == [(b"event: a\n", b"1\n2"), (b"id: 3\n", b"")]


@pytest.mark.parametrize("stream", [b"data: " + b"x" * 99, b"data\n" * 101, b"data: %b\n\n" % (b"x" * 99)])
def test_an_event_over_the_limit_is_refused_whether_or_not_it_has_ended(stream):
    with pytest.raises(Malformed, match="limit of 100 bytes"):
        [*EventReader(100).feed(stream)]


def test_a_session_keeps_its_ids_at_every_url_and_a_reply_can_be_resumed(host, proxy):
    def result(id_, text):
        return b"data: %b\n\n" % json.dumps({"id": id_, "result": {"content": [{"text": text}]}}).encode()

    def polling(handler):
        message = json.loads(handler.body or "{}")
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        handler.close_connection = True
        if message.get("method") == "tools/list":  # It leaves the stream open, as a server may.
            listed = json.dumps({"id": message["id"], "result": {"tools": mcp_mock.TOOLS}})
            handler.wfile.write(b"data: %b\n\n" % listed.encode())
            done.wait(60)
        elif "id" in message:
            handler.wfile.write(b"id: %d\nretry: 10\ndata:\n\n" % message["id"])
        elif last := handler.headers["Last-Event-ID"]:
            handler.wfile.write(b"event: other\n" + result(int(last), "a decoy") + result(int(last), "resumed"))

    done, site = threading.Event(), host(polling)
    gateway = proxy(PERMIT_ALL, f'[mcp.far]\ntype = "http"\ndestinations = ["{site.authority}"]\n')

    def post(message, path="/mcp", session="s"):
        return gateway.fetch(site, path, "POST", json.dumps(message), Mcp_Session_Id=session).body

    def resumed(last):
        return gateway.fetch(site, "/mcp", Mcp_Session_Id="s", Last_Event_ID=last).body

    for id_ in (1, 2):
        assert post(request(id_, "tools/call", name="seen")) == b"id: %d\nretry: 10\ndata: \n\n" % id_
    done.set()
    assert b"has had no reply" in post(request(1, "ping"), "/mcp?elsewhere")
    assert b"not one word" in post(request(1, "ping"), session="s, s")
    assert resumed("1") == b"event: other\n\n" + result(1, "resumed")
    post({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 2}})
    assert b"resumed" not in resumed("1") + resumed("2")
    assert b"has had no reply" in post(request(2, "ping"))  # The server could send the dropped reply once more.
    outputs = sql(gateway.server.state, "SELECT output FROM tool_actions ORDER BY seq")
    assert [row["output"] for row in outputs] == [{"reply": "result", "text": "resumed"}, {"reply": "indeterminate"}]

    head = f"POST /mcp HTTP/1.{{}}\r\nHost: {site.authority}\r\nMcp-Session-Id: s\r\nContent-Length: {{}}\r\n"
    with gateway.tunnel(site) as large, gateway.tunnel(site) as old:
        assert exchanged(large, head.format(1, 17 << 20) + "Expect: 100-continue\r\n\r\n").startswith("HTTP/1.1 413")
        ping = json.dumps(request(3, "ping"))
        assert exchanged(old, f"{head.format(0, len(ping))}\r\n{ping}").endswith("\r\n\r\nid: 3\nretry: 10\ndata: \n\n")


def test_schemas_from_a_config_and_from_manifests_check_a_policy_offline(host, tmp_path, write):
    site, command = host(answer), [sys.executable, "-IS", mcp_mock.__file__]
    head = f'name = "a"\nbox_dir = "{tmp_path}/state"\n[mcp.near-1]\ntype = "stdio"\n'
    config = write("box.toml", f"{head}command = {command}\n{table(site)}")
    function = {"name": "pay", "parameters": {"properties": {'a "b"': {"type": "number"}}, "required": ['a "b"']}}
    openai, listed = (
        write("o.json", json.dumps([{"function": function}])),
        write("m.json", '{"tools": [{"name": "x"}]}'),
    )
    env = os.environ | {"KEY": KEY, "SSL_CERT_FILE": str(write("roots.pem", AUTHORITY.certificate))}
    sources = ["--config", config, "--manifest", openai, "--manifest", f"9={listed}"]
    run("policy", "generate-schema", *sources, "--output-dir", tmp_path / "out", env=env)
    assert {seen.headers["Authorization"] for seen in site.seen} == {f"Bearer {KEY}"}
    schemas = [
        "--policy-schema",
        tmp_path / "out/actions.cedarschema",
        "--event-schema",
        tmp_path / "out/events.dwschema",
    ]
    pay = """forbid (principal, action == Tool::Action::"pay", resource) when { context.input["a \\"b\\""] > 5 }
        when temporal { formerly within 30d _9::Action::"x"::response{ output.reply: "result" } };"""
    policy = write("p.dw", RULE + RULE.replace("far", "near_1") + pay)
    assert run("check", policy, *schemas).stdout.startswith("OK: validation passed with no errors or warnings")
    assert "`enforcer schema`" in run("check", policy, status=2).stderr
    assert "did you mean `to`" in run("check", write("p.dw", RULE.replace(".to", ".too")), *schemas, status=2).stdout
    if (guide := CONFORMANCE / "box/policies/mcp-policy-guide.dw").exists():
        run("check", guide, *schemas)
    assert "item 1 is not a tool" in run("schema", "--manifest", write("bad.json", "[3]"), status=2).stderr
    failed = run("schema", "--config", write("box.toml", head + 'command = ["true"]'), status=1)
    assert "`near-1` did not list its tools" in failed.stderr and not failed.stdout
