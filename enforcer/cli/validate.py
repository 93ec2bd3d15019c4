"""`enforcer validate`: Dogwood's name for `check`."""

import click

from enforcer.cli.check import command as check

command = click.Command("validate", callback=check.callback, params=check.params, help=check.help, hidden=True)
