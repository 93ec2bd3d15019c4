"""When a verdict lapses, if more events must expire first than the windows can put back."""

import pytest

from rules.later import Later
from rules.monitor import Monitor
from tests.helpers.support import events_of, line, program_of


@pytest.mark.parametrize("total", ["count_within(1h, Read{})", "count_distinct_within(p, 1h, Read{input.path: p})"])
@pytest.mark.parametrize(("bound", "seconds"), [(60, 3601 - 500), (25, 3611 - 500), (1, 3901 - 500), (0, None)])
def test_a_budget_lapses_with_the_burst_that_takes_it_under_its_bound(monkeypatch, total, bound, seconds):
    monkeypatch.setattr("rules.incremental.stores._MAX_UNDONE", 5)
    monitor = Monitor(program_of(f"permit (); forbid () when temporal {{ {total} >= {bound} }};"))
    reads = (line(at, "Read", f'path: "{at}-{number}", size: 1') for at in (0, 10, 300) for number in range(20))
    *history, request = events_of([*reads, line(500, "Push")])
    for event in history:
        monitor.commit(event, "allow")
    decision, later = monitor.decide(request), Later(monitor)
    assert later.seconds_until_changed(request, decision) is None
    assert later.advance_until_changed(request, decision) == seconds
