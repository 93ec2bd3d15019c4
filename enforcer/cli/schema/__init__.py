"""`enforcer schema`. A tool's schema comes from a *manifest* (a saved list of tools), from a log, or by *discovery*:
asking the MCP servers of a config.
"""

import click


@click.command("schema")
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
def command(config: str | None, manifests: tuple[str, ...], state: str | None, output_dir: str | None) -> None:
    """Write the schemas, with each tool's own, for offline checks.

    With no --output-dir, the action schema is printed. `policy generate-schema` is another name for this command.
    """
    from enforcer.cli.schema.tools import write_schemas

    write_schemas(config, manifests, state, output_dir)
