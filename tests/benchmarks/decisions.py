"""Decisions in this process."""

import gc
import itertools
import random
import time
import tracemalloc

import cedarpy

from compiler import Sources, compile_policy
from compiler.diagnostics import Source
from enforcer import Engine
from ingest.event import SECOND
from ingest.requests import EventBuilder, Outcome, Request
from rules.monitor import Monitor
from tests.benchmarks.measure import Result, in_turn, seconds
from tests.helpers.support import post, read
from tests.helpers.workloads import STATELESS, pattern, requests, rule

SCOPE = {"principal": {"type": "Box::Agent", "id": "self"}, "resource": {"type": "Box::Resource", "id": "unused"}}


def checked(policy, schema=None):
    result = compile_policy(Sources(Source("policy", policy), schema and Source("schema", schema)))
    assert not result.errors, result.errors[0].render()
    return result.program


def observe(monitor, events):
    decide, commit, verdicts = monitor.decide, monitor.commit, []
    for event in events:
        verdict = decide(event).verdict if event.kind == "request" else None
        commit(event, verdict)
        verdicts.append(verdict)
    return verdicts


def cedar_request(action, inputs):
    if "operation" in inputs:
        inputs = inputs | {
            "operation": {"__entity": {"type": f"Box::Fs{action[3:].title()}Operation", "id": inputs["operation"]}}
        }
    return SCOPE | {"action": {"type": "Box::Action", "id": action}, "context": {"input": inputs}}


def stateless(folder):
    asked = list(itertools.islice(requests(), 10_000))
    engine, program = Engine(STATELESS), checked(STATELESS)
    monitor, builder = Monitor(program), EventBuilder(program.schema)
    events = [builder.request(Request(*pair), 0, "r", []) for pair in asked]
    policies, entities = cedarpy.PolicySet.from_str(STATELESS), cedarpy.Entities.from_json_str("[]")
    theirs = [cedar_request(*pair) for pair in asked]
    runs = (
        lambda: [engine.decide(action, inputs).allowed for action, inputs in asked],
        lambda: [verdict == "allow" for verdict in observe(monitor, events)],
        lambda: [cedarpy.is_authorized(request, policies, entities).allowed for request in theirs],
    )
    assert runs[0]() == runs[1]() == runs[2]() and set(runs[0]()) == {True, False}
    api, typed, cedar = in_turn(7, *(lambda run=run: seconds(run) / len(asked) * 1e6 for run in runs))
    yield Result("20 stateless rules, `Engine.decide` on a dict, against cedarpy", api, cedar, "us", faster=10)
    yield Result("20 stateless rules, the monitor on a typed event, against cedarpy", typed, cedar, "us", faster=10)


WINDOW = 1000
_SAME_HOST = "input.host: context.input.host"


def _post(fields="", kind="request"):
    return pattern("http:request", kind, fields)


_FAILED = _post(f"{_SAME_HOST}, output.status: 500", "response")
# $ stands for the window, and # for the number of requests in it.
FORMULAS = {
    "keyed formerly": f"formerly within $ {_FAILED}",
    "count": f"count_within($, {_post()}) > #",
    "sum": f"sum_within(n, $, {_post('input.body_bytes: n')}) > #0",
    "distinct count": f"count_distinct_within(p, $, {_post('input.path: p')}) > #",
    "!A since B": f"!{_FAILED} since within $ {_FAILED.replace('500', '200')}",
    "positive since": f"{_post('input.port: 443')} since within $ {_post('output.status: 200', 'response')}",
    "previous": f"previous within $ {_post(_SAME_HOST, 'response')}",
    "like in a pattern": "formerly within $ " + _post(_SAME_HOST + ', input.path like "*/item/*7"', "response"),
    "count per context value": f"count_within($, {_post(_SAME_HOST)}) > #/100",
    "request joined to response": (
        f"exists (id: String). formerly within $ {_post(f'{_SAME_HOST}, requestId: id')}"
        f" && formerly within $ {_post('requestId: id, output.status: 500', 'response')}"
    ),
    "requests with no response, counted": (
        f"(count for (id: String). where formerly within $ {_post(f'{_SAME_HOST}, requestId: id')}"
        f" && !formerly within $ {_post('requestId: id', 'response')}) > 1"
    ),
}


