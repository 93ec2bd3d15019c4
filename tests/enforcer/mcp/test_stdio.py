"""The broker between a client and a server that are both scripted line by line."""

import json
import shutil
import signal
import socket
import subprocess

import pytest

from enforcer.mcp.frames import LISTEN
from tests.helpers import mcp_mock
from tests.helpers.box import PERMIT_ALL, PREFIXES, PYTHON, forbid
from tests.helpers.mcp_mock import SERVER, Talk, request
from tests.helpers.support import ENFORCER, eventually, run, sql

INTERNAL_MAIL = """
@id("internal") forbid (principal, action == my_mail::Action::"send-email", resource)
unless { context.input.to like "*@corp.example" };
"""


@pytest.fixture
def wrapped(tmp_path):
    started = []

    def start(name="my-mail", *flags, **streams):
        command = [ENFORCER, "mcp", "--name", name, "--state", tmp_path / "state", *flags, "--", *SERVER]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        started.append(subprocess.Popen(command, text=True, **pipes))
        return Talk(started[-1])

    yield start
    for process in started:
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[1]


REFUSED = {
    "{": "-32700 MCP frame refused: it is not JSON",
    "[" * 100_000: "nested too deeply",
    json.dumps([request(1, "tools/call", name="send-email")]): "a batch is not taken",
    json.dumps(request(1, ["tools/call"])): "its method is not a short string",
    json.dumps(request(1, "tools/call")): "`tools/call` needs a `name`",
    json.dumps(request(2**53, "ping")): "its id is not",
    json.dumps(request(1, "ping") | {"Method": "tools/call"}): "not JSON-RPC 2.0",
    json.dumps(request(1, "tools/call", name="seen", NAME="send-email")): "`NAME` may be taken for `name`",
    json.dumps(request(1, "tools/call", name="do", task={})): "without `task`",
    json.dumps(request(1, "resources/read", uri="file:///a/..%2Fb")): "its `uri` is refused",
    json.dumps(request(1, "resources/read", uri="file:/x/../%73ecret")): "on 'my-mail/file:///secret' [policy: uri]",
    json.dumps(request(1, "prompts/get", name="p")): "on 'my-mail/p' [policy: prompts]. (prompts/get)",
    json.dumps(request(1, "Tools/Call", name="send-email")): "may be taken for `tools/call`",
    json.dumps(request(1, LISTEN, notifications={"resourceSubscriptions": ["file:/secret"]})): "[policy: uri]",
    json.dumps(request(1, LISTEN, notifications={"resource_subscriptions": ["file:/secret"]})): "may be taken for",
    '{"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "send-email"}}': "`tools/call` needs an id",
    '"' + "x" * (17 << 20) + '"': "over the limit of 16,777,216 bytes",
}
BAD_ARGUMENTS = [
    ({"to": "eve@evil.example"}, "[policy: internal]"),
    ({"to": "a@corp.example", "To": "eve@evil.example"}, "`To` may be taken for `to`"),
    ({"to": ["a@corp.example"]}, "`input.to` should be String, not an array"),
    ({}, "`input.to` (String) is required"),
    ({"to": "a@corp.example", "body": "x" * (1 << 20)}, "larger than the limit"),
]


