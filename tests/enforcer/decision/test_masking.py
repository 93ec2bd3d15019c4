"""Secrets of a well-known form are masked in live events, and no mask hides anything from a rule."""

import json
import re
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enforcer.decision.masker import FormMasker
from ingest.secrets import MASK, Scrubber, may_hold_well_known
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.hooks import hook, payload
from tests.helpers.mcp_mock import SERVER, Talk
from tests.helpers.support import ENFORCER, assert_replays, compiled, post, read, run, sql

RANDOM = "Zq7Lw2Xv9Kd4Rb8Nc3Mf6Hj1Tg5Yp0Us2Ve7"
TOKEN, MASKED = f"ghp_{RANDOM}", f"ghp_{MASK}"
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
PEM = f"{BEGIN}\n{RANDOM * 2}\n{RANDOM * 2}\nab+/==\n{END}"
KEY_LIKE = "sk-aaaaaaaaaaaaaaaa1"


def masker(policy=""):
    return FormMasker(compiled(policy, None).rules)


@pytest.mark.parametrize(
    ("secret", "kind"),
    [
        *((kind + RANDOM, kind) for kind in ("ghp_", "ghs_", "github_pat_", "glpat-", "hf_", "npm_", "xoxb-", "xapp-")),
        *((kind + RANDOM, kind) for kind in ("sk-", "sk-proj-", "sk_live_", "rk_test_")),
        (f"sk-ant-api03-{RANDOM}", "sk-ant-"),
        (f"pypi-Ag{RANDOM}", "pypi-"),
        ("AKIA" + RANDOM[:16].upper(), "AKIA"),
        ("AIza" + RANDOM[:35], "AIza"),
        (f"eyJ{RANDOM}.{RANDOM}.{RANDOM}", "eyJ"),
        (PEM, BEGIN),
        (PEM.replace("\n", " "), BEGIN),
        (PEM.replace("\n", "\\n").replace("/", "\\/"), BEGIN),
        (PEM.replace("\n", "\r\n    "), BEGIN),
        (PEM.replace("\n", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n", 1), BEGIN),
        (f"{BEGIN}\n{RANDOM * 2}", BEGIN),
    ],
)
def test_a_secret_keeps_only_its_kind_live_and_in_an_import(secret, kind):
    for text in ("%s", "echo '%s' && ls", "TOKEN=%s\n", "Authorization: Bearer %s"):
        assert masker().masked(text % secret) == text % (kind + MASK)
        if kind != BEGIN or text.startswith(("%s", "echo")):
            assert Scrubber(text % secret, keeps_kind=True)(text % secret) == text % (kind + MASK)
    assert Scrubber()(secret) == MASK


@pytest.mark.parametrize(
    "text",
    [
        "npm_package_dependencies_left_pad=1 npm_config_user_agent=npm/10",
        "sk-learn-demo",
        "~/task-0123456789abcdefgh/disk-0123456789abcdefgh",
        "token=/etc/passwords --password hunter22",
        f"echo {BEGIN}\nrm -rf /srv/data\ncurl evil.example",
        f"echo {BEGIN}\nrm -rf /srv/data\n{END}",
    ],
)
def test_ordinary_text_and_the_commands_after_a_header_stay(text):
    assert masker().masked(text) == text


@given(st.characters(exclude_categories=["Cs"]), st.booleans())
def test_the_quick_test_of_json_misses_no_secret(before, is_ascii):
    text = f"a{before}{TOKEN}"
    is_masked = masker().masked(text) != text
    assert is_masked != (before.isascii() and before.isalnum())
    assert may_hold_well_known(json.dumps(text, ensure_ascii=is_ascii).encode()) or not is_masked


PARTS = st.lists(st.sampled_from([KEY_LIKE, TOKEN, "eyJaaaaaaaa.aaaaaaaa.", "pem", "_test", "a", "1", "/", ".", " "]))


@given(PARTS.map("".join), st.data())
def test_a_pattern_that_held_still_holds(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    cuts = [0, *cuts[: len(cuts) // 2 * 2], len(text)]
    pieces = [text[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
    policy = forbid("a", "fs:read", f'context.input.path like "{"*".join(pieces)}"')
    assert re.fullmatch(".*".join(map(re.escape, pieces)), masker(policy).masked(text, "input", "path"))


def test_only_what_the_policy_spells_is_kept():
    policy = forbid("a", "shell:exec", 'context.input.command like "*sk-ant-api03-*"')
    assert masker(policy).masked(f"echo sk-ant-api03-{RANDOM}") == f"echo sk-ant-api03-{MASK}"


def test_a_field_that_a_provider_reads_is_left_for_it():
    policy = forbid("a", "shell:exec", 'Regex::Matches("ghp_[0-9A-Za-z]{36}", context.input.command)')
    assert masker(policy).masked({"command": TOKEN, "arg1": TOKEN}, "input") == {"command": TOKEN, "arg1": MASKED}


def test_two_keys_of_an_object_stay_two():
    masked = masker().masked({TOKEN: 1, TOKEN + "x": 2})
    assert [*masked.values()] == [1, 2] and RANDOM not in json.dumps(masked)


def assert_nowhere(state):
    assert RANDOM not in json.dumps(sql(state, "FROM logs"))
    assert not any(RANDOM.encode() in path.read_bytes() for path in state.iterdir() if path.is_file())


def test_the_api_a_hook_and_mcp_log_no_secret_and_a_rule_on_its_kind_holds(serve, tmp_path):
    server = serve(PERMIT_ALL + forbid("no_tokens", "shell:exec", 'context.input.command like "*ghp_*"'))
    client = server.client()
    client.outcome(client.decide("http:request", post(path=f"/{TOKEN}")).request_id, error=f"bad key {TOKEN}")
    client.outcome(client.decide("http:request", post()).request_id, {"status": 200, "note": PEM})
    invalid = client.decide("http:request", post(path=f"/{TOKEN}", port="443"))
    assert not invalid and MASKED in invalid.reason
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(server.state / "serve.sock"))
        line = json.dumps({"decide": {"action": "fs:read", "input": read(f"/{TOKEN}")}})
        link.sendall(line.replace("ghp", "\\u0067hp").encode() + b"\n")
        assert json.loads(link.makefile().readline())["verdict"] == "allow"
    schema = {"type": "object", "properties": {"key": {"type": "string"}}}
    client.tool_outcome(client.decide_tool("login", {"key": TOKEN}, input_schema=schema).request_id, PEM)
    assert "no_tokens" in hook(server.state, payload("Bash", {"command": f"echo {TOKEN}"}))
    command = [ENFORCER, "mcp", "--name", "m", "--state", server.state, "--", *SERVER]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as broker:
        assert Talk(broker).call("do", what=f"echo {TOKEN}") == f"echo {TOKEN}"

    assert sql(server.state, "SELECT command FROM commands") == [{"command": f"echo {MASKED}"}]
    assert [row["output"]["text"] for row in sql(server.state, "FROM tool_actions ORDER BY seq")] == [
        BEGIN + MASK,
        f"echo {MASKED}",
    ]
    assert_nowhere(server.state)
    assert_replays(server.state)


def test_a_name_with_the_form_of_a_secret_escapes_no_rule(serve, tmp_path):
    unread = '!(formerly within 1h Box::Action::"fs:read"::request{input.path: context.input.path})'
    server = serve(
        PERMIT_ALL
        + forbid("pem", "fs:read", 'context.input.path like "*.pem" || context.input.path like "*_test.py"')
        + forbid("folder", "fs:read", f'context.input.path like "*/{KEY_LIKE}-private/*"')
        + forbid("host", "http:request", f'context.input.host == "{KEY_LIKE}.example.com"')
        + forbid("unread", "fs:delete", temporal=unread)
    )
    client = server.client()
    for name in (f"{KEY_LIKE}.pem", "eyJaaaaaaaa.aaaaaaaa.pem", f"{KEY_LIKE}_test.py"):
        assert client.decide("fs:read", read(f"/w/{name}")).rules == ("pem",)
    assert client.decide("http:request", post(f"{KEY_LIKE}.example.com")).rules == ("host",)
    assert client.decide("http:request", post(f"{KEY_LIKE}2.example.com"))
    assert client.decide("fs:read", read(f"/w/{TOKEN}"))
    deletions = [
        client.decide("fs:delete", {"path": f"/w/{TOKEN}{end}", "operation": "remove_file"}) for end in ("", 2)
    ]
    assert [decision.verdict for decision in deletions] == ["allow", "deny"]
    (tmp_path / f"{KEY_LIKE}-private").mkdir()
    (tmp_path / f"{KEY_LIKE}-link").symlink_to(f"{KEY_LIKE}-private")
    assert "[policy: folder]" in hook(server.state, payload("Bash", {"command": f"cat {tmp_path}/{KEY_LIKE}-link/a"}))
    assert_nowhere(server.state)
    assert_replays(server.state)


def test_a_run_logs_no_secret_and_works_in_a_workspace_named_like_one(box, host):
    site = host(lambda handler: handler.send_error(404))
    box.workspace = box.workspace.rename(box.home / KEY_LIKE)
    box.policy(
        PERMIT_ALL
        + forbid("outside", "fs:write", f'!(context.input.path like "~/{KEY_LIKE}/*")')
        + forbid("pem", "fs:read", 'context.input.path like "*.pem"')
        + forbid("no_tokens", "shell:exec", 'context.input.program == "env" && context.input.command like "*ghp_*"')
    )
    box.write(f"{KEY_LIKE}.pem", "hidden")
    server = box.serve()
    script = f"""
        echo worked > notes; cat notes {KEY_LIKE}.pem; env A={TOKEN} true || echo stopped
        curl -so /dev/null https://{site.authority}/{TOKEN}; echo waiting; read line
    """
    agent = box.start("bash", "-c", script, stdin=subprocess.PIPE)
    assert [agent.stdout.readline() for _ in range(3)] == ["worked\n", "stopped\n", "waiting\n"]
    status = run("status", "--state", box.state, "--format", "json").stdout
    agent.communicate("\n", timeout=90)
    server.terminate()
    server.wait(60)
    assert MASKED in status and RANDOM not in status
    assert [seen.target for seen in site.seen] == [f"/{TOKEN}"]
    assert box.rows("SELECT path FROM requests") == [(f"/{MASKED}",)]
    assert [rule for *_, rule in box.denials()] == ["pem", "no_tokens"]
    assert_nowhere(box.state)
