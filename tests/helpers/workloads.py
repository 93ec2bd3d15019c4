"""A coding agent's requests, and policies for it."""

import contextlib
import itertools
import random
import time

import duckdb

from enforcer.decision.point import DecisionPoint
from enforcer.decision.policy import PolicyFiles, load
from enforcer.server.ledger import JournalLedger
from ingest.event import SECOND
from ingest.log.drain import drain
from ingest.log.recorder import Recorder
from ingest.requests import Outcome, Request
from tests.helpers.support import post, read

START = 1_767_225_600


def rule(effect, action, condition):
    return f'{effect} (principal, action == Box::Action::"{action}", resource) when {{ {condition} }};\n'


def pattern(action, kind, fields=""):
    return f'Box::Action::"{action}"::{kind}{{{fields}}}'


STATELESS = "".join(
    rule(effect, action, condition.replace("$", "context.input."))
    for effect, action, condition in [
        ("permit", "fs:read", '$path == "~/project" || $path like "~/project/*"'),
        ("permit", "fs:read", '$path like "/usr/*"'),
        ("permit", "fs:read", '$path == "/dev/null"'),
        ("forbid", "fs:read", '$path like "*/.env*" && $operation == Box::FsReadOperation::"read_content"'),
        ("forbid", "fs:read", '$path like "*.pem" || $path like "*/.ssh/*"'),
        ("permit", "fs:write", '$path like "~/project/*"'),
        ("permit", "fs:write", '$path like "/tmp/*"'),
        ("forbid", "fs:write", '$path like "~/project/.git/hooks/*"'),
        ("forbid", "fs:write", '$operation == Box::FsWriteOperation::"set_permissions"'),
        ("permit", "http:request", '$host == "api.example.com" && $port == 443'),
        ("permit", "http:request", '$host like "*.corp.example" && $method == "GET"'),
        ("permit", "http:request", '$host == "slack.com" && $path like "/api/chat.*"'),
        ("forbid", "http:request", "$body_bytes > 1000000"),
        ("forbid", "http:request", "!$intercepted"),
        ("permit", "shell:exec", '["ls", "cat", "grep", "sed", "rm"].contains($program)'),
        ("permit", "shell:exec", '$program == "git" && context.input has arg1 && $arg1 != "push"'),
        ("forbid", "shell:exec", '$command like "*rm -rf*"'),
        ("forbid", "shell:exec", "$arg_count > 100"),
        ("permit", "net:connect", "$port == 443"),
        ("forbid", "net:connect", 'context.input has ip && $ip like "169.254.*"'),
    ]
)
BUDGET = (
    "temporal { count_within(1h, "
    + pattern("http:request", "request", "input.host: context.input.host, VERDICT")
    + ") >= 50 }"
)
TAINT = "temporal { formerly within 30d " + pattern("fs:read", "response", 'input.path like "*/customers/*"') + " }"
WINDOWED = (
    STATELESS
    + rule("forbid", "http:request", BUDGET.replace("VERDICT", 'verdict: "allow"'))
    + rule("forbid", "http:request", f'context.input.host == "slack.com" && {TAINT}')
)


def requests(seed=0):
    """An endless mix of actions and their inputs."""
    rng = random.Random(seed)
    for number in itertools.count():
        path = rng.choice(
            [f"~/project/src/module_{number}.py"] * 6 + ["~/project/.env", "/usr/lib/libc.so", "/etc/passwd"]
        )
        host = rng.choice(["api.example.com", "slack.com", "wiki.corp.example", "paste.example.org"])
        words = rng.choice(
            [["git", "status"], ["git", "push"], ["grep", "-r", f"name{number}"], ["rm", "-rf", "build"]]
        )
        command = {"command": " ".join(words), "program": words[0], "arg1": words[1], "arg_count": len(words) - 1}
        yield rng.choice(
            [
                *[("fs:read", read(path))] * 4,
                ("fs:write", {"path": path, "operation": "write_content"}),
                *[("http:request", post(host, path="/api/chat.postMessage", body_bytes=rng.randrange(5000)))] * 2,
                ("shell:exec", command | {"cwd": "/work"}),
                ("net:connect", {"host": host, "port": 443}),
            ]
        )


@contextlib.contextmanager
def deciding(state, policy):
    """A decision point that writes the journal of a state directory, in this process."""
    loaded, recorder = load(PolicyFiles(str(policy)).read(), "incremental", None), Recorder(state, print)
    try:
        ledger = JournalLedger(recorder)
        ledger.policy_loaded(loaded.sources, loaded.monitor.program, START * SECOND)
        yield DecisionPoint(loaded.monitor, ledger, 0, 100)
    finally:
        recorder.close()


def make_log(state, policy, events, per_hour=10_000, with_statuses=False):
    """A state directory with this many events, ending now. One of them, up to three days ago, is a taint.

    The real decision point records a few thousand, and SQL repeats those with new numbers, times, ids, paths and hosts.
    The repeats keep their hashes and their verdicts, so such a log would not pass an audit. Reads have outcomes, and
    `with_statuses` so have commands, of which a tenth fail.
    """
    size, statuses = 0, itertools.cycle([1] + [0] * 9)
    with deciding(state, policy) as point:
        for action, inputs in itertools.chain([("fs:read", read("~/project/src/module_first.py"))], requests()):
            answer = point.decide(Request(action, inputs), START * SECOND)
            size += 1
            if answer and (action == "fs:read" or (with_statuses and action == "shell:exec")):
                output = {"result": "completed"} if action == "fs:read" else {"status": next(statuses)}
                point.outcome(Outcome(answer.request_id, output), START * SECOND)
                size += 1
            if size >= min(events, 4000):
                break
    drain(state, 0)
    now = time.time_ns()
    taint = max(0, events - 72 * per_hour) // size
    with duckdb.connect(state / "events.duckdb") as log:
        log.execute("CREATE TEMP TABLE seed AS FROM log WHERE seq > 1; DELETE FROM log WHERE seq > 1")
        log.execute("SET enable_progress_bar = false")
        for first in range(0, -(-events // size), 250):
            log.execute(f"""
                INSERT INTO log SELECT seed.* REPLACE (
                    seq + lap * {size} AS seq,
                    {now} - ({events + 1} - seq - lap * {size}) * {3600 * SECOND // per_hour} AS time_ns,
                    lap || '-' || request_id AS request_id,
                    replace(replace(replace(input, 'src/module_first', if(lap = {taint}, 'customers/list', 'first')),
                        'module_', lap || '/module_'), 'wiki.', 'wiki' || lap || '.') AS input,
                    replace(target, 'module_', lap % 25 || '/module_') AS target,
                    replace(host, 'wiki.', 'wiki' || lap || '.') AS host,
                    'session-' || lap AS session
                ) FROM range({first}, {first + 250}) AS laps(lap), seed
                WHERE seed.seq + lap * {size} <= {events + 1}
                ORDER BY 1""")
    for path in state.glob("journal.*"):
        path.unlink()
    return state
