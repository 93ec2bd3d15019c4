"""Policy versions in the log, and monitors that are brought up to date from it."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from compiler import Sources
from compiler.diagnostics import Source
from ingest.log.row import CONTROL, Row, json_text
from rules.monitor import Monitor
from rules.needs import needs

POLICY_LOADED = "policy:load"


def _texts(sources: Sources) -> dict[str, str]:
    """With the defaults written out, since a later version of enforcer may have other ones."""
    return {name: source.text for name, source in msgspec.structs.asdict(sources.with_defaults()).items() if source}


def digest(sources: Sources) -> str:
    return hashlib.sha256(json_text(_texts(sources)).encode()).hexdigest()


def control_row(sources: Sources, time: int) -> Row:
    row = Row(0, time, None, "api", CONTROL, POLICY_LOADED, "control", policy=digest(sources))
    row.target, row.input = sources.policy.name, json_text(_texts(sources))
    return row


def logged_versions(state: Path) -> tuple[list[tuple[int, str, Sources]], int]:
    """Each policy that was loaded, with its sequence number and its hash; and the last sequence number."""
    from ingest.log.reader import history, last_seq

    with history(state) as connection:
        query = "SELECT seq, policy, input FROM log WHERE action_type = ? AND action = ? ORDER BY seq"
        loads, last = connection.execute(query, [CONTROL, POLICY_LOADED]).fetchall(), last_seq(connection)
    versions = []
    for seq, policy, texts in loads:
        named = {part: Source(f"the {part} of event {seq}", text) for part, text in msgspec.json.decode(texts).items()}
        versions.append((seq, policy, Sources(**named)))
    return versions, last


def rebuild(
    monitor: Monitor, state: Path, last: int, patience: float, waiting: Callable[[str], None] | None = None
) -> None:
    """Give a new monitor the events up to number `last`, with their recorded verdicts."""
    from ingest.log.reader import history
    from ingest.log.select import needed_events

    if wanted := needs(monitor.program):
        with history(state, patience, waiting) as connection:
            for event in needed_events(connection, wanted, last):
                monitor.commit(event, event.recorded.verdict if event.recorded else None)
