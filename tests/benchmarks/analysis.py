"""The cookbook against plain tables, the memory of an import, and a replay on two cores."""

import filecmp
import json
import shutil

import duckdb

from tests.benchmarks.measure import Result, in_turn, peak_megabytes, process_seconds, seconds
from tests.benchmarks.replays import long_log
from tests.helpers.support import ENFORCER, cookbook_queries
from tests.helpers.workloads import WINDOWED, make_log
from traces.sql import run_query

_PLAIN = """
    CREATE TABLE plain AS SELECT seq, make_timestamp(time_ns // 1000) AS time, l.session, l.channel, l.action,
        l.verdict, l.rules, policy, target AS path, host, body_bytes, l.program, command, status
    FROM ours.log l LEFT JOIN ours.commands USING (seq) ORDER BY seq;
    CREATE VIEW decisions AS FROM plain WHERE verdict IS NOT NULL;
    CREATE VIEW files AS FROM decisions WHERE action LIKE 'fs:%';
    CREATE VIEW commands AS FROM decisions WHERE action LIKE 'shell:%';
    CREATE VIEW requests AS FROM decisions WHERE action = 'http:request';
"""


def _against_plain(state, queries):
    plain = state.with_suffix(".plain.duckdb")
    with duckdb.connect(plain) as connection:
        connection.execute(f"SET enable_progress_bar = false; ATTACH '{state}/events.duckdb' AS ours (READ_ONLY)")
        connection.execute(_PLAIN)

    def ours(query):
        with run_query([state], query) as result:
            return [*result.rows()[1]]

    def peer(query):
        with duckdb.connect(plain, read_only=True) as connection:
            return connection.execute("SET enable_progress_bar = false").execute(query).fetchall()

    for title, query in queries.items():
        if "GROUP BY" in query and "tool_calls" not in query:
            arranged = list if "ORDER BY" in query else sorted
            assert arranged(ours(query)) == arranged(peer(query))
            times = in_turn(
                3, *(lambda ask=ask, query=query: 1e3 * seconds(lambda: ask(query)) for ask in (ours, peer))
            )
            yield Result(f"10,000,000 events against a plain table: {title}", *times, "ms", at_most=3)


def cookbook(folder):
    yield from _against_plain(long_log(folder, 10_000_000), cookbook_queries())


def outcomes(folder):
    """In the cookbook's log no command has ended, so the plain table can answer from its statistics."""
    (policy := folder / "outcomes.dw").write_text(WINDOWED)
    state = make_log(folder / "outcomes", policy, 10_000_000, with_statuses=True)
    query = cookbook_queries()["Commands that failed again and again"]
    yield from _against_plain(state, {"the same, when a tenth of commands fail": query})


def imports(folder):
    def peak(calls):
        with (file := folder / "transcript.jsonl").open("w") as out:
            for number in range(calls):
                about = {"sessionId": f"s{number // 500}", "timestamp": 1_767_225_600 + number, "cwd": "/work"}
                use = {"type": "tool_use", "id": f"t{number}", "name": "lookup", "input": {"order": number}}
                use |= {"name": "Read", "input": {"file_path": f"src/{number}.py"}} if number % 2 else {}
                result = {"type": "tool_result", "tool_use_id": use["id"], "content": f"line {number}\n" * 100}
                for kind, block in (("assistant", use), ("user", result)):
                    print(json.dumps(about | {"type": kind, "message": {"content": [block]}}), file=out)
        try:
            return peak_megabytes([ENFORCER, "import", "--state", folder / "imported", file])
        finally:
            shutil.rmtree(folder / "imported")

    yield Result(
        "peak memory of an import, 300,000 tool calls against 100,000", peak(300_000), peak(100_000), "MB", at_most=1.2
    )


def jobs(folder):
    command = [ENFORCER, "replay", folder / "windowed.dw", "--state", long_log(folder, 1_000_000), "--per-session"]
    times = in_turn(3, *(lambda n=n: process_seconds([*command, "--jobs", n], folder / f"jobs-{n}") for n in (2, 1)))
    assert filecmp.cmp(folder / "jobs-1", folder / "jobs-2", shallow=False)
    yield Result("replay of 1,000,000 events by session, two jobs against one", *times, "s", faster=1.6)
