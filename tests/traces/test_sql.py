import csv
import io
import subprocess

import pyarrow.parquet
import pytest

from ingest.log.drain import drain
from ingest.requests import Outcome, Request
from tests.helpers.support import ENFORCER, Server, post, read, run, sql
from tests.helpers.workloads import deciding

NASTY = "=cmd|'x'; DROP TABLE log --\x1b[31m\n\"é"
COMMAND = {"command": "git status", "program": "git", "program_path": "/usr/bin/git", "arg_count": 1, "cwd": "/"}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's a state")
    (folder / "p.dw").write_text('@id("all") permit(); @id("keep") forbid(action == Box::Action::"fs:delete");')
    server = Server(folder / "p.dw", folder / "state").ready()
    with server.client() as client:
        client.outcome(client.decide("fs:read", read(NASTY), session="a").request_id, {"result": "completed"})
        client.decide("fs:delete", {"path": "/x", "operation": "remove_file"}, session="a")
        client.outcome(client.decide("shell:spawn", COMMAND, session="b").request_id, {"status": 3})
        client.outcome(client.decide("net:connect", {"host": "h", "port": 1}, session="b").request_id, error="refused")
        client.outcome(client.decide("http:request", post(), session="b").request_id, {"status": 200})
        client.decide("mcp:call", {"server": "crm", "method": "tools/call", "tool": "find"}, session="b")
    server.stop()
    return server.state


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        (
            "SELECT path, operation, verdict, result FROM files",
            [(NASTY, "read_content", "allow", "completed"), ("/x", "remove_file", "deny", None)],
        ),
        ("SELECT program, program_path, arg_count, status FROM commands", [("git", "/usr/bin/git", 1, 3)]),
        ("SELECT host, port, connected, error FROM connections", [("h", 1, False, "refused")]),
        ("SELECT method, host, intercepted, status FROM requests", [("POST", "slack.com", True, 200)]),
        ("SELECT server, tool, outcome FROM tool_calls", [("crm", "find", None)]),
        ("SELECT session, requests, denied FROM sessions", [("a", 2, 1), ("b", 4, 0)]),
        (
            "SELECT seq, action, target, cause, rules FROM decisions WHERE verdict = 'deny'",
            [(4, "fs:delete", "/x", "forbidden", ["keep"])],
        ),
        (
            "SELECT source, channel, kind, output FROM events WHERE seq = 6",
            [("live", "api", "response", {"status": 3})],
        ),
        ("SELECT count(*) FROM events WHERE time > now() - INTERVAL 1 HOUR AND kind <> 'control'", [(10,)]),
        ("SELECT sum(port), 1.5 FROM requests", [(443, 1.5)]),
        ("SELECT 1 WHERE false", []),
        ("PIVOT (SELECT verdict FROM decisions) ON verdict", [(5, 1)]),
    ],
)
def test_the_views(state, query, rows):
    assert sorted((tuple(row.values()) for row in sql(state, query)), key=str) == sorted(rows, key=str)


def test_an_agents_text_stays_text_in_each_format(state):
    def output(name):
        return run(
            "sql", "--state", state, "--format", name, "SELECT path, -1 AS n FROM files WHERE seq = 2", text=False
        ).stdout

    assert output("table").decode().splitlines()[2] == "=cmd|'x'; DROP TABLE log --\\u{1b}[31m\\n\"é  -1"
    assert list(csv.reader(io.StringIO(output("csv").decode()))) == [["path", "n"], ["'" + NASTY, "-1"]]
    assert pyarrow.parquet.read_table(io.BytesIO(output("parquet"))).to_pylist() == [{"path": NASTY, "n": -1}]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM stored.log",
        "DROP VIEW events",
        "SELECT 1; DELETE FROM stored.log",
        "COPY (SELECT 1) TO '{state}/events.duckdb' (FORMAT csv)",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{state}/events.duckdb' (FORMAT csv)",
        "COPY (PIVOT decisions ON verdict) TO '{state}/events.duckdb' (FORMAT csv)",
        "WITH a AS (COPY (SELECT 1) TO '{state}/events.duckdb' (FORMAT csv)) FROM a",
        "WITH a AS (DELETE FROM stored.log RETURNING seq) FROM a",
        "ATTACH '{state}/new.duckdb'",
        "SET enable_external_access = true",
        "FROM read_blob('{state}/serve.lock')",
        "FROM query('DELETE FROM stored.log')",
    ],
)
def test_a_query_can_alter_nothing_and_read_no_other_file(state, query):
    before = (state / "events.duckdb").read_bytes()
    run("sql", "--state", state, query.format(state=str(state).replace("'", "''")), status=2)
    assert (state / "events.duckdb").read_bytes() == before
    assert not (state / "new.duckdb").exists()


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("SELEC 1", "SELEC"),
        ("FROM decision", "The views are"),
        ("SELECT path::INT FROM files", "Conversion"),
        ("", "one SQL query"),
    ],
)
@pytest.mark.parametrize("name", ["table", "parquet"])
def test_a_bad_query_gets_its_cause(state, query, words, name):
    said = run("sql", "--state", state, "--format", name, query, status=2).stderr
    assert words in said and "\x1b" not in said


def test_a_value_that_a_format_cannot_hold_gets_a_message(state):
    assert (
        "cast"
        in run(
            "sql", "--state", state, "--format", "parquet", "SELECT INTERVAL 1 DAY", status=2, errors="replace"
        ).stderr
    )
    assert "error" in run("sql", "--state", state, "SELECT INTERVAL 100000000 YEARS", status=2).stderr


def test_a_directory_with_no_log_is_named_and_not_created(tmp_path):
    assert "there is no log in" in run("sql", "--state", tmp_path / "none", "SELECT 1", status=1).stderr
    assert not (tmp_path / "none").exists()


def test_a_closed_pipe_ends_it_quietly(state):
    command = [ENFORCER, "sql", "--state", state, "--format", "csv", "FROM range(10000000)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\r\n"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_an_outcome_is_found_in_a_later_batch_and_in_the_journal(tmp_path):
    (tmp_path / "p.dw").write_text("permit();")
    state, query = tmp_path / "state", "SELECT status FROM commands ORDER BY seq"
    with deciding(state, tmp_path / "p.dw") as point:
        ids = [point.decide(Request("shell:spawn", COMMAND), 1).request_id for _ in range(3)]
        drain(state, 0)
        point.outcome(Outcome(ids[2], {"status": 2}), 2)
        drain(state, 0)
        point.outcome(Outcome(ids[0], {"status": 0}), 3)
    assert sql(state, query) == [{"status": 0}, {"status": None}, {"status": 2}]


@pytest.mark.parametrize(("column", "scans"), [("program", 1), ("status", 2)])
def test_outcomes_are_read_only_if_asked_for_and_then_chosen_by_the_scan(state, column, scans):
    (plan,) = sql(state, f"EXPLAIN SELECT {column}, count(*) FROM commands GROUP BY 1")
    text = plan["explain_value"]
    assert text.count("live0.main.log") == text.count("Filters:") == scans
