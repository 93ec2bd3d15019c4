"""The use of budgets, as `status` reads it from a log."""

import time

import pytest

from enforcer.decision.point import DecisionPoint
from enforcer.decision.policy import PolicyFiles, load
from enforcer.server.ledger import JournalLedger
from ingest.event import SECOND
from ingest.log.recorder import Recorder
from ingest.requests import Request
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.support import post
from tests.helpers.workloads import pattern
from traces.standing import standing

NOW = time.time_ns()


def sent(fields):
    return pattern("http:request", "request", fields)


FOR_HOST = f"count_within(1h, {sent('input.host: context.input.host')})"
BUDGETS = {
    "per_host": f"{FOR_HOST} >= 9000",
    "negated": f"!({FOR_HOST} < 9000)",
    "bytes": f"sum_within(n, 1h, {sent('input.body_bytes: n')}) >= 9000",
    "paths": f"count_distinct_within(p, 1h, {sent('input.path: p')}) >= 9000",
    "session": f"count_within(1h, {sent('sessionId: context.sessionId')}) >= 9000",
    "any_host": (
        f"exists (h: String). formerly within 1h {sent('input.host: h')}"
        f" && count_within(1h, {sent('input.host: h')}) >= 9000"
    ),
    "larger": (
        f"count_within(1h, exists (n: Long). {sent('input.body_bytes: n')} && n > context.input.body_bytes) > 9000"
    ),
}


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """One host has 4 requests in the window, and 2 before it. Then 1,100 other hosts have one each."""
    folder = tmp_path_factory.mktemp("standing")
    rules = (forbid(name, "http:request", temporal=formula) for name, formula in BUDGETS.items())
    (folder / "p.dw").write_text(PERMIT_ALL + "".join(rules))
    loaded, recorder = load(PolicyFiles(str(folder / "p.dw")).read(), "incremental", None), Recorder(folder, print)
    ledger = JournalLedger(recorder)
    point = DecisionPoint(loaded.monitor, ledger, 0, 100)
    ledger.policy_loaded(loaded.sources, loaded.monitor.program, NOW - 4000 * SECOND)
    for ago in (3700, 3601, 3600, 900, 800, 700):
        point.decide(Request("http:request", post("quiet", body_bytes=5), session="old"), NOW - ago * SECOND)
    for number in range(1100):
        request = Request("http:request", post(f"host{number}", path=f"/{number % 30}"), session="new")
        assert point.decide(request, NOW - 600 * SECOND + number)
    recorder.close()
    uses = standing(folder, NOW, []).budgets
    return {name: [(use.used, *use.key.values()) for use in uses if use.rule == name] for name in BUDGETS}


@pytest.mark.parametrize("name", ["per_host", "negated"])
def test_the_fullest_keys_are_shown_however_long_ago_they_were_asked(used, name):
    assert used[name] == [(4, '"quiet"'), *((1, f'"host{number}"') for number in (1099, 1098, 1097, 1096))]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bytes", [(1120,)]),
        ("paths", [(31,)]),
        ("session", [(1100, '"new"'), (4, '"old"')]),
        ("any_host", [(4,)]),
        ("larger", [(4, "1"), (0, "5")]),
    ],
)
def test_each_kind_of_budget_has_its_total(used, name, expected):
    assert used[name] == expected