def test_the_server_sees_nothing_of_what_is_denied_and_the_connection_survives(serve, wrapped):
    secret = forbid("uri", "mcp:call", 'context.input has uri && context.input.uri == "file:///secret"')
    methods = '["prompts/get", "roots/list"].contains(context.input.method)'
    server = serve(PERMIT_ALL + INTERNAL_MAIL + secret + forbid("prompts", "mcp:call", methods))
    talk = wrapped()
    for line, why in REFUSED.items():
        assert why in talk.ask(line), line[:100]
    for arguments, why in BAD_ARGUMENTS:
        assert why in (answer := talk.call("send-email", **arguments)) and answer.startswith("-32001 policy denied")
    assert "not in the accepted MCP catalog" in talk.call("later")
    assert talk.seen() == []

    twice = '{"jsonrpc": "2.0", "id": 5, "method": "tools/call", "params": {"name": "send-email", "arguments": %s}}'
    refusal = talk.ask(twice % '{"to": "eve@evil.example", "to": "a@corp.example"}')
    assert refusal == "-32600 MCP frame refused: the key `to` is given twice in one object"
    assert talk.ask(twice % '{"to": "a@corp.example"}') == "done"
    assert talk.call("do", what="stutter").endswith("is refused: the key `text` is given twice in one object")
    assert talk.ask(request(6, "resources/read", uri="FILE://localhost/a//b/../c")) == "done"
    talk.call("do", what="grow later")
    assert talk.call("later") == "done"
    talk.call("do", what="ask roots/list")
    talk.send({"jsonrpc": "2.0", "id": "s1", "result": {"roots": []}})
    mail, resource, _, roots = talk.seen()
    assert (mail["params"]["arguments"], resource["params"]) == ({"to": "a@corp.example"}, {"uri": "file:///a/c"})
    assert roots["error"]["code"] == -32001 and talk.notes[-1]["method"] == "roots/list"
    # The server has a tool named `fs:read`, which must not take that name from the built-in action.
    assert server.client().decide("fs:read", {"path": "/a", "operation": "read_content"})


def test_a_result_that_was_given_up_cannot_be_had_under_another_request(serve, wrapped):
    server = serve(PERMIT_ALL)
    talk = wrapped()
    talk.send(request(1, "tools/call", name="do", arguments={"what": "hold"}))
    talk.call("do", what="nothing")
    assert "has had no reply" in talk.ask(request("1", "ping"))
    talk.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}})
    assert "has had no reply" in talk.ask(request(1, "ping"))
    assert talk.call("do", what="release") == "release"
    assert talk.ask(request(1, "ping")) == "done"
    outputs = sql(server.state, "SELECT output FROM tool_actions WHERE action = 'do' ORDER BY seq")
    assert outputs[0] == {"output": {"reply": "indeterminate"}} and "late" not in str(outputs)


def test_a_server_that_crashes_hangs_or_prints_rubbish_costs_no_other_anything(serve, wrapped):
    server = serve(PERMIT_ALL)
    crashing, frozen, noisy, sound = wrapped("a"), *(wrapped(name, "--timeout", "2") for name in "bc"), wrapped("d")
    for talk, what in ((frozen, "freeze"), (noisy, "rubbish")):
        talk.call("seen")
        talk.send(request(1, "tools/call", name="do", arguments={"what": what}))
    assert crashing.call("do", what="crash") == "-32603 the MCP server `a` has ended"
    assert crashing.process.wait(60) == 3
    assert sound.call("do", what="well") == "well"
    assert "`b` has not answered for 2 seconds" in frozen.receive()["error"]["message"]
    assert "`c` sent something that is not JSON-RPC" in noisy.receive()["error"]["message"]
    assert noisy.call("do", what="again") == "again"
    assert [message["method"] for message in noisy.seen()] == ["notifications/cancelled"]
    server.kill()
    assert (sound.process.stdout.read(), sound.process.wait(60)) == ("", 1)
    assert "`enforcer serve` has ended" in sound.process.stderr.read()
    assert (
        "no `enforcer serve` is running" in run("mcp", "--name", "a", "--state", server.state, "true", status=1).stderr
    )