def _windowed(formula, size):
    formula = formula.replace("$", f"{WINDOW}s").replace("#/100", str(size // 200)).replace("#", str(size // 2))
    return checked("permit();" + rule("forbid", "http:request", f"temporal {{ {formula} }}"))


def traffic(schema, size, drift=0):
    """Requests to 100 hosts and their responses, at the rate that keeps `size` events in the window.

    With `drift`, the hosts keep giving way to new ones.
    """
    builder, rng, step = EventBuilder(schema), random.Random(0), WINDOW * SECOND // size
    for number in itertools.count(0, 2):
        host = rng.randrange(100)
        inputs = post(f"host{host + number * drift}.example", path=f"/item/{number // 2}", body_bytes=rng.randrange(21))
        request = builder.request(Request("http:request", inputs), number * step, f"r{number}", [])
        yield request
        status = 500 if host < 50 and rng.random() < 0.2 else 200
        yield builder.outcome(request, Outcome("", {"status": status}), (number + 1) * step, [])


def flat(folder):
    schema, batch, rounds = checked("").schema, 10_000, 7
    monitors, later = {}, {}
    for name, formula in FORMULAS.items():
        sample = list(itertools.islice(traffic(schema, 100), 300))
        assert observe(Monitor(_windowed(formula, 100)), sample) == observe(
            Monitor(_windowed(formula, 100), "pydatalog"), sample
        )
        monitors[name] = {size: Monitor(_windowed(formula, size)) for size in (1000, 1_000_000)}
    for size in (1000, 1_000_000):
        events = traffic(schema, size)
        for count in (size // 100,) * 101:
            chunk = list(itertools.islice(events, count))
            for by_size in monitors.values():
                for event in chunk:
                    by_size[size].commit(event, "allow" if event.kind == "request" else None)
        later[size] = [list(itertools.islice(events, batch)) for _ in range(rounds)]
    for name, by_size in monitors.items():
        batches = {size: iter(later[size]) for size in by_size}

        def cost(size, by_size=by_size, batches=batches):
            return seconds(lambda: observe(by_size[size], next(batches[size]))) / (batch / 2) * 1e6

        large, small = in_turn(rounds, lambda: cost(1_000_000), lambda: cost(1000))
        yield Result(f"1,000,000 events in the window against 1,000: {name}", large, small, "us", at_most=1.5)


_SAME_PORT = _post("input.port: context.input.port")
_SIZED = _post("input.body_bytes: n")
SCANS = {
    "an order against the request": f"exists (n: Long). formerly within $ ({_SIZED} && n > context.input.port)",
    "a count inside a formerly": f"formerly within $ ({_post('', 'response')} && count_within($, {_SAME_PORT}) < 0)",
}


def scans(folder):
    for name, formula in SCANS.items():
        costs = []
        for size in (10_000, 1000):
            monitor, events = Monitor(_windowed(formula, size)), traffic(checked("").schema, size)
            for event in itertools.islice(events, 2 * size):
                monitor.commit(event, None)
            costs.append(
                lambda m=monitor, e=events: seconds(lambda: observe(m, list(itertools.islice(e, 20)))) / 10 * 1e3
            )
        yield Result(
            f"a scan, 10,000 events in the window against 1,000: {name}", *in_turn(3, *costs), "ms", at_most=15
        )


_ANSWERED = _post("", "response")
# In these, no key narrows the window and nothing is found early, so pyDatalog must go through all of it.
WHOLE_WINDOW = {
    "a budget with one key": "count_within($, " + _post('input.port: context.input.port, verdict: "allow"') + ") > #",
    "a formerly that is false": "formerly within $ " + _post('input.path like "*.key"'),
    "a previous inside a formerly": f"formerly within $ ({_ANSWERED} && previous within $ {_post('input.port: 80')})",
    "a since from each event, counted": (
        f"(count for (t: Timepoint). where (!{_post('input.port: 80')} && !{_post('input.port: 81')})"
        f" since within $ ({_post()} && tp(t))) < 0"
    ),
    "every request joined to its response": (
        f"(count for (id: String). where formerly within $ {_post('requestId: id')}"
        f" && formerly within $ {_post('requestId: id', 'response')}) < 0"
    ),
}


def _cpu_ms(work):
    """A short piece of work escapes other processes more often than a long one does, which would skew wall times."""
    started = time.process_time()
    work()
    return (time.process_time() - started) * 1e3


def _decision_costs(program, size, engine="pydatalog", earlier=None):
    """Measures, in ms, of the first decision on a window of `size` events, and of a later decision and its commits.

    A small window gets more decisions, so that its best round cannot be one that no garbage collection fell in.
    """
    events, decisions = traffic(program.schema, size), 5000 // size
    history, (request, _) = list(itertools.islice(events, earlier or size)), itertools.islice(events, 2)

    def loaded():
        monitor = Monitor(program, engine)
        for event in history:
            monitor.commit(event, "allow" if event.kind == "request" else None)
        gc.collect()
        return monitor

    def first():
        monitor = loaded()
        return _cpu_ms(lambda: monitor.decide(request))

    def later():
        batch = list(itertools.islice(events, 2 * decisions))
        return _cpu_ms(lambda: observe(running, batch)) / decisions

    running = loaded()
    return first, later


def pydatalog(folder):
    for name, formula in (FORMULAS | SCANS | WHOLE_WINDOW).items():
        large, small = (_decision_costs(_windowed(formula, size), size) for size in (1000, 100))
        for which, *costs in zip(("first", "later"), large, small, strict=True):
            work = f"pyDatalog, {which} decision, 1,000 against 100: {name}"
            yield Result(work, *in_turn(4, *costs), "ms", at_most=15)
    budget = _windowed(WHOLE_WINDOW["a budget with one key"], 1000)
    both = (_decision_costs(budget, 1000, engine)[1] for engine in ("pydatalog", "incremental"))
    yield Result("pyDatalog against the default evaluator, a budget with 1,000 events", *in_turn(5, *both), "ms")
    # The other rule makes it keep the events that have left the count's window.
    counted = FORMULAS["count"].replace("$", f"{WINDOW}s").replace("#", "50")
    taint = "formerly within 30d " + pattern("fs:read", "response")
    program = checked("".join(rule("forbid", "http:request", f"temporal {{ {one} }}") for one in (counted, taint)))
    costs = (_decision_costs(program, 100, earlier=earlier)[1] for earlier in (10_000, 100))
    work = "pyDatalog, a count of the last 100 events, after 10,000 against after 100"
    yield Result(work, *in_turn(5, *costs), "ms", at_most=1.5)


def silent_keys(folder):
    formulas = "".join(rule("forbid", "http:request", f"temporal {{ {formula} }}") for formula in FORMULAS.values())
    program = checked(formulas.replace("$", f"{WINDOW}s").replace("#/100", "5").replace("#", "500"))
    monitor, events, held = Monitor(program), traffic(program.schema, 1000, drift=1), []
    tracemalloc.start()
    for count in (5000, 45_000):
        for event in itertools.islice(events, count):
            monitor.commit(event, None)
        held.append(tracemalloc.get_traced_memory()[1] / 2**20)
    tracemalloc.stop()
    yield Result("peak memory with ever new keys, 50 windows against 5", *reversed(held), "MB", at_most=1.2)


def _by_action(count):
    names = ", ".join(f"a{n}" for n in range(count))
    schema = (
        f"entity E; action {names} appliesTo {{ principal: E, resource: E, context: {{ input: {{ size: Long }} }} }};"
    )
    policy = "".join(f'permit (action == Action::"a{n}") when {{ context.input.size > 0 }};' for n in range(count))
    return policy, schema, lambda n: (f"a{n % count}", {"size": int(n < count)})


def _by_input(action, condition, inputs):
    return lambda count: (
        "".join(rule("permit", action, condition.replace("#", str(n))) for n in range(count)),
        None,
        lambda n: (action, inputs(n)),
    )


_HOST = 'context.input.method == "POST" && context.input.host == "host#.example"'
_OWN_BUDGET = _post('input.host: "host#.example", verdict: "allow"')
MANY = {
    "actions": _by_action,
    "hosts": _by_input("http:request", _HOST, lambda n: post(f"host{n}.example")),
    "path prefixes": _by_input(
        "fs:read", 'context.input.path like "~/src/p#/*"', lambda n: read(f"~/src/p{n}/lib/a.py")
    ),
    "path infixes": _by_input("fs:read", 'context.input.path like "*/p#/*"', lambda n: read(f"~/src/p{n}/lib/a.py")),
    "hosts with budgets": _by_input(
        "http:request",
        f"{_HOST} && temporal {{ count_within(1s, {_OWN_BUDGET}) < 1000 }}",
        lambda n: post(f"host{n}.example"),
    ),
}


def many_rules(folder):
    for name, make in MANY.items():
        runs, loads = [], []
        for count in (1000, 10):
            policy, schema, request = make(count)
            program, rng = checked(policy, schema), random.Random(0)
            numbers, builder = [rng.randrange(count * 11 // 10) for _ in range(5000)], EventBuilder(program.schema)
            events = [builder.request(Request(*request(n)), 0, "r", []) for n in numbers]
            monitor, clock = Monitor(program), itertools.count(0, SECOND // 50)

            def run(monitor=monitor, events=events, clock=clock):
                for event in events:
                    event.time = next(clock)
                return seconds(lambda: observe(monitor, events)) / len(events) * 1e6

            assert observe(monitor, events) == ["allow" if n < count else "deny" for n in numbers]
            runs.append(run)
        yield Result(f"a decision, 1,000 rules against 10: {name}", *in_turn(7, *runs), "us", at_most=5)
        for count in (1000, 100):
            policy, schema, request = make(count)
            first = request(0)
            loads.append(
                lambda p=policy, s=schema, r=first, n=count: (
                    seconds(lambda: Engine(p, policy_schema=s).decide(*r)) / n * 1e3
                )
            )
        yield Result(f"loading, per rule, 1,000 rules against 100: {name}", *in_turn(2, *loads), "ms", at_most=1.5)
