"""Replaying a state directory: under one policy, or under each policy that was in force."""

from collections.abc import Callable, Iterator
from pathlib import Path

from compiler import Sources
from ingest.event import Event
from ingest.log.reader import PATIENCE_SECONDS, events_between
from ingest.requests import refitted
from ingest.schema import Schema
from rules.monitor import Monitor
from traces.mismatches import CONFORMS
from traces.versions import logged_versions, rebuild


def _schemas(sources: Sources) -> list[str]:
    full = sources.with_defaults()
    return [source.text for source in (full.policy_schema, full.event_schema) if source]


def recorded_events(state: Path, sources: Sources, schema: Schema) -> Iterator[Event]:
    """Every event so far, to be judged under `sources`, whose schema is given."""
    versions, last = logged_versions(state)
    alike = {policy for _, policy, logged in versions if _schemas(logged) == _schemas(sources)}
    events = events_between(state, 1, last, lambda policy: CONFORMS if policy in alike else None)
    if all(policy in alike for _, policy, _ in versions):
        return events
    return (event if event.form else refitted(event, schema) for event in events)


def recorded_reigns(
    state: Path, monitor_for: Callable[[Sources], Monitor]
) -> Iterator[tuple[Monitor, Iterator[Event]]]:
    """For each policy in turn, a monitor as `serve` rebuilt it, and the events that it then got."""
    versions, last = logged_versions(state)
    changes = [
        now for before, now in zip([None, *versions], versions, strict=False) if not before or before[1] != now[1]
    ]
    for (start, _, sources), end in zip(changes, [*(seq for seq, _, _ in changes[1:]), last], strict=False):
        monitor = monitor_for(sources)
        rebuild(monitor, sources, state, start, PATIENCE_SECONDS)
        yield monitor, events_between(state, start, end, lambda _: CONFORMS)
