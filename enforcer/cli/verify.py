"""`enforcer verify`."""

import os

import click

from enforcer.cli import options


@click.command("verify")
@options.states
@options.source
@click.option("--head", metavar="N:HASH", help="What an earlier `verify` printed, or a file with that in it.")
def command(states: tuple[str, ...], config: str | None, only: tuple[str, ...], head: str | None) -> None:
    """Check the hash chain, and print its head.

    Keep the head where the log's owner cannot change it. With --head, the log must then start with the same events.
    """
    from pathlib import Path

    from enforcer.cli.history import one_history, places_of, stored_histories
    from enforcer.cli.stderr import note
    from ingest.log.state import LIVE
    from ingest.text import read_text
    from traces.verify import parse_head, verify

    kept = None if head is None else parse_head(read_text(Path(head), head) if os.path.isfile(head) else head)
    places = places_of(states, config)
    with_kept_head = one_history(places, only) if kept else None
    found = stored_histories(places, only)
    heads = [verify(history, kept if history == with_kept_head else None, note) for history in found]
    note(f"{len(found)} chain(s) verified" + (", and the head" if kept else ""))
    if found[0].source == LIVE or len(found) == 1:
        print(heads[0])
