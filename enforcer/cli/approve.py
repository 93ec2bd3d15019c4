"""`enforcer approve`."""

import click

from enforcer.cli import admin, options


@click.command("approve")
@click.argument("requests", nargs=-1, required=True, metavar="REQUEST...")
@options.state
@admin.by
@admin.note
def command(requests: tuple[str, ...], state: str | None, config: str | None, by: str | None, note: str) -> None:
    """Say yes to waiting requests.

    The status is 1 if another rule then denies one.
    """
    from enforcer.cli.approvals.answers import answer_each
    from enforcer.ipc.admin_requests import Approve

    raise click.exceptions.Exit(answer_each(Approve, requests, state, config, by, note))
