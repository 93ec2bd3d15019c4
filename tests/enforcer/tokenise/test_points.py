"""`[protect]` through a real `serve`: the gateway, MCP servers, the log and the token table."""

import asyncio
import email
import gzip
import json
import re
import runpy
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from ingest.times import iso_text
from tests.helpers import mcp_mock, mcp_sdk
from tests.helpers.admin import answer, answer_next, awaited
from tests.helpers.box import PERMIT_ALL, PREFIXES, PYTHON, forbid
from tests.helpers.hosts import TOKEN, say
from tests.helpers.mcp_mock import Talk, request
from tests.helpers.mcp_sdk_remote import remote  # noqa: F401
from tests.helpers.support import ENFORCER, ROOT, assert_replays, eventually, run, sql

NAME, PHONE, CARD, KEY = "Jane Doe", "+1 415 555 0132", "4111 1111 1111 1111", "the-hosts-real-key-0123456789"
RECORD = json.dumps({"note": f"{NAME} pays", "name": NAME, "phone": PHONE}).encode()
JSON = {"Content_Type": "application/json"}
KINDS = 'detect = ["phone", "card"]\nfields = { PATIENT = "$.name", AGE = "$.age" }\n'
SEEN_A_CARD = 'formerly within 1d Box::Action::"data:tokenise"::response{ input.kind: "CARD" }'


def holders(state, *texts):
    files = (path for path in state.rglob("*") if path.is_file())
    return [path.name for path in files if any(text.encode() in path.read_bytes() for text in texts)]


@pytest.mark.fresh
def test_the_example_confirms_appointments_and_only_the_messaging_service_gets_a_number(box):
    shutil.copytree(ROOT / "examples/appointments", box.workspace, dirs_exist_ok=True)
    mocks, heard = runpy.run_path(str(box.workspace / "mocks.py")), []
    servers = {str(port): mocks["start"](service, 0, heard.append) for port, service in mocks["SERVICES"].items()}
    for path in (box.workspace / "box.toml", box.workspace / "policy.dw"):
        path.write_text(re.sub("810[123]", lambda port: str(servers[port[0]].server_port), path.read_text()))
    box.write("box.toml", re.sub('"/tmp/.*"', f'"{box.state}"', (box.workspace / "box.toml").read_text()))
    box.flags = ["--config", "box.toml"]
    try:
        agent = box.start(PYTHON, "agent.py")
        (first,) = awaited(box.state)
        assert '"to": "PHONE_001"' in first.detail and not any(line.startswith("sms") for line in heard)
        answer(box.state, first)
        answer_next(box.state, yes=False)
        received = "".join(agent.communicate(timeout=60))
    finally:
        for server in servers.values():
            server.shutdown()
    assert agent.returncode == 0 and '"note": "PATIENT_001 drives"' in received and "queued for PHONE_001" in received
    (message,) = (line for line in heard if line.startswith("sms"))
    assert '"to": "+1 415 555 0132"' in message and sum(line.startswith("model") for line in heard) == 2
    assert '"record": "MRN_001", "texted": "PHONE_001", "sent": true' in "".join(heard)
    real = "Jane", "Doe", "John", "Roe", "555 0132", "555-0177", "0012345", "0067890"
    assert [text for text in real if text in received + "".join(line for line in heard if line != message)] == []
    assert box.rows("SELECT direction, kind, count, tokens FROM protected ORDER BY seq") == [
        *(("from", kind, 2, None) for kind in ("MRN", "PATIENT", "PHONE")),
        ("to", "PHONE", 1, ["PHONE_001"]),
        ("from", "PHONE", 1, None),
    ]
    eventually(lambda: not (box.state / "serve.sock").exists())
    assert holders(box.state, "Jane Doe", "555 0132", "MRN-00") == ["tokens.sqlite"]
    assert "Permission denied" in box.run(PYTHON, "-c", "open('mocks.py')", status=1).stderr


def records(handler):
    if handler.path == "/gzip":
        say(handler, gzip.compress(RECORD), Content_Encoding="gzip", Location=f"/of/{NAME.replace(' ', '%20')}", **JSON)
    elif handler.path == "/picture":
        say(handler, b"\x89PNG", Content_Type="image/png")
    elif handler.path == "/part":
        say(handler, RECORD[:14], 206, Content_Type="text/plain")
    else:
        say(handler, handler.body or RECORD, **JSON)


