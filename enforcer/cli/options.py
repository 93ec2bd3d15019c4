"""The options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


schemas = _together(
    click.option("--policy-schema", metavar="FILE", help="A Cedar action schema.  [default: the built-in actions]"),
    click.option("--event-schema", metavar="FILE", help="A Dogwood event schema."),
    click.option("--macros", metavar="FILE", help="A macro library, in place of the default one."),
    click.option("--providers", metavar="FILE", help="Declarations of information providers."),
)
state = _together(
    click.option("--state", metavar="DIR", help="The state directory.  [default: this workspace's]"),
    click.option("--config", metavar="FILE", help="A box.toml, whose box_dir is the state directory."),
)
engine = click.option(
    "--engine",
    type=click.Choice(["incremental", "pydatalog"]),
    default="incremental",
    show_default=True,
    help="The evaluator.",
)


def output_format(*names: str) -> Callable[[F], F]:
    return click.option("--format", "format_", type=click.Choice(names), default=names[0], show_default=True)
