"""Commands for an analyst."""

import sys

import click

from enforcer.cli import options


@click.command()
@click.argument("query")
@options.state
@options.output_format("table", "csv", "json", "parquet")
def sql(query: str, state: str | None, config: str | None, format_: str) -> None:
    """Query the log, also while `serve` runs.

    The views are events, decisions, files, commands, connections, requests, tool_calls and sessions. QUERY is DuckDB's
    SQL, or - for standard input.
    """
    from enforcer.config.locating import locate
    from traces.sql import run_query
    from traces.tables import WRITERS

    if format_ == "parquet" and sys.stdout.isatty():
        raise click.UsageError("Parquet is binary, so send it to a file: add `> result.parquet`")
    if query == "-":
        query = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    with run_query(locate(state, config)[0], query, lambda message: click.echo(message, err=True)) as result:
        WRITERS[format_](result, sys.stdout.buffer)