def echo(handler):
    said = f"{handler.path} {handler.headers['X-To']} {handler.body.decode()} {handler.headers['Authorization']}"
    say(handler, gzip.compress(said.encode()), Content_Encoding="gzip")


@pytest.fixture
def clinic(host, proxy):
    """Starts a gateway, with a source, a destination for phone numbers, and a host that is neither."""
    source, sink, other = host(records), host(echo), host()

    def start(rules=""):
        tables = f'[protect.p]\nfrom = ["{source.authority}"]\n{KINDS}resolve.PHONE = ["{sink.authority}/sms"]\n'
        tables += f'[egress.a]\ndestinations = ["{sink.authority}"]\nsecret = {{ref = "env://KEY", inject = "always"}}'
        return proxy(PERMIT_ALL + rules, tables, KEY=KEY)

    return start, source, sink, other


def test_a_token_is_real_only_at_its_destination_and_its_echo_is_a_token_again(clinic):
    start, source, sink, other = clinic
    gateway = start()
    reply = gateway.fetch(source, "/gzip", Range="bytes=0-9", Accept_Encoding="br")
    assert json.loads(reply.body) == {"note": "PATIENT_001 pays", "name": "PATIENT_001", "phone": "PHONE_001"}
    assert (reply.headers["Location"], reply.headers["Content-Encoding"]) == ("/of/PATIENT_001", None)
    assert (source.seen[0].headers["Range"], source.seen[0].headers["Accept-Encoding"]) == (None, "identity")
    body = b'{"to": "PHONE_001", "text": "PATIENT_001"}'
    packed = gzip.compress(body)
    reply = gateway.fetch(sink, "/sms/PHONE_001?a=PHONE_001", "POST", packed, X_To="PHONE_001", Content_Encoding="gzip")
    escaped, (seen,) = "%2B1%20415%20555%200132", sink.seen
    assert (seen.target, seen.headers["X-To"]) == (f"/sms/{escaped}?a={escaped}", PHONE)
    assert json.loads(seen.body) == {"to": PHONE, "text": "PATIENT_001"} and not seen.headers["Content-Encoding"]
    assert (
        reply.body
        == b'/sms/PHONE_001?a=PHONE_001 PHONE_001 {"to": "PHONE_001", "text": "LITERAL_001"} Bearer [REDACTED]'
    )
    for site, path in ((sink, "/other"), (sink, "/sms/../x"), (source, "/sms"), (other, "/sms")):
        assert gateway.fetch(site, path, "POST", body, **JSON).status == 200 and site.seen[-1].body == body
    assert gateway.fetch(source, "/", "HEAD").status == 200
    causes = {"/picture": "its type is not one of text or JSON", "/part": "only a part"}
    assert all(why in gateway.fetch(source, path).body.decode() for path, why in causes.items())
    assert b"WebSocket" in gateway.fetch(source, Connection="Upgrade", Upgrade="websocket").body
    assert b"is not sent" in gateway.fetch(sink, "/sms", "POST", b"'PHONE_001'", Content_Type="application/sql").body
    assert len(sink.seen) == 3
    gateway.fetch(sink, "/sms", "POST", b"--b\r\n\r\nPHONE_001\r\n--b--", Content_Type="multipart/mixed; boundary=b")
    sent = f"Content-Type: {sink.seen[3].headers['Content-Type']}\r\n\r\n{sink.seen[3].body.decode()}"
    assert [part.get_payload() for part in email.message_from_string(sent).get_payload()] == [PHONE]
    gateway.server.stop()
    assert holders(gateway.server.state, NAME, PHONE, escaped) == ["tokens.sqlite"]
    refused = "SELECT direction FROM protected WHERE rules = ['enforcement:protect'] ORDER BY seq"
    assert [row["direction"] for row in sql(gateway.server.state, refused)] == ["from"] * 3 + ["to"]


