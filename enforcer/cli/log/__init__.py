"""`enforcer log`."""

import click

from enforcer.cli import options


@click.command("log")
@options.states
@options.selection
@click.option("--action", multiple=True, metavar="PATTERN", help="Only this action, such as 'fs:*'. Repeatable.")
@click.option("--target", multiple=True, metavar="PATTERN", help="Only this path, host or tool. Repeatable.")
@click.option("--channel", multiple=True, metavar="NAME", help="Only this channel. Repeatable.")
@click.option("--verdict", multiple=True, type=click.Choice(["allow", "deny"]), help="Only requests with this verdict.")
@click.option("--cause", multiple=True, metavar="NAME", help="Only this cause, such as observed or held. Repeatable.")
@click.option(
    "--lines", "-n", type=click.IntRange(0, 10**12), help="Only the last so many.  [default: 20 with --follow]"
)
@click.option("--follow", "-f", is_flag=True, help="Go on printing events as they come.")
@options.output_format("text", "json")
def command(
    states: tuple[str, ...],
    config: str | None,
    only: tuple[str, ...],
    sessions: tuple[str, ...],
    since: str | None,
    until: str | None,
    lines: int | None,
    follow: bool,
    format_: str,
    **filters: tuple[str, ...],
) -> None:
    """Print events, one to a line."""
    from enforcer.cli.history import Selection, one_history, places_of
    from enforcer.cli.log.events import condition, print_events

    where, parameters = condition(Selection.of(sessions, since, until), filters)
    history = one_history(places_of(states, config), only)
    limit = 20 if lines is None and follow else lines
    print_events(history, where, parameters, limit, follow=follow, as_json=format_ == "json")
