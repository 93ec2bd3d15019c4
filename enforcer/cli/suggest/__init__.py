"""`enforcer suggest`."""

from typing import Any

import click

from enforcer.cli import options


@click.command("suggest")
@options.action_schemas
@options.histories
@options.selection
@click.option("--include-denied", is_flag=True, help="Also permit what was denied at the time.")
def command(include_denied: bool, **named: Any) -> None:
    """Print a least-privilege policy for a recorded history."""
    from enforcer.cli.replay.options import ReplayOptions
    from enforcer.cli.suggest.draft import print_suggestion

    print_suggestion(ReplayOptions(**named), include_denied)
