"""The options of the commands that change what `serve` does, which say who asked for that and why."""

from collections.abc import Callable

import click


def text_of_length(least: int, most: int) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    """A parameter's callback. It also replaces what is not valid Unicode, which could not be sent."""

    def checked(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
        if text is not None and not (least <= len(text.strip()) and len(text) <= most):
            raise click.BadParameter(f"it must have {least} to {most:,} characters")
        return text and text.encode(errors="replace").decode()

    return checked


by = click.option(
    "--by",
    metavar="NAME",
    callback=text_of_length(1, 200),
    help="Who is doing this, for the log.  [default: your user name]",
)
note = click.option(
    "--note",
    default="",
    metavar="TEXT",
    callback=text_of_length(0, 1000),
    help="Why. It is logged, and a denial quotes it.",
)
session = click.argument("session", required=False, callback=text_of_length(1, 4096))
all_sessions = click.option("--all", "every", is_flag=True, help="Every session, and those to come.")


def require_session_or_all(session: str | None, every: bool) -> None:
    if every == (session is not None):
        raise click.UsageError("name a SESSION, as `enforcer status` lists them, or give --all")
