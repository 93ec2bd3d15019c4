"""`enforcer deny`."""

import click

from enforcer.cli import admin, options


@click.command("deny")
@click.argument("requests", nargs=-1, required=True, metavar="REQUEST...")
@options.state
@admin.by
@admin.note
def command(requests: tuple[str, ...], state: str | None, config: str | None, by: str | None, note: str) -> None:
    """Say no to waiting requests."""
    from enforcer.cli.approvals.answers import answer_each
    from enforcer.ipc.admin_requests import Deny

    raise click.exceptions.Exit(answer_each(Deny, requests, state, config, by, note))
