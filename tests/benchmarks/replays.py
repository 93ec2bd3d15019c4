"""Whole processes: replays, restarts, and `--help`."""

import functools
import itertools
import shutil
import sys

from ingest import vocabulary
from ingest.event import SECOND
from ingest.requests import EventBuilder, Request
from tests.benchmarks.decisions import checked
from tests.benchmarks.measure import Result, in_turn, peak_megabytes, process_seconds, seconds
from tests.helpers.support import ENFORCER, Server, post
from tests.helpers.workloads import START, STATELESS, WINDOWED, make_log, pattern, requests, rule
from traces.export import dogwood_line

# The reference is quickest with the smallest policy.
ONE_RULE = STATELESS.splitlines()[0]
_REFERENCE = """
import sys, time
from dogwood import native
policy, schema, trace, events = (open(name).read() for name in sys.argv[1:5])
started = time.perf_counter()
verdicts = native.replay(policy, schema, trace, events)
open(sys.argv[5], "w").write(str(time.perf_counter() - started))
print(verdicts)
"""


def _written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def _against_reference(folder, policy, lines, schema=vocabulary.ACTION_SCHEMA):
    """Our whole process's time, and the time of the reference's one call, with its files already read."""
    texts = {"p.dw": policy, "s": schema, "t.log": "".join(lines), "e": vocabulary.EVENT_SCHEMA}
    files = [_written(folder, name, text) for name, text in texts.items()]

    def reference():
        process_seconds([sys.executable, "-c", _REFERENCE, *files, folder / "took"], folder / "theirs")
        return float((folder / "took").read_text())

    command = [
        ENFORCER,
        "replay",
        files[0],
        "--policy-schema",
        files[1],
        "--trace",
        files[2],
        "--event-schema",
        files[3],
    ]
    ours, theirs = in_turn(1, lambda: min(process_seconds(command, folder / "ours") for _ in range(2)), reference)
    verdicts = ["ALLOW" in line for line in (folder / "ours").open()]
    assert verdicts == ["true" in line for line in (folder / "theirs").open()] and set(verdicts) == {True, False}
    return ours, theirs


@functools.cache
def _stateless(folder, policy):
    builder, asked = EventBuilder(checked("").schema), enumerate(itertools.islice(requests(), 100_000))
    events = (builder.request(Request(*pair), (START + n // 100) * SECOND, f"r{n}", []) for n, pair in asked)
    return _against_reference(folder, policy, map(dogwood_line, events))


@functools.cache
def long_log(folder, events):
    return make_log(folder / f"log-{events}", _written(folder, "windowed.dw", WINDOWED), events)


def trace(folder):
    for name, policy in (("one rule", ONE_RULE), ("20 stateless rules", STATELESS)):
        yield Result(
            f"replay of a 100,000-event .log against the reference: {name}", *_stateless(folder, policy), "s", faster=2
        )


def window(folder):
    """The count is for each of 100 keys. The reference takes far longer still over one count of all the events."""
    schema = "entity E; action go appliesTo { principal: E, resource: E, context: { input: { key: Long } } };"
    count = 'count_within(1h, Action::"go"::request{input.key: context.input.key})'
    policy = f"permit(); forbid() when temporal {{ {count} > 50 }};"
    line = '@{0} scope(principal: E::"a", resource: E::"b") request_context({1}) Action::"go"::request({1})\n'
    lines = (line.format(n // 10, f"input: {{key: {n % 100}}}") for n in range(10_000))
    times = _against_reference(folder, policy, lines, schema)
    yield Result("replay of 10,000 events in a counted window, against the reference", *times, "s", faster=50)


def log(folder):
    state = long_log(folder, 1_000_000)
    for name, policy, peers in (("one rule", ONE_RULE, ONE_RULE), ("22 rules with windows", WINDOWED, STATELESS)):
        reference = _stateless(folder, peers)[1] / 100_000 * 1e6
        command = [ENFORCER, "replay", _written(folder, "p.dw", policy), "--state", state]
        (ours,) = in_turn(2, lambda command=command: process_seconds(command, folder / "ours"))
        yield Result(f"replay of a 1,000,000-event log, per event, {name}", ours, reference, "us", faster=5)


def memory(folder):
    states = [long_log(folder, events) for events in (10_000_000, 1_000_000)]
    peaks = (peak_megabytes([ENFORCER, "replay", folder / "windowed.dw", "--state", state]) for state in states)
    yield Result("peak memory of a replay, 10,000,000 events against 1,000,000", *peaks, "MB", at_most=1.2)


def restart(folder):
    # `previous` depends on events of every kind, so all 10,000 of the last hour are read.
    again = rule("forbid", "fs:delete", f"temporal {{ previous within 1h {pattern('fs:delete', 'request')} }}")
    policy = _written(folder, "restarted.dw", WINDOWED + again)

    def start(events):
        state = shutil.copytree(long_log(folder, events), folder / "restarted")
        server = Server(policy, state)
        try:
            took = seconds(server.ready)
            assert "policy_21" in server.client().decide("http:request", post()).rules, "the taint was forgotten"
        finally:
            server.stop()
            shutil.rmtree(state)
        return took

    times = in_turn(3, lambda: start(10_000_000), lambda: start(10))
    yield Result("start of serve on 10,000,000 events against 10", *times, "s", at_most=3)


def usage(folder):
    empty = _written(folder, "empty.py", "import click\n@click.group()\ndef main(): pass\nmain()\n")
    commands = [ENFORCER, "--help"], [sys.executable, empty, "--help"]
    times = in_turn(
        25, *(lambda command=command: process_seconds(command, folder / "help") * 1e3 for command in commands)
    )
    yield Result("`enforcer --help` against an empty click group", *times, "ms", at_most=1.3)
    yield from _short_replays(folder)


def _short_replays(folder):
    builder, asked = EventBuilder(checked("").schema), enumerate(itertools.islice(requests(), 10))
    events = (builder.request(Request(*pair), (START + n) * SECOND, f"r{n}", []) for n, pair in asked)
    histories = {
        "a trace": ["--trace", _written(folder, "ten.log", "".join(map(dogwood_line, events)))],
        "a log": ["--state", long_log(folder, 10)],
    }
    for name, history in histories.items():
        commands = [sys.executable, "-c", "pass"], [ENFORCER, "replay", folder / "windowed.dw", *history]
        peer, ours = in_turn(
            15, *(lambda command=command: process_seconds(command, folder / "ours") * 1e3 for command in commands)
        )
        assert "ALLOW" in (folder / "ours").read_text()
        yield Result(
            f"The whole `replay` of ten events in {name}, against `python -c pass`", ours, peer, "ms", at_most=8
        )