def test_rules_read_the_kinds_and_can_count_or_ask_about_what_becomes_real(clinic):
    start, source, sink, other = clinic
    rules = forbid("card", "http:request", f"context.input.port == {other.port}", SEEN_A_CARD)
    rules += forbid("ages", "data:tokenise", 'context.input.kind == "AGE"') + "@ask " + forbid("real", "data:resolve")
    rules += forbid("once", "data:resolve", temporal='formerly within 1h Box::Action::"data:resolve"::response{}')
    gateway = start(rules)
    assert b"PHONE_001" in gateway.fetch(source).body and gateway.fetch(other).status == 200
    assert gateway.fetch(source, "/", "POST", f'["{CARD}"]').body == b'["CARD_001"]'
    assert b"[policy: card]" in gateway.fetch(other).body
    assert b"[policy: ages]" in gateway.fetch(source, "/", "POST", '{"age": 47}').body
    with ThreadPoolExecutor() as pool:
        for yes in (False, True):
            reply = pool.submit(gateway.fetch, sink, "/sms?to=PHONE_001")
            held = answer_next(gateway.server.state, yes)
            assert held.request["input"]["tokens"] == ["PHONE_001"] and "?to=PHONE_001" in held.detail
            assert (reply.result(60).status, len(sink.seen)) == ((200, 1) if yes else (403, 0))
    assert b"[policy: once]" in gateway.fetch(sink, "/sms?to=PHONE_001").body
    assert gateway.fetch(sink, "/sms?to=PATIENT_001").status == 200
    assert_replays(gateway.server.state)


@pytest.mark.parametrize("type_", ["application/x-ndjson", "text/event-stream"])
def test_a_stream_flows_and_each_kind_is_logged_before_it_is_seen(host, proxy, type_):
    go_on, form = threading.Semaphore(0), b"data: %b\n\n" if "event" in type_ else b"%b\n"

    def stream(handler):
        handler.wfile.write(b"HTTP/1.1 200 %b\r\nContent-Type: %b\r\n\r\n" % (NAME.encode(), type_.encode()))
        for record in (RECORD, b'["%b"]' % CARD.encode(), b'["\xff"]'):
            for byte in form % record:
                handler.wfile.write(bytes([byte]))
            go_on.acquire(timeout=60)

    site = host(stream)
    gateway = proxy(PERMIT_ALL, f'[protect.p]\nfrom = ["{site.authority}"]\n{KINDS}')
    (connection := gateway.https(site)).request("GET", "/")
    reply = connection.getresponse()
    assert reply.reason == "OK"
    for token, kinds in ((b"PATIENT_001", ["PATIENT", "PHONE"]), (b"CARD_001", ["PATIENT", "PHONE", "CARD"])):
        assert token in (reply.readline().strip() or reply.readline())
        assert [row["kind"] for row in sql(gateway.server.state, "SELECT kind FROM protected ORDER BY seq")] == kinds
        go_on.release()
    with pytest.raises(Exception, match=r"IncompleteRead|EOF"):
        reply.read()
    go_on.release()
    assert "not text" in sql(gateway.server.state, "SELECT reason FROM protected WHERE verdict = 'deny'")[0]["reason"]


@pytest.mark.parametrize("is_serving", [True, False])
def test_tokens_survive_a_kill_are_pruned_with_the_log_and_are_never_reissued(clinic, is_serving):
    start, source, sink, _ = clinic
    gateway = start()
    gateway.fetch(source, "/", "POST", f'["{PHONE}", "415-555-0133", {{"name": 1}}]')
    gateway.server.kill()
    gateway, cut = start(), iso_text(time.time_ns())
    gateway.fetch(sink, "/sms", X_To="PHONE_002")
    assert sink.seen[-1].headers["X-To"] == "415-555-0133"
    table = gateway.server.state / "tokens.sqlite"
    assert table.stat().st_mode & 0o777 == 0o600
    if not is_serving:
        gateway.server.stop()
    assert "and 1 token(s)" in run("prune", "--before", cut, "--state", table.parent).stdout
    assert holders(table.parent, "555 0132", "5550132") == []
    gateway = gateway if is_serving else start()
    gateway.fetch(sink, "/sms", X_To="PHONE_001 PHONE_002")
    assert sink.seen[-1].headers["X-To"] == "PHONE_001 415-555-0133"
    assert b"PHONE_003" in gateway.fetch(source).body
    gateway.server.stop()
    table.write_bytes(damaged := b"not a table" * 99)
    config = table.parent.parent / "box.toml"
    command = "serve", "--policy", gateway.server.policy, "--config", config
    assert "is damaged" in run(*command, status=1, env={"KEY": KEY}).stderr
    assert table.read_bytes() == damaged
    table.unlink()
    assert "tokens.sqlite is missing" in run(*command, status=1, env={"KEY": KEY}).stderr and not table.exists()


