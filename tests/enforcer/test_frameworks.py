"""Real frameworks against scripted models: Strands through the intervention, and Pydantic AI through the example."""

import json
import subprocess
import sys

import pytest
from strands import Agent, tool
from strands.models.openai import OpenAIModel
from strands.vended_tools import make_shell
from strands.vended_tools.mcp_router import make_mcp_router
from strands.vended_tools.python_repl import make_python_repl

from enforcer import Client, Engine
from enforcer.base.paths import default_state
from enforcer.strands import Intervention
from tests.helpers.box import NO_ENV, PERMIT_ALL, forbid
from tests.helpers.models import chat_model
from tests.helpers.support import ROOT, run, sql

MAIL = (ROOT / "examples/customer_mail.dw").read_text()
INTERNAL = """@id("internal") @description("Mail stays inside.")
forbid (principal, action == Tool::Action::"send_email", resource) unless { context.input.to like "*@corp.example" };"""


def results(host, decider, *calls, during=lambda: None, more=()):
    """What the model is told of each call, and the mail that was sent."""
    sent, site = [], host(chat_model(*calls), secure=False)

    @tool
    def send_email(to: str) -> str:
        """Send a greeting."""
        sent.append(to)
        return "sent"

    @tool
    def read_customer(number: float) -> dict:
        """Look a customer up."""
        during()
        return {"city": "Oslo"}

    model = OpenAIModel(client_args={"base_url": f"http://127.0.0.1:{site.port}/v1", "api_key": "k"}, model_id="mock")
    tools = [send_email, read_customer, make_shell(name="renamed"), *more]
    Agent(model=model, tools=tools, interventions=[Intervention(decider)], callback_handler=None)("Do the task.")
    return [str(said["content"]) for said in json.loads(site.seen[-1].body)["messages"] if said["role"] == "tool"], sent


@pytest.mark.parametrize("embedded", [True, False])
def test_strands_is_denied_and_shown_the_rules_description(host, serve, embedded):
    policy, inside = MAIL + INTERNAL + NO_ENV, ("send_email", {"to": "a@corp.example"})
    server = None if embedded else serve(policy)
    calls = ("send_email", {"to": "eve@evil.example"}), inside, ("read_customer", {"number": 1.5}), inside
    shells = [("renamed", {"command": line}) for line in ("cat /absent/.env", "false")]
    said, sent = results(host, Engine(policy) if embedded else server.client(), *calls, *shells)
    assert sent == ["a@corp.example"]
    for text, expected in zip(
        said,
        ("Mail stays inside.", "sent", "Oslo", "No mail goes out", "It holds credentials.", "exit_code"),
        strict=True,
    ):
        assert expected in text
    if server:
        assert sql(server.state, "SELECT status FROM commands WHERE program = 'false'") == [{"status": 1}]
        typed = sql(server.state, "SELECT input, output FROM tool_actions WHERE action = 'read_customer'")
        assert typed == [
            {"input": {"number": 2, "number_decimal": "1.5"}, "output": {"reply": "result", "text": '{"city": "Oslo"}'}}
        ]
        assert 'action "send_email"' in run("schema", "--state", server.state).stdout


def test_strands_gets_no_result_that_the_history_lacks_and_no_call_without_a_verdict(host, serve):
    server = serve(MAIL)
    calls = ("read_customer", {"number": 1}), ("send_email", {"to": "a"})
    (read, mail), sent = results(host, Client(server.state), *calls, during=server.kill)
    assert "The result is withheld" in read and "Oslo" not in read and "there is no verdict" in mail and not sent


def test_strands_python_is_a_command_and_keeps_the_name_that_it_was_given(host, serve):
    policy = 'permit (principal, action == Box::Action::"tool:call", resource);'
    for action in ("shell:exec", "shell:spawn"):  # Which it is depends on where Python is installed.
        failed = f'formerly within 1h Box::Action::"{action}"::response{{ output.status: 3 }}'
        policy += forbid(f"once_{action}", action, 'context.input.program == "python3"', failed)
    policy += forbid("by_name", "tool:call", 'context.input.tool == "banned"')
    server, tools = serve(policy), [make_python_repl(name=name) for name in ("python_repl", "other", "banned")]
    calls = [(name, {"code": "print(6 * 7); exit(3)"}) for name in ("banned", "python_repl", "python_repl", "other")]
    (banned, first, *later), _ = results(host, server.client(), *calls, more=tools)
    assert "[policy: by_name]" in banned and "42" in first
    assert ["[policy: once_shell:" in text for text in later] == [True, True]


def test_strands_mcp_router_is_judged_by_the_server_behind_the_connection(host, serve):
    command = {"command": sys.executable, "args": [str(ROOT / "tests/helpers/mcp_sdk.py"), "serve", "whole"]}
    server = serve(PERMIT_ALL + forbid("no_crm", "mcp:call", 'context.input.server == "crm"'))
    call = {"command": "call_tool", "tool_name": "read-customer", "arguments": {"name": "a"}, "server_name": "wiki"}
    steps = [
        call | {"connection_id": "c"},
        {"command": "connect", "connection_id": "c", "server_name": "crm"},
        call | {"connection_id": "c"},
        {"command": "disconnect", "connection_id": "c"},
        {"command": "connect", "connection_id": "c", "server_name": "wiki"},
        call | {"connection_id": "c"},
        {"command": "disconnect", "connection_id": "c"},
    ]
    router = make_mcp_router(servers={"crm": command, "wiki": command})
    said, _ = results(host, server.client(), *(("mcp_router", step) for step in steps), more=[router])
    assert "Connect first" in said[0] and "[policy: no_crm]" in said[2] and "sensitive" in said[5]
    calls = sql(server.state, "SELECT target, verdict FROM decisions WHERE action = 'mcp:call' ORDER BY seq")
    assert [tuple(row.values()) for row in calls] == [("crm/read-customer", "deny"), ("wiki/read-customer", "allow")]


def test_the_example_with_the_plain_client(serve, tmp_path):
    serve(MAIL, state=default_state(tmp_path))
    script = ROOT / "examples/pydantic_ai_agent.py"
    lines = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True, timeout=60).splitlines()
    assert (
        lines[-3:-1] == ["Sent to team@corp.example.", "Customer 7 lives in Oslo."] and "No mail goes out" in lines[-1]
    )
