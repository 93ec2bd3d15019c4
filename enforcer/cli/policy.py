"""`enforcer policy generate-schema`: Strands Box's name for `schema`."""

import click

from enforcer.cli import schema

command = click.Group("policy", hidden=True, help="Strands Box's name for `schema` is `policy generate-schema`.")
command.add_command(schema.command, "generate-schema")
