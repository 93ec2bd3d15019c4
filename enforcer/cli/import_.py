"""`enforcer import`."""

import click

from enforcer.cli import options


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.state
@options.home
@options.action_schemas
def command(
    files: tuple[str, ...],
    state: str | None,
    config: str | None,
    home: str | None,
    policy_schema: str | None,
    event_schema: str | None,
) -> None:
    """Store transcripts and traces, for `sql` and `replay`.

    A FILE may be a folder. The format is detected: Claude Code, Codex, OpenTelemetry GenAI spans, OpenAI-style
    messages, Box records, Dogwood traces, or enforcer's JSON Lines. Live rules never see an import.
    """
    from compiler import Sources
    from compiler.diagnostics import Source
    from enforcer.base.logging import say
    from enforcer.cli.history import home_of
    from enforcer.config.location import locate
    from enforcer.decision.policy import compiled, read_source, runnable
    from ingest.text import printable_lines
    from traces.importing import import_files

    def show(text: str) -> None:
        print(printable_lines(text), flush=True)

    directory = locate(state, config)[0]
    schemas = Sources(Source("the suggestion", ""), read_source(policy_schema), read_source(event_schema))
    runnable(compiled(schemas))  # A bad schema is reported before any file is read.
    has_failed = import_files(directory, files, schemas, home_of(home), show, lambda text: say(text, prefix=""))
    raise click.exceptions.Exit(2 if has_failed else 0)
