"""Clients that keep a `serve` busy, and what must hold of its log afterwards, whatever has happened to it.

FAULT_ROUNDS multiplies the length of these tests, and FAULT_SEED picks other moments and inputs.
"""

import json
import os
import random
import socket
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from enforcer import Client, OutcomeError
from ingest.event import POLICY_CAUSES
from ingest.log.reader import history
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.support import eventually, post, replayed
from traces.histories import histories
from traces.verify import verify

ROUNDS, SEED = int(os.environ.get("FAULT_ROUNDS", "1")), int(os.environ.get("FAULT_SEED", "0"))

_ALLOWED = 'count_within({}, Box::Action::"http:request"::request{{{}, verdict: "allow"}}) >= 3'
POLICY = (
    PERMIT_ALL
    + forbid("ever", "http:request", temporal=_ALLOWED.format("300d", "input.path: context.input.path"))
    + forbid("pace", "http:request", temporal=_ALLOWED.format("1s", "input.port: context.input.port"))
)
"""Three requests for each path ever, and three to each port in a second and the one before it."""
HTTP = "--listen", "127.0.0.1:0"


def line_for(path, port=443):
    return json.dumps({"decide": {"action": "http:request", "input": post(path=path, port=port)}}).encode() + b"\n"


def connected(state, name="serve.sock"):
    link = socket.socket(socket.AF_UNIX)
    link.connect(str(state / name))
    link.settimeout(60)
    return link


def drainer(server):
    """Starting it may first fork a child that ends at once."""

    def found():
        with suppress(psutil.Error):
            return [one for one in psutil.Process(server.process.pid).children() if "ingest.log.drain" in one.cmdline()]

    return eventually(found)[0]


class Load:
    """Threads that ask, and report the outcome of what is allowed. They send an outcome again if it got no answer."""

    def __init__(self, state, clients=3):
        self.state, self._clients, self._done = state, clients, threading.Event()
        self.answers, self.ended, self.unanswered = [], [], Counter()

    def __enter__(self):
        self._done.clear()
        self.unanswered.clear()
        self._pool = ThreadPoolExecutor(self._clients)
        self._running = [self._pool.submit(self._work, random.Random(f"{SEED} {n}")) for n in range(self._clients)]
        return self

    def __exit__(self, *exception):
        self._done.set()
        for running in self._running:
            running.result()
        self._pool.shutdown()

    def _work(self, chance):
        unreported = deque()
        with Client(self.state, timeout=60) as client:
            while not self._done.wait(chance.random() / 100):
                path = f"/{len(self.answers) // 10 - chance.choice((0, 1, chance.randrange(1000)))}"
                answer = client.decide("http:request", post(path=path, port=chance.randrange(1, 20)))
                if not answer.request_id:
                    assert not answer
                    self.unanswered[answer.reason] += 1
                    continue
                self.answers.append(answer)
                unreported.extend([answer.request_id] * answer.allowed)
                if unreported and self._report(client, unreported[-1]):
                    self.ended.append(unreported.pop())

    def _report(self, client, request_id):
        try:
            client.outcome(request_id, {"status": 200})
        except OutcomeError as error:
            assert error.status == 503 or "already has an outcome" in str(error), error
            return error.status == 409
        return True

    def goes_on(self, count=20):
        wanted = len(self.answers) + count
        eventually(lambda: len(self.answers) >= wanted or any(running.done() for running in self._running))

    def audit(self):
        assert {answer.verdict for answer in self.answers} == {"allow", "deny"}
        audit(self.state, [(answer.request_id, answer.verdict) for answer in self.answers], self.ended)


def audit(state, answers=(), ended=()):
    """Nothing answered is lost or doubled, no budget of `POLICY` is overspent, and a replay agrees."""
    query = """SELECT seq, time_ns, kind, request_id, verdict, input ->> 'path', input ->> 'port' FROM log
        ORDER BY seq"""
    with history(state) as connection:
        rows = connection.execute(query).fetchall()
        why = connection.execute("SELECT rules, cause FROM log WHERE verdict IS NOT NULL ORDER BY seq").fetchall()
    assert [row[0] for row in rows] == [*range(1, len(rows) + 1)]
    assert [row[1] for row in rows] == sorted({row[1] for row in rows})
    requests = Counter((id_, verdict) for _, _, kind, id_, verdict, *_ in rows if kind == "request")
    outcomes = Counter(id_ for _, _, kind, id_, *_ in rows if kind in ("response", "error"))
    assert len({*answers}) == len(answers) and all(requests[answer] == 1 for answer in answers)
    assert all(outcomes[id_] == 1 for id_ in ended)
    assert all(count == requests[id_, "allow"] == 1 for id_, count in outcomes.items())
    spent = [(time // 10**9, path, port) for _, time, *_, verdict, path, port in rows if verdict == "allow" and port]
    assert max(Counter(path for _, path, _ in spent).values(), default=0) <= 3
    assert max(Counter((second + on, port) for second, _, port in spent for on in (0, 1)).values(), default=0) <= 3
    verdicts = replayed("--recorded-policy", "--state", state, timeout=120 * ROUNDS)["verdicts"]
    assert len(verdicts) == requests.total() and all(one["verdict"] == one["recorded"] for one in verdicts)
    assert all(one["rules"] == ids for one, (ids, cause) in zip(verdicts, why, strict=True) if cause in POLICY_CAUSES)
    assert verify(histories([state], [], (), print)[0], None, print).startswith(f"{len(rows)}:")
