"""Commands that connect tools to a policy: MCP servers, and harnesses' hooks."""

import os
from collections.abc import Callable
from typing import Any

import click

from enforcer.cli import options

_HARNESSES = ("claude-code", "codex")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--name", required=True, help="The server's name in rules.")
@click.option("--policy", metavar="FILE", help="Start `serve` with this policy if none is running.")
@options.schemas
@options.state
@options.observe
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 10**9),
    default=30,
    show_default=True,
    help="How long a request may go with no reply and no progress.",
)
@click.argument("server", nargs=-1, required=True, type=click.UNPROCESSED, metavar="[--] SERVER...")
def mcp(
    name: str, state: str | None, config: str | None, observe: bool, timeout: int, server: tuple[str, ...], **files: Any
) -> None:
    """Run a stdio MCP server, and decide each call to it.

    Give this command to any MCP client, in the place of the server's own. There is no sandbox.
    """
    from enforcer.cli.mcp.wrapper import wrap

    named = {part: file for part, file in files.items() if file is not None}
    if "-" in named.values():
        raise click.UsageError("standard input is the client's, so no file can be read from it")
    raise click.exceptions.Exit(wrap(name, server, timeout, state, config, named, observe))


@click.command()
@click.option("--config", metavar="FILE", help="Ask each MCP server of this box.toml, with no sandbox.")
@click.option(
    "--manifest",
    "manifests",
    metavar="[SERVER=]FILE",
    multiple=True,
    help="A list of tools, as JSON: an MCP server's, or with no name a framework's. Repeatable.",
)
@click.option("--state", metavar="DIR", help="Take the schemas that this state directory's log has.")
@click.option("--output-dir", metavar="DIR", help="Write actions.cedarschema and events.dwschema here.")
def schema(config: str | None, manifests: tuple[str, ...], state: str | None, output_dir: str | None) -> None:
    """Write the schemas, with each tool's own, for offline checks.

    With no --output-dir, the action schema is printed. `policy generate-schema` is another name for this command.
    """
    from enforcer.cli.schema.tools import write_schemas

    write_schemas(config, manifests, state, output_dir)


policy = click.Group("policy", hidden=True, help="Strands Box's name for `schema` is `policy generate-schema`.")
policy.add_command(schema, "generate-schema")


@click.group()
def hook() -> None:
    """Decide the tool calls of Claude Code or Codex.

    A hook sees what a tool call says, and not what it does. `enforcer run` sees both.
    """


def _hook_command(harness: str) -> Callable[[str | None, str | None], None]:
    def decide(state: str | None, config: str | None) -> None:
        try:
            from enforcer.config.location import locate
            from enforcer.hooks import client

            status = client.main(harness, str(locate(state, config)[0]), "")
        except BaseException as error:  # Any other status would let the call run.
            click.echo(f"denied because there is no verdict: {error}", err=True)
            status = 2
        raise click.exceptions.Exit(status)

    return decide


for _harness in _HARNESSES:
    _help = f"Decide one payload of {_harness}'s, from standard input.\n\nThe status is 0 to go ahead, and otherwise 2."
    hook.command(_harness, help=_help)(options.state(_hook_command(_harness)))

_settings = click.option("--settings", metavar="FILE", help="The file to edit.  [default: the user's own]")


@hook.command()
@click.argument("harness", type=click.Choice(_HARNESSES))
@options.state
@_settings
def install(harness: str, state: str | None, config: str | None, settings: str | None) -> None:
    """Add the hook to a harness's settings, and try it."""
    from enforcer.config.location import locate
    from enforcer.hooks import installation

    installation.install(harness, installation.settings_file(harness, settings), locate(state, config)[0], os.getcwd())


@hook.command()
@click.argument("harness", type=click.Choice(_HARNESSES))
@_settings
def uninstall(harness: str, settings: str | None) -> None:
    """Take the hook out again."""
    from enforcer.hooks import installation

    installation.uninstall(harness, installation.settings_file(harness, settings))
