"""`enforcer verify`: each hash follows from the one before, and the chain passes through a head kept elsewhere."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from ingest.errors import InputError, StateError
from ingest.log.pruning import Cut, cuts, digest_of
from ingest.log.reader import PAGE, last_seq
from ingest.log.row import COLUMNS, CONTROL, GENESIS, chained, pack
from ingest.log.store import COPIES_AGREE, Connection
from ingest.log.streams import in_order
from ingest.times import time_text
from traces.histories import History

Head = tuple[int | None, bytes]


def parse_head(text: str) -> Head:
    if not (found := re.fullmatch(r"(?:([0-9]{1,18}):)?([0-9a-fA-F]{64})", text.strip())):
        raise InputError("a head is a number, `:` and 64 hexadecimal digits, as `enforcer verify` prints it")
    return int(found[1]) if found[1] else None, bytes.fromhex(found[2])


def _cut(connection: Connection) -> Cut | None:
    """The latest that has been carried out: before its first row, there are just the control events that it kept."""
    with suppress(ValueError):
        for cut in reversed(cuts(connection)):
            query = "SELECT seq, hash, action_type FROM log WHERE seq < ? ORDER BY seq LIMIT ?"
            older = connection.execute(query, [cut.first, len(cut.anchors)]).fetchall()
            is_kept = [seq for seq, _, type_ in older if type_ == CONTROL] == sorted(cut.anchors)[:-1]
            if is_kept and len(older) < len(cut.anchors) and digest_of(digest for _, digest, _ in older) == cut.kept:
                return cut
    return None


def verify(history: History, head: Head | None, note: Callable[[str], None]) -> str:
    """Returns the last row's head, or raises `StateError`."""

    cause = "changed, damaged or filtered" if os.path.isfile(history.place) else "changed or damaged"

    def broken(why: str) -> StateError:
        return StateError(f"{history.source} in {history.place} has been {cause}: {why}")

    with history.log() as connection:
        last, ((count,),) = last_seq(connection), connection.execute("SELECT count(*) FROM log").fetchall()
        cut = _cut(connection)
    seq, digest, is_met, met = 0, GENESIS, head is None, 0
    columns = f"{', '.join(COLUMNS)}, {COPIES_AGREE}"
    for first in range(1, last + 1, PAGE):
        with history.log(is_streamed=True) as connection:
            for *row, stored, copies_agree in in_order(connection, columns, first, min(last, first + PAGE - 1)):
                if cut and row[0] > seq + 1 and row[0] in cut.anchors and row[0] <= cut.first:
                    seq, digest = row[0] - 1, bytes.fromhex(cut.anchors[row[0]])
                    is_met = is_met or (row[0] == cut.first and head in ((seq, digest), (None, digest)))
                met += 1
                if row[0] != (seq := seq + 1):
                    raise broken(f"event {seq} is missing" if row[0] > seq else f"event {row[0]} is there twice")
                if (digest := chained(digest, pack(row))) != stored:
                    raise broken(f"event {seq} does not fit the hash chain")
                is_met = is_met or (head in ((seq, digest), (None, digest)) and not (cut and seq < cut.first - 1))
                if not copies_agree:  # The columns that only repeat others are not hashed, and the views show them.
                    raise broken(f"the columns of event {seq} do not agree with its input")
    if count != met:
        raise broken("it has rows that are outside the chain")
    if history.events not in (None, count):
        raise broken(f"it has {count:,} of the {history.events:,} events that were imported")
    if cut:
        note(f"the events before number {cut.first} ({time_text(cut.before)}) have been pruned")
    if head and cut and not is_met and (head[0] or cut.first) < cut.first - 1:
        raise StateError(f"event {head[0]} has been pruned, so that head cannot be checked; give a later one")
    if head and not is_met:
        short = f"it ends at event {last}, before the head" if (head[0] or 0) > last else None
        raise broken(short or "its chain does not pass through the head")
    return f"{last}:{digest.hex()}"
