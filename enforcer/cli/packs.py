"""`enforcer packs`."""

import click


@click.command("packs")
@click.argument("names", nargs=-1, metavar="[NAME]...")
def command(names: tuple[str, ...]) -> None:
    """List the packs of rules that ship with enforcer, or print some.

    A config takes them with `packs = ["git", "env"]`, and leaves a rule out with `disabled_rules = ["git/history"]`.
    """
    from enforcer.config import packs

    for name in names:
        if name not in packs.names():
            raise click.BadParameter(f"there is no pack {name!r}; there are {', '.join(packs.names())}")
    click.echo(packs.joined(names) or packs.listing(), nl=False)