MCP_TABLE = f'[protect.p]\nfrom = ["mcp:crm"]\n{KINDS}resolve.PATIENT = ["mcp:crm"]\n'


async def use_crm(server, mode):
    async with Client(server, mode=mode) as client:
        result = await client.call_tool("patient", {})
        shown = {"name": "PATIENT_001", "age": "AGE_001", "note": "PATIENT_001 is on PHONE_001"}
        assert result.structured_content == json.loads(result.content[0].text) == shown
        # It would be LITERAL_001 if the server had been sent the token.
        assert await mcp_sdk.text(client, "echo", text="PATIENT_001, PHONE_001") == "PATIENT_001, LITERAL_001"
        assert (await client.read_resource("file:///notes/PATIENT_001")).contents[0].text == "note PATIENT_001"


def assert_only_tokens_are_logged(server):
    server.stop()
    assert holders(server.state, "Zoë", "Zo%C3", "555 0132") == ["tokens.sqlite"]
    (row,) = sql(server.state, "SELECT output FROM tool_actions WHERE action = 'patient'")
    assert row["output"]["structured"]["name"] == "PATIENT_001"
    went = sql(server.state, "SELECT DISTINCT place, kind FROM protected WHERE direction = 'to'")
    assert went == [{"place": "mcp:crm", "kind": "PATIENT"}]
    assert_replays(server.state)


def test_the_official_sdk_gets_tokens_from_a_local_server(serve, write, tmp_path):
    server = serve(PERMIT_ALL, config=write("box.toml", f'box_dir = "{tmp_path}/state"\n{MCP_TABLE}'))
    words = ["mcp", "--name", "crm", "--state", str(server.state), "--", sys.executable, mcp_sdk.__file__, "serve"]
    asyncio.run(use_crm(StdioServerParameters(command=ENFORCER, args=words), "legacy"))
    assert_only_tokens_are_logged(server)


@pytest.mark.parametrize(("mode", "as_json"), [("auto", False), ("legacy", True)])
def test_and_from_a_remote_one(remote, proxy, mode, as_json):  # noqa: F811
    authority = remote(json_response=as_json)
    gateway = proxy(PERMIT_ALL, f'[mcp.crm]\ntype = "http"\ndestinations = ["{authority}"]\n{MCP_TABLE}')

    async def talk():
        async with httpx2.AsyncClient(proxy=f"http://tester:{TOKEN}@127.0.0.1:{gateway.port}", timeout=60) as http:
            await use_crm(streamable_http_client(f"http://{authority}/mcp", http_client=http), mode)

    asyncio.run(talk())
    assert_only_tokens_are_logged(gateway.server)


def test_nothing_else_that_a_sandboxed_server_says_carries_a_value(each_mode):
    box = each_mode
    script = shutil.copy(mcp_mock.__file__, box.base)
    box.policy(PERMIT_ALL + "@ask " + forbid("person", "data:resolve"))
    table = f'type = "stdio"\ncommand = ["{PYTHON}", "{script}"]\nfilesystem.read = {json.dumps([*PREFIXES, script])}'
    box.config(f"[mcp.crm]\n{table}\n{MCP_TABLE}", read=[script])
    talk = Talk(box.start("bash", "-c", f"{PYTHON} {script}", stdin=subprocess.PIPE))
    assert talk.call("do", what=RECORD.decode()).count("PATIENT_001") == 2
    assert talk.call("do", what=f"log {NAME}") == "log PATIENT_001"
    assert talk.notes[-1]["params"] == {"level": "info", "data": {"PATIENT_001": "PATIENT_001"}}
    assert talk.call("do", what=f"fail {NAME}") == "1 no PATIENT_001"
    assert "it has an image" in talk.call("do", what="draw")
    for yes in (False, True):
        talk.send(request(int(yes), "tools/call", name="send-email", arguments={"to": "PATIENT_001"}))
        assert "PATIENT_001" in answer_next(box.state, yes).detail
        assert ("result" in talk.receive()) == yes
    assert [seen["params"]["arguments"] for seen in talk.seen()] == [{"to": "PATIENT_001"}]
    assert NAME not in talk.process.communicate(timeout=60)[1]