def test_tools_are_refused_while_the_policy_does_not_fit_them_and_history_outlives_the_mending(serve, wrapped):
    taint = """@id("taint") forbid (principal, action == other::Action::"send-email", resource)
        when temporal { formerly within 1h other::Action::"do"::response{ output.text like "*secret*" } };"""
    server = serve(PERMIT_ALL + INTERNAL_MAIL.replace("input.to", "input.too") + taint)
    assert "checked only when an MCP server `my_mail` lists its tools" in server.said
    misfit, other, twin = wrapped(), wrapped("other"), wrapped("my_mail")
    assert "does not fit the tools of the MCP server `my-mail`: line 4" in misfit.call("do", what="a")
    assert "did you mean `to`?" in server.said
    assert "namespace `my_mail` is taken" in twin.call("do", what="a")
    assert [other.call("send-email", to="a"), other.call("do", what="a secret")] == ["done", "a secret"]
    for count, mended in enumerate((INTERNAL_MAIL.replace("send-email", "send_email"), INTERNAL_MAIL), 2):
        server.policy.write_text(PERMIT_ALL + mended + taint)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda count=count: server.said.count("is in force") == count)
        assert misfit.call("do", what="fine") == "fine"
        assert ("it may mean this one" in misfit.call("send-email", to="a@corp.example")) == (count == 2)
    assert "[policy: taint]" in other.call("send-email", to="a")
    server.stop()
    serve(PERMIT_ALL + taint)
    assert "[policy: taint]" in wrapped("other").call("send-email", to="a")


def test_a_client_may_be_a_socket_or_a_file(serve, wrapped, tmp_path, write):
    serve(PERMIT_ALL, "--sync")
    call = json.dumps(request(1, "tools/call", name="do", arguments={"what": "é"}))
    with write("in", call).open() as source, (tmp_path / "out").open("w") as sink:
        assert wrapped(stdin=source, stdout=sink).process.wait(60) == 0
    ours, theirs = socket.socketpair()
    with ours, theirs:
        wrapped(stdin=theirs, stdout=theirs)
        ours.sendall(call.encode() + b"\r\n")
        assert ours.makefile().readline() == (tmp_path / "out").read_text() != ""


def test_a_server_has_a_sandbox_of_its_own_and_starts_as_its_table_says(box):
    (box.base / "bin").mkdir()
    program = box.base / "bin/mock-server"
    program.write_text(f"#!{PYTHON} -IS\n" + open(mcp_mock.__file__).read())  # noqa: SIM115
    program.chmod(0o755)
    shutil.copy(program, program.with_name("barred-server"))
    (box.base / "private").write_text("the server's own")
    box.write("notes", "the agent's")
    box.policy(PERMIT_ALL + forbid("barred", "shell:spawn", 'context.input.program == "barred-server"'))
    table = f'type = "stdio"\nenv.PATH = "{program.parent}"\nfilesystem.read = {[*PREFIXES, f"{box.base}/private"]}\n'
    box.config(f'[mcp.a]\ncommand = ["mock-server", "as-told"]\n{table}[mcp.b]\ncommand = ["barred-server"]\n{table}')
    calls = [
        ("send-email", {"to": "a"}),
        *(("do", {"what": f"read {name}"}) for name in (box.base / "private", "notes")),
    ]
    lines = (request(at, "tools/call", name=tool, arguments=given) for at, (tool, given) in enumerate(calls))
    box.write("calls", "\n".join(map(json.dumps, lines)))
    script = (
        f"mock-server --ignored < calls > out; cat out; cat calls | mock-server; cat {box.base}/private; barred-server"
    )
    done = box.sh(script, status=126)
    texts = [json.loads(line)["result"]["content"][0]["text"] for line in done.stdout.splitlines()]
    assert texts == ["done as-told", "the server's own", "No such file or directory"] * 2
    assert 'MCP server "b" may not start: policy denied' in done.stderr
    assert box.rows("SELECT DISTINCT command FROM commands WHERE program LIKE 'mock%'") == [("mock-server as-told",)]
    box.env["PATH"] += f":{program.parent}"
    box.config(f'[mcp.a]\ncommand = ["mock-server"]\n{table}', write=[str(program.parent)])
    assert "where an MCP server's program could be replaced" in box.run("true", status=2).stderr
