"""`status` and `explain` on windows that hold many events."""

import json
import time
from functools import partial

from enforcer.decision.point import DecisionPoint
from enforcer.decision.policy import PolicyFiles, load
from enforcer.server.ledger import JournalLedger
from ingest.event import SECOND
from ingest.log.drain import drain
from ingest.log.recorder import Recorder
from ingest.requests import Request
from tests.benchmarks.measure import Result, in_turn, peak_megabytes, process_seconds, resident_peak, seconds
from tests.helpers.support import ENFORCER, Server, post
from tests.helpers.workloads import pattern, rule

LARGE = 250_000


def _allowed(fields):
    return pattern("http:request", "request", f'{fields}, verdict: "allow"')


# Each is used up by as many requests as the log has, of one byte and to a path of their own.
BUDGETS = {
    "a count for each host": f"count_within(1d, {_allowed('input.host: context.input.host')})",
    "a sum": f"sum_within(n, 1d, {_allowed('input.body_bytes: n')})",
    "a distinct count": f"count_distinct_within(p, 1d, {_allowed('input.path: p')})",
}


def spent(folder, total, size):
    """A policy with a budget of `size`, and a state directory in which it is used up and then denies a request."""
    folder.mkdir()
    policy, state = folder / "p.dw", folder / "state"
    policy.write_text("permit();" + rule("forbid", "http:request", f"temporal {{ {total} >= {size} }}"))
    loaded, recorder = load(PolicyFiles(str(policy)).read(), "incremental", None), Recorder(state, print)
    ledger, start = JournalLedger(recorder), time.time_ns() - 3600 * SECOND
    point = DecisionPoint(loaded.monitor, ledger, 0, 100)
    ledger.policy_loaded(loaded.sources, loaded.monitor.program, start)
    for number in range(size + 1):
        answer = point.decide(Request("http:request", post(path=f"/{number}")), start + number * SECOND // 100)
        assert bool(answer) == (number < size)
    recorder.close()
    last, is_behind = 0, True
    while is_behind:
        last, is_behind = drain(state, last)
    return policy, state


def _start(policy, state):
    server = Server(policy, state)
    try:
        return seconds(server.ready)
    finally:
        server.stop()


def large_windows(folder):
    """`serve` reads the same events when it starts, and its evaluator holds the same windows."""
    for number, (name, total) in enumerate(BUDGETS.items()):
        policy, state = spent(folder / f"budget-{number}", total, LARGE)
        server = Server(policy, state).ready()
        serving = resident_peak(server.process.pid)
        server.stop()
        for command in (["status"], ["explain", "last"]):
            line, out = [ENFORCER, *command, "--state", state, "--format", "json"], folder / "shown"
            times = in_turn(2, partial(process_seconds, line, out), partial(_start, policy, state))
            shown = json.loads(out.read_text())
            if command == ["status"]:
                assert [budget["used"] for budget in shown["budgets"]] == [LARGE]
            else:
                (evidence,) = shown["rules"][0]["conditions"][-1]["evidence"]
                assert (evidence["total"], len(evidence["events"])) == (LARGE, 10)
            work = f"`{command[0]}` on {name} of {LARGE:,}"
            yield Result(f"{work}, against the start of serve", *times, "s", at_most=3)
            yield Result(f"{work}: its peak memory, against serve's", peak_megabytes(line), serving, "MB", at_most=2)
