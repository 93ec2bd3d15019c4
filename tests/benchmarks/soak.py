"""One `serve` under twenty minutes of mixed load: what it holds late, against early. SOAK_MINUTES says how long."""

import itertools
import json
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil

from enforcer import Client
from tests.benchmarks.measure import Result
from tests.helpers.admin import answer, waiting
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.hosts import TOKEN, Host, say, start_proxy
from tests.helpers.load import drainer
from tests.helpers.support import Server, post, read, replayed, run, sql

_POSTS = 'count_within({}s, Box::Action::"http:request"::request{{input.host: "{}", verdict: "allow"}}) >= {}'
_SAME_FILE = 'formerly within 30s Box::Action::"fs:read"::response{input.path: context.input.path}'
_TABLES = '[protect.p]\nfrom = ["{}"]\ndetect = ["phone"]\nfields.PATIENT = "$.name"\nresolve.PHONE = ["{}"]\n'
_PEOPLE = 200


def _policy(budget):
    def to(host):
        return f'context.input.host == "{host}"'

    rules = forbid("budget", "http:request", to("slack.com"), _POSTS.format(10, "slack.com", budget))
    rules += "@ask " + forbid("person", "http:request", to("ask.example"))
    rules += '@delay("5s") ' + forbid("pace", "http:request", to("slow.example"), _POSTS.format(1, "slow.example", 1))
    return PERMIT_ALL + rules + forbid("again", "fs:read", temporal=_SAME_FILE)


def _person(handler):
    who = int(handler.path[1:])
    record = {"name": "Patient " + "".join(chr(97 + int(digit)) for digit in f"{who:04}")}
    say(handler, json.dumps(record | {"phone": f"+1 415 555 {who:04}"}).encode(), Content_Type="application/json")


def _loads(gateway, source, sink, other):
    """Each kind of work, by how many times a second it is done."""
    server, client = gateway.server, gateway.server.client()

    def files(turn):
        decision = client.decide("fs:read", read(f"~/{turn}"), session=f"s{turn // 100}")
        client.outcome(decision.request_id, {"result": "completed"})

    def posts(_):
        with Client(url=server.url, token=TOKEN, timeout=60) as fresh:
            assert fresh.decide("http:request", post()).request_id

    def tools(turn):
        client.tool_outcome(client.decide_tool("search", {"query": str(turn)}).request_id, "found")

    def fetches(_):
        assert gateway.fetch(other).status == 200

    def protected(turn):
        body = gateway.fetch(source, f"/{turn % _PEOPLE}").body
        assert b"555" not in body and gateway.fetch(sink, "/", "POST", body, Content_Type="application/json").body
        assert b"555" in sink.seen[-1].body

    def asks(_):
        with ThreadPoolExecutor(1) as pool, server.client() as own:
            asked = pool.submit(own.decide, "http:request", post("ask.example"))
            while not asked.done():
                for request in waiting(server.state):
                    if request.waits_for == "person":
                        with suppress(ValueError):  # A reload has given it a new number.
                            answer(server.state, request, yes=time.time_ns() % 3 > 0)
                time.sleep(0.1)

    def delays(_):
        with server.client() as own:
            assert own.decide("http:request", post("slow.example")).request_id

    def reloads(turn):
        server.policy.write_text(_policy(20 + turn % 5))
        server.process.send_signal(signal.SIGHUP)

    return {files: 60, posts: 10, tools: 10, fetches: 3, protected: 2, asks: 1, delays: 1, reloads: 0.1}


def _repeat(work, rate, until):
    due = time.monotonic()
    for turn in itertools.takewhile(lambda _: time.monotonic() < until, itertools.count()):
        work(turn)
        time.sleep(max(0, (due := due + 1 / rate) - time.monotonic()))


def _sample(process, drain, state):
    journal = 0
    for path in state.glob("journal.*"):
        with suppress(FileNotFoundError):
            journal += path.stat().st_size
    memory = (one.memory_info().rss / 2**20 for one in (process, drain))
    return *memory, process.num_fds(), process.num_threads(), journal / 2**20


def soak(folder):
    minutes, samples = float(os.environ.get("SOAK_MINUTES", "20")), []
    (folder := folder / "soak").mkdir()

    def serve(policy, *arguments, **options):
        (folder / "policy.dw").write_text(policy)
        return Server(folder / "policy.dw", folder / "state", *arguments, **options).ready()

    with ExitStack() as stack:
        source, sink, _ = sites = Host(_person), Host(), Host()
        for site in sites:
            stack.callback(site.close)
        tables = _TABLES.format(source.authority, sink.authority)
        gateway = start_proxy(serve, folder, _policy(20), tables, "--listen", "127.0.0.1:0")
        stack.callback((server := gateway.server).stop)
        process, until = psutil.Process(server.process.pid), time.monotonic() + minutes * 60
        drain = drainer(server)
        loads = _loads(gateway, *sites) | {lambda _: samples.append(_sample(process, drain, server.state)): 1}
        with ThreadPoolExecutor(len(loads)) as pool:
            for running in [pool.submit(_repeat, work, rate, until) for work, rate in loads.items()]:
                running.result()
    assert "internal error" not in server.said and "not reloaded" not in server.said, server.said
    run("verify", "--state", server.state)
    verdicts = replayed("--recorded-policy", "--state", server.state, timeout=600)["verdicts"]
    assert all(one["verdict"] == one["recorded"] for one in verdicts)
    events = sql(server.state, "SELECT count(*) AS n FROM events")[0]["n"]
    # What `serve` remembers of recent requests has filled up by the end of the first quarter.
    early, late = (zip(*samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4], strict=True) for n in (1, 3))
    measures = (
        (f"Memory after {minutes:g} minutes and {events:,} events, last quarter against second", max, "MB", 1.1),
        ("Likewise the memory of the process that drains", max, "MB", 1.25),
        ("Likewise descriptors", statistics.median, "", 1.1),
        ("Likewise threads", statistics.median, "", 1.1),
        ("Likewise the journal at its largest", max, "MB", 1.25),
    )
    for (work, summary, unit, limit), first, last in zip(measures, early, late, strict=True):
        yield Result(work, summary(last), summary(first), unit, at_most=limit)
