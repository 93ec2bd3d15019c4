"""Large messages go to worker processes. A worker is stopped to show, with no timing, who waits for it and who not."""

import hashlib
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import pytest

from enforcer import OutcomeError
from enforcer.base.workers import LARGE_BYTES
from tests.helpers.box import forbid
from tests.helpers.hooks import hook, payload
from tests.helpers.mcp_mock import SERVER, Talk, request
from tests.helpers.serving import ALL, workers_of
from tests.helpers.support import ENFORCER, assert_replays, eventually, post, read, sql

PADDING, KEY = " " * LARGE_BYTES, "sk-abcdefghij0123456789"
PROTECT = '[protect.p]\nfrom = ["mcp:crm"]\ndetect = ["email"]\n'


@contextmanager
def stopped_workers(server):
    workers = workers_of(server.process.pid)
    assert workers
    for pid in workers:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGCONT)


@contextmanager
def brokered(server, *flags):
    command = [ENFORCER, "mcp", "--name", "crm", "--state", server.state, *flags, "--", *SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Talk(process)


def count(server, condition):
    return sql(server.state, f"SELECT count(*) AS n FROM logs WHERE {condition}")[0]["n"]


def test_only_large_messages_and_shell_lines_wait_for_a_worker(serve):
    server = serve(ALL)
    client = server.client()
    first, second = client.decide("http:request", post()), client.decide_tool("t", input_schema={})
    assert workers_of(server.process.pid) == []
    assert client.decide_tool("t", {"text": PADDING})
    with ThreadPoolExecutor(8) as pool:
        with stopped_workers(server):
            waiting = [
                pool.submit(server.client().decide, "fs:read", read("/" + PADDING)),
                pool.submit(server.client().outcome, first.request_id, {"status": 200, "more": PADDING}),
                pool.submit(server.client().tool_outcome, second.request_id, PADDING),
                pool.submit(hook, server.state, payload("Bash", {"command": "cat /a"})),
                pool.submit(hook, server.state, payload("Task", {}, "PostToolUse", "2", tool_response=PADDING)),
            ]
            assert not hook(server.state, payload("Task", {}, id_="3")) and client.decide("fs:read", read("/other"))
            assert not any(one.done() for one in waiting)
        assert waiting[0].result(60) and [one.result(60) for one in waiting[1:]] == [None, None, "", ""]
    assert_replays(server.state)


def test_a_large_request_or_result_is_logged_as_a_small_one_would_be(serve):
    seen = 'formerly within 1h Tool::Action::"t"::response{output.structured.flag: true}'
    server = serve(ALL + forbid("flagged", "http:request", temporal=seen))
    client, text = server.client(), f"{KEY} " + "é" * (1 << 20)
    masked = text.replace(KEY, "sk-[REDACTED]")
    schema = {"type": "object", "properties": {"flag": {"type": "boolean"}}}
    for result in (f"{KEY}{PADDING}", text):
        call = client.decide_tool("t", {"a": f"{KEY}{PADDING}"}, input_schema={}, output_schema=schema)
        client.tool_outcome(call.request_id, result, structured={"flag": result is text, "other": 1})
        assert bool(client.decide("http:request", post())) == (result is not text)
    assert "larger than the limit" in client.decide("fs:read", read(text)).reason
    assert "larger than the limit" in client.decide_tool("t", text).reason
    with pytest.raises(OutcomeError, match=r"`output\.result`"):
        client.outcome(client.decide("fs:read", read("/a")).request_id, {"result": 1, "status": PADDING, "x": 1})
    server.stop()

    def digest(data):
        return hashlib.sha256(msgspec.json.encode(data)).hexdigest()

    rows = sql(server.state, "SELECT output, extra FROM logs WHERE action = 't' AND kind = 'response' ORDER BY seq")
    assert rows[0]["output"] == {"reply": "result", "text": f"sk-[REDACTED]{PADDING}", "structured": {"flag": False}}
    assert rows[1]["output"] == {"reply": "result", "structured": {"flag": True}}
    whole = {"reply": "result", "text": masked, "structured": {"flag": True}}
    assert rows[1]["extra"] == {"output_sha256": digest(whole)}
    rows = sql(server.state, "SELECT target, extra FROM logs WHERE cause = 'invalid_request' ORDER BY seq")
    inputs = read(masked), {"tool": "t", "arguments": msgspec.json.encode(masked).decode()}
    assert [row["extra"] for row in rows] == [{"input_sha256": digest(one)} for one in inputs]
    assert rows[0]["target"].startswith("sk-[REDACTED] éé") and rows[1]["target"] == "t"
    assert count(server, f"input LIKE '%{KEY}%'") == 0
    assert_replays(server.state)


def test_a_reply_that_is_being_tokenised_holds_up_no_decision_and_is_not_late(serve, write, tmp_path):
    server = serve(ALL, config=write("box.toml", f'box_dir = "{tmp_path}/state"\n{PROTECT}'))
    with brokered(server, "--timeout", "2") as talk:
        assert talk.call("do", what="a@b.cc") == "EMAIL_001"
        with stopped_workers(server):
            for id_, what in enumerate(("c@d.ee", "a@b.cc", "crash")):
                talk.send(request(id_, "tools/call", name="do", arguments={"what": what}))
            time.sleep(4.2)  # Past its time-out, and past the time for which `enforcer mcp` outlasts its server.
            assert server.client().decide("fs:read", read("/other"))
            assert count(server, "action = 'do' AND kind = 'response'") == 1
        replies = [talk.receive() for _ in range(3)]
    assert [reply["result"]["content"][0]["text"] for reply in replies[:2]] == ["EMAIL_002", "EMAIL_001"]
    assert "has ended" in replies[2]["error"]["message"]


def test_tokens_outlive_a_killed_worker(serve, write, tmp_path):
    server = serve(ALL, config=write("box.toml", f'box_dir = "{tmp_path}/state"\n{PROTECT}'))
    with brokered(server) as talk:
        assert talk.call("do", what="a@b.cc") == "EMAIL_001"
        (worker,) = workers_of(server.process.pid)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{worker}") and not workers_of(server.process.pid))
        assert server.client().decide("fs:read", read("/other"))
        assert talk.call("do", what="c@d.ee a@b.cc") == "EMAIL_002 EMAIL_001"


def test_large_and_small_mcp_messages_keep_their_order_and_their_content(serve):
    server = serve(ALL)
    with brokered(server) as talk:
        sent = [
            request(1, "tools/call", name="send-email", arguments={"to": PADDING}, _meta={"more": PADDING}),
            request(2, "tools/call", name="send-email", arguments={"to": "a"}),
            request(3, "prompts/get", name="p", arguments={}, more=PADDING * 20),
            request(4, "prompts/get", name="p"),
        ]
        talk.call("seen")
        for message in sent:
            talk.send(message)
        assert [talk.receive()["id"] for _ in sent] == [1, 2, 3, 4] and talk.seen() == sent
        assert "larger than the limit" in talk.call("do", what=PADDING * 17)
        assert "given twice" in talk.ask(json.dumps(sent[2]).replace('"name"', '"name": "q", "name"'))
    assert_replays(server.state)


@pytest.mark.parametrize(
    ("note", "why"),
    [("é" * 600_000, "limit"), ("sk-" + "a1B2" * 300_000, "larger than"), ("x" * 1_200_000, "larger than")],
    ids=["wide characters", "a secret", "plain"],
)
def test_padding_hides_no_argument_from_a_rule(serve, note, why):
    server = serve(
        f'{ALL}@id("limit") forbid (principal, action == Tool::Action::"refund", resource)'
        "when { context.input has amount && context.input.amount > 100 };"
    )
    schema = {"type": "object", "properties": {"amount": {"type": "integer"}, "note": {"type": "string"}}}
    decision = server.client().decide_tool("refund", {"amount": 5000, "note": note}, input_schema=schema)
    assert not decision and (decision.rules == ("limit",) if why == "limit" else why in decision.reason)


@pytest.mark.parametrize("victim", ["worker", "serve"])
def test_a_large_result_is_recorded_though_its_worker_is_killed_or_serve_stops(serve, victim):
    server = serve(ALL)
    call = server.client().decide_tool("t", {"text": PADDING}, input_schema={})
    assert not hook(server.state, payload("mcp__crm__find", {}, id_="1"))
    result = payload("mcp__crm__find", {}, "PostToolUse", "1", tool_response=f"marker{PADDING}")
    workers = workers_of(server.process.pid)
    assert call and workers
    with ThreadPoolExecutor() as pool:
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        reported = pool.submit(hook, server.state, result)
        with pytest.raises(TimeoutError):
            reported.result(1)
        for pid in workers if victim == "worker" else ():
            os.kill(pid, signal.SIGKILL)
        assert victim == "serve" or reported.result(60) == ""
        server.stop()
    assert count(server, "action = 'mcp:call' AND kind = 'response' AND output ->> '$.reply' = 'result'") == 1
