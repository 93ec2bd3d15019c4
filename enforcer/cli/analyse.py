"""Commands for an analyst."""

import sys
from typing import Any

import click

from enforcer.cli import options

_output = click.option("--output", "-o", metavar="FILE", help="Where to write it.  [default: standard output]")


@click.command()
@click.argument("query", required=False)
@options.states
@options.output_format("table", "csv", "json", "parquet")
def sql(query: str | None, states: tuple[str, ...], config: str | None, format_: str) -> None:
    """Query the logs, also while `serve` runs.

    The views are events, decisions, files, commands, connections, requests, tool_calls, tool_actions, holds,
    protected, sessions and imports. QUERY is DuckDB's SQL, or - for standard input. With none, this is a prompt.
    """
    from enforcer.cli import analysing
    from enforcer.cli.replay.plan import places_of

    if format_ == "parquet" and (sys.stdout.isatty() or query is None):
        raise click.UsageError("Parquet is binary, so send one query's result to a file: add `> result.parquet`")
    raise click.exceptions.Exit(analysing.sql(query, places_of(states, config), format_))


@click.command()
@options.states
@options.selection
@click.option("--action", multiple=True, metavar="PATTERN", help="Only this action, such as 'fs:*'. Repeatable.")
@click.option("--target", multiple=True, metavar="PATTERN", help="Only this path, host or tool. Repeatable.")
@click.option("--channel", multiple=True, metavar="NAME", help="Only this channel. Repeatable.")
@click.option("--verdict", multiple=True, type=click.Choice(["allow", "deny"]), help="Only requests with this verdict.")
@click.option("--cause", multiple=True, metavar="NAME", help="Only this cause, such as observed or held. Repeatable.")
@click.option(
    "--lines", "-n", type=click.IntRange(0, 10**12), help="Only the last so many.  [default: 20 with --follow]"
)
@click.option("--follow", "-f", is_flag=True, help="Go on printing events as they come.")
@options.output_format("text", "json")
def log(lines: int | None, follow: bool, **named: Any) -> None:
    """Print events, one to a line."""
    from enforcer.cli import analysing
    from enforcer.cli.replay.options import ReplayOptions

    filters = {column: named.pop(column) for column in ("action", "target", "channel", "verdict", "cause")}
    analysing.log(ReplayOptions(**named), filters, 20 if lines is None and follow else lines, follow)


@click.command()
@options.states
@options.selection
@click.option(
    "--format",
    "format_",
    type=click.Choice(["jsonl", "parquet", "dogwood", "otlp"]),
    help="[default: parquet or dogwood for a file named *.parquet or *.log, and else jsonl]",
)
@_output
def export(format_: str | None, output: str | None, **named: Any) -> None:
    """Write the log in another format."""
    from enforcer.cli import analysing
    from enforcer.cli.replay.options import ReplayOptions

    analysing.export(ReplayOptions(**named), format_, output)


@click.command()
@options.states
@options.source
@click.option("--head", metavar="N:HASH", help="What an earlier `verify` printed, or a file with that in it.")
def verify(head: str | None, **named: Any) -> None:
    """Check the hash chain, and print its head.

    Keep the head where the log's owner cannot change it. With --head, the log must then start with the same events.
    """
    from enforcer.cli import analysing
    from enforcer.cli.replay.options import ReplayOptions

    analysing.verify(ReplayOptions(**named), head)


@click.command()
@options.states
@options.selection
@click.option("--policy", metavar="FILE", help="Also show what this policy would change.")
@options.schemas
@click.option(
    "--against", metavar="recorded|FILE", default="recorded", show_default=True, help="What it is compared with."
)
@_output
def report(output: str | None, **named: Any) -> None:
    """Write one HTML page about a history."""
    from enforcer.cli import analysing
    from enforcer.cli.replay.options import ReplayOptions

    analysing.report(ReplayOptions(**named), output)
