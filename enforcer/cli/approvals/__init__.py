"""`enforcer approvals`. A *waiting request* is one that a rule holds until a person answers, or until it lapses."""

import sys

import click

from enforcer.cli import admin, options


@click.command("approvals")
@options.state
@admin.by
@click.option("--list", "only_lists", is_flag=True, help="Only print them, as when this is not in a terminal.")
@options.output_format("human", "json")
def command(state: str | None, config: str | None, by: str | None, only_lists: bool, format_: str) -> None:
    """Show each waiting request, and take a yes or a no."""
    from enforcer.cli.approvals.prompt import attend, print_waiting
    from enforcer.config.location import locate
    from enforcer.ipc.admin_client import user_name

    directory = locate(state, config)[0]
    if format_ == "human" and not only_lists and sys.stdin.isatty() and sys.stdout.isatty():
        attend(directory, by or user_name())
    else:
        print_waiting(directory, as_json=format_ == "json")
