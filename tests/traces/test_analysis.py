"""`log`, `export`, `verify`, the SQL prompt, and the logs from Python."""

import json
import os
import pty
import shutil
import subprocess

import duckdb
import pytest

import enforcer
from tests.helpers.box import NO_ENV
from tests.helpers.support import ENFORCER, ROOT, Server, eventually, post, read, replayed, run, sql

POLICY = (ROOT / "examples/policies/rate_limit.dw").read_text() + NO_ENV
POLICY += 'forbid (principal, action == Tool::Action::"pay", resource) when { context.input.amount > 100 };'
NASTY = '~/a\x1b[2J\n"\\é\U0001f600'
PAY = {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    (folder / "p.dw").write_text(POLICY)
    server = Server(folder / "p.dw", folder / "state").ready()
    with server.client() as client:
        for session in "aabb":
            client.decide("http:request", post(), session=session)
        client.outcome(client.decide("fs:read", read(NASTY), session="a").request_id, {"result": "completed"})
        client.decide("fs:read", read("~/.env"), session="a")
        for amount in (5, 100.5):
            client.decide_tool("pay", {"amount": amount}, input_schema=PAY, session="b")
    server.stop()
    return server.state


def verdicts(state, *history):
    return [(v["action"], v["verdict"], v["rules"]) for v in replayed(state.with_name("p.dw"), *history)["verdicts"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a [1]*.parquet"])
def test_an_export_replays_as_the_log_does(state, tmp_path, name):
    assert run("export", "--state", state, "-o", tmp_path / name).stderr == ""
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600
    assert verdicts(state, "--trace", tmp_path / name) == verdicts(state, "--state", state)


@pytest.mark.parametrize("name", ["jsonl", "dogwood", "otlp"])
def test_an_export_imports_with_its_text_and_its_times(state, tmp_path, name):
    run("export", "--state", state, "--format", name, "--session", "a", "-o", tmp_path / "out")
    run("import", "--state", tmp_path / "new", tmp_path / "out")
    verdict = "" if name == "dogwood" else "verdict, "
    query = (
        f"SELECT {verdict}date_trunc('second', time), action, target FROM decisions WHERE session = 'a' ORDER BY seq"
    )
    assert sql(tmp_path / "new", query) == sql(state, query)
    assert sql(tmp_path / "new", "SELECT session FROM sessions") == [{"session": "a"}]


def test_part_of_a_log_never_passes_for_the_whole(state, tmp_path):
    run("export", "--state", state, "--session", "b", "-o", part := tmp_path / "b.parquet")
    assert "windows may differ" in run("replay", state.with_name("p.dw"), "--state", part).stderr
    assert "rests on events that" in run("explain", "5", "--state", part, status=2).stderr
    assert "At most three Slack posts" in run("report", "--state", part).stdout
    assert "filtered" in run("verify", "--state", part, status=1).stderr


def test_a_tools_own_denial_is_its_calls(state):
    assert [row["verdict"] for row in sql(state, "FROM tool_calls ORDER BY seq")] == ["allow", "deny"]


def test_several_histories_are_queried_as_one(state, tmp_path):
    run("export", "--state", state, "--session", "a", "-o", tmp_path / "a.parquet")
    copy = shutil.copytree(state, tmp_path / "copy")
    query = "SELECT count(*) AS n, count(result) AS ended FROM files"
    assert enforcer.query(query, state, copy, tmp_path / "a.parquet").to_pylist() == [{"n": 4, "ended": 2}]
    shown = run("sql", "--state", copy, "--state", tmp_path / "a.parquet", "--format", "csv", query).stdout
    assert shown.split() == ["n,ended", "4,2"]
    with pytest.raises(enforcer.LogError, match="no log"):
        enforcer.connect(tmp_path / "none")


def test_a_connection_holds_no_lock(serve):
    server = serve(POLICY)
    server.client().decide("http:request", post())
    connection = enforcer.connect(server.state)
    server.client().decide("http:request", post())
    server.stop()
    assert connection.sql("SELECT host, input ->> 'method' FROM requests JOIN decisions USING (seq)").fetchall() == [
        ("slack.com", "POST")
    ]
    with duckdb.connect(server.state / "events.duckdb") as drained:
        assert drained.sql("SELECT count(*) FROM requests").fetchall() == [(2,)]


def test_the_prompt_goes_on_after_an_error_and_remembers(state, tmp_path):
    def session(keys):
        master, terminal = pty.openpty()
        streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
        with subprocess.Popen([ENFORCER, "sql", "--state", state], **streams) as process:
            shown = b""
            for line in (*keys, b"\x04"):
                seen = len(shown)
                while not shown[seen:].endswith(b"> "):
                    shown += os.read(master, 4096)
                os.write(master, line)
            assert process.wait(60) == 0
        os.close(master)
        os.close(terminal)
        return shown.decode()

    shown = session([b"SELEC;\n", b"SELECT ';' AS a,\n", b"40 + 1 AS b;\n", b"SELECT 6 * 7 AS c; SELECT 50 + 3;\n"])
    assert all(text in shown for text in ("syntax error", ";  41", "42", "53"))
    assert "42" in session([b"\x1b[A\n"])
    assert (tmp_path / "xdg/enforcer/sql_history").stat().st_mode & 0o777 == 0o600
    assert run("sql", "--state", state, input="SELEC; SELECT 6 * 7", status=2).stdout.endswith("42\n")


def test_the_log_is_filtered_and_stays_text(state):
    (line,) = run("log", "--state", state, "--action", "fs:*", "--verdict", "allow").stdout.splitlines()
    assert "ALLOW" in line and "~/a\\u{1b}[2J\\n" in line
    last = run("log", "--state", state, "--target", "slack.com*", "-n", "2", "--format", "json").stdout.splitlines()
    assert [(event["seq"], event["verdict"]) for event in map(json.loads, last)] == [(4, "allow"), (5, "deny")]


def test_following_shows_each_event_once_across_a_restart(serve, tmp_path):
    server, out = serve(POLICY), tmp_path / "out"
    server.client().decide("fs:read", read("0"))
    command = [ENFORCER, "log", "--state", server.state, "--follow", "--action", "fs:read", "--format", "json"]
    with out.open("w") as file, subprocess.Popen(command, stdout=file) as process:
        try:
            eventually(out.read_text)
            for number in range(1, 60):
                server.client().decide("fs:read", read(str(number)))
                if number == 30:
                    server.stop()
                    server = serve(POLICY)
            eventually(lambda: '"59"' in out.read_text())
        finally:
            process.terminate()
    assert [int(json.loads(line)["target"]) for line in out.read_text().splitlines()] == [*range(60)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("UPDATE log SET verdict = 'allow' WHERE seq = 5", "event 5 does not fit"),
        ("UPDATE log SET host = 'other' WHERE seq = 3", "event 3 do not agree"),
        ("DELETE FROM log WHERE seq = 4", "event 4 is missing"),
        ("INSERT INTO log FROM log WHERE seq = 4", "event 4 is there twice"),
        ("DELETE FROM log WHERE seq > 6", "it ends at event 6, before the head"),
    ],
)
def test_verify_finds_a_change(state, tmp_path, change, words):
    head = run("verify", "--state", state).stdout.strip()
    shutil.copy(state / "events.duckdb", tmp_path)
    with duckdb.connect(tmp_path / "events.duckdb") as log:
        log.execute(change)
    assert words in run("verify", "--state", tmp_path, "--head", head, status=1).stderr


def test_a_kept_head_fits_the_log_as_it_grows_and_no_other(serve, state, write):
    server = serve(POLICY)
    head = write("head", run("verify", "--state", server.state).stdout)
    server.client().decide("http:request", post())
    assert run("verify", "--state", server.state, "--head", head).stdout.startswith("2:")
    assert "does not pass through the head" in run("verify", "--state", state, "--head", head, status=1).stderr
