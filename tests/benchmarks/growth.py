"""Peak memory on a log of large tool results, against the same log with small ones; and what the drain costs."""

import itertools
import random
import shutil
import sys
import time

from ingest.event import SECOND
from ingest.log.drain import drain
from ingest.requests import Outcome, Request
from tests.benchmarks.measure import Result, peak_megabytes, resident_peak
from tests.helpers.support import ENFORCER, Server
from tests.helpers.workloads import START, WINDOWED, deciding, pattern, requests, rule

# The last rule has each result in its window, so a start and an explanation read them all.
_POLICY = (
    WINDOWED
    + rule("permit", "tool:call", "true")
    + rule("forbid", "fs:delete", f"temporal {{ previous within 1h {pattern('fs:delete', 'request')} }}")
)
_DRAIN = """
import pathlib, sys
from ingest.log.drain import drain
last, is_behind = 0, True
while is_behind:
    last, is_behind = drain(pathlib.Path(sys.argv[1]), last)
"""


def _journal(state, policy, results, result_bytes, others):
    """So many tool calls, each after `others` small requests, and then a denial. Nothing is drained."""
    chance, asked = random.Random(0), requests()
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=chance.randrange(2, 10))) for _ in range(300)]
    text = " ".join(chance.choices(words, k=1_000_000))
    with deciding(state, policy) as point:
        for number in range(results):
            now = START * SECOND + number * SECOND // 10
            for action, inputs in itertools.islice(asked, others):
                point.decide(Request(action, inputs), now)
            answer, at = point.decide(Request("tool:call", {"tool": "fetch"}), now), chance.randrange(len(text) // 2)
            point.outcome(Outcome(answer.request_id, {"reply": text[at : at + result_bytes]}), now)
        point.decide(Request("fs:delete", {"path": "/a", "operation": "remove_file"}), now)


def _start(policy, state):
    server = Server(policy, state)
    try:
        server.ready()
        return resident_peak(server.process.pid)
    finally:
        server.stop()


def _peaks(folder, results, result_bytes, others=0):
    state, policy, parquet = folder / "growth", folder / "growth.dw", folder / "growth.parquet"
    policy.write_text(_POLICY)

    def peak(*arguments, place=state):
        return peak_megabytes([ENFORCER, *arguments, "--state", place])

    try:
        _journal(state, policy, results, result_bytes, others)
        yield "the drain", peak_megabytes([sys.executable, "-c", _DRAIN, state])
        yield "verify", peak("verify")
        yield "replay", peak("replay", policy)
        yield "export as Parquet", peak("export", "-o", parquet)
        for name in ("jsonl", "dogwood") if others else ("jsonl", "dogwood", "otlp"):
            yield f"export as {name}", peak("export", "--format", name)
        yield "log", peak("log", "--format", "json")
        yield "suggest", peak("suggest")
        yield "a start of serve", _start(policy, state)
        yield "prune", peak("prune", "--force", "--before", "2026-01-01T00:00:01Z")
    finally:
        shutil.rmtree(state, ignore_errors=True)


def _compared(title, folder, results, others=0):
    large, small = (dict(_peaks(folder, results, size, others)) for size in (200_000, 20))
    for work in large:
        yield Result(f"peak memory of {work}, {title}", large[work], small[work], "MB", at_most=1.5)


def large_results(folder):
    yield from _compared("4,000 results of 200 KB against 20 bytes", folder, 4000)


def mixed_results(folder):
    yield from _compared("1,000 such among 100,000 small events", folder, 1000, others=100)


def draining(folder):
    """In batches of two seconds at 20,000 rows a second."""
    state, policy, asked = folder / "draining", folder / "growth.dw", requests()
    policy.write_text(_POLICY)
    ours, theirs, last, rows = [], [], 0, 40_000
    with deciding(state, policy) as point:
        for _ in range(5):
            batch, started = [*itertools.islice(asked, rows)], time.process_time()
            for action, inputs in batch:
                point.decide(Request(action, inputs), START * SECOND)
            recorded = time.process_time()
            last, _ = drain(state, last)
            ours.append(time.process_time() - recorded)
            theirs.append(recorded - started)
    assert last == 1 + 5 * rows
    each = (min(times) / rows * 1e6 for times in (ours, theirs))
    yield Result("the drain's processor time for a row, against deciding and journalling it", *each, "us", at_most=1)
