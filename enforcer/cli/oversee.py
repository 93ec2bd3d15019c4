"""Commands for whoever oversees running agents."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from enforcer.cli import options


def _text(least: int, most: int) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def checked(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
        if text is not None and not (least <= len(text.strip()) and len(text) <= most):
            raise click.BadParameter(f"it must have {least} to {most:,} characters")
        return text and text.encode(errors="replace").decode()

    return checked


_by = click.option(
    "--by", metavar="NAME", callback=_text(1, 200), help="Who is doing this, for the log.  [default: your user name]"
)
_note = click.option(
    "--note", default="", metavar="TEXT", callback=_text(0, 1000), help="Why. It is logged, and a denial quotes it."
)


def _place(state: str | None, config: str | None) -> Path:
    from enforcer.config.location import locate

    return locate(state, config)[0]


def _name(by: str | None) -> str:
    from enforcer.ipc.admin_client import user_name

    return by or user_name()


@click.command()
@options.state
@_by
@click.option("--list", "only_lists", is_flag=True, help="Only print them, as when this is not in a terminal.")
@options.output_format("human", "json")
def approvals(state: str | None, config: str | None, by: str | None, only_lists: bool, format_: str) -> None:
    """Show each waiting request, and take a yes or a no."""
    from enforcer.cli.approvals import prompt

    prompt.approvals(_place(state, config), _name(by), format_, only_lists)


def _answering(name: str, help_: str) -> click.Command:
    @click.command(name, help=help_)
    @click.argument("requests", nargs=-1, required=True, metavar="REQUEST...")
    @options.state
    @_by
    @_note
    def command(requests: tuple[str, ...], state: str | None, config: str | None, by: str | None, note: str) -> None:
        from enforcer.base.failures import reported
        from enforcer.cli.approvals import prompt
        from enforcer.ipc import admin_requests
        from ingest.errors import InputError

        kind, status = admin_requests.Approve if name == "approve" else admin_requests.Deny, 0
        for request in requests:
            try:
                status = max(
                    status,
                    not prompt.answer(
                        _place(state, config), kind(request.encode(errors="replace").decode(), _name(by), note)
                    ),
                )
            except InputError as error:
                status = reported(error)
        raise click.exceptions.Exit(int(status))

    return command


approve = _answering("approve", "Say yes to waiting requests.\n\nThe status is 1 if another rule then denies one.")
deny = _answering("deny", "Say no to waiting requests.")


@click.command()
@options.state
@options.output_format("human", "json")
def status(state: str | None, config: str | None, format_: str) -> None:
    """List the running agents, and the use of each budget."""
    from enforcer.cli.status.overview import status

    status(_place(state, config), format_)


def _suspending(name: str, help_: str) -> click.Command:
    @click.command(name, help=help_)
    @click.argument("session", required=False, callback=_text(1, 4096))
    @click.option("--all", "every", is_flag=True, help="Every session, and those to come.")
    @options.state
    @_by
    @_note
    def command(session: str | None, every: bool, by: str | None, note: str, **place: Any) -> None:
        from enforcer.base.logging import say
        from enforcer.ipc import admin_client, admin_requests

        if every == (session is not None):
            raise click.UsageError("name a SESSION, as `enforcer status` lists them, or give --all")
        state, kind = _place(**place), admin_requests.Suspend if name == "suspend" else admin_requests.Resume
        admin_client.carry_out(state, kind(_name(by), session, every, note))
        say(f"{'all sessions are' if every else f'the session {session} is'} {name.removesuffix('e')}ed")
        if session is not None and name == "suspend" and not admin_client.knows(state, session):
            say("warning: no session of that name has asked yet; `enforcer status` lists them")

    return command


suspend = _suspending("suspend", "Deny everything of a session, and close its streams.\n\nIt lasts until `resume`.")
resume = _suspending("resume", "End a suspension.")


@click.command()
@click.option("--before", required=True, metavar="TIME", help="Such as 2026-01-31T09:00Z, or 90d for 90 days ago.")
@click.option("--force", is_flag=True, help="Even if the policy still needs some of them.")
@options.state
def prune(before: str, force: bool, state: str | None, config: str | None) -> None:
    """Remove old events for good."""
    from enforcer.ipc import admin_client, admin_requests
    from ingest.text import printable
    from ingest.times import moment

    if before.isdecimal() and len(before) < 10:
        raise click.BadParameter(f"give a unit, such as {before}d, or a date", param_hint="--before")
    if (cut := moment("--before", before, now := time.time_ns())) > now and not force:
        raise click.BadParameter(
            "that is in the future, so everything would go; give 0s to mean that", param_hint="--before"
        )
    done = admin_client.carry_out(_place(state, config), admin_requests.Prune(cut, force))
    click.echo("\n".join(map(printable, done.split("\n"))))
