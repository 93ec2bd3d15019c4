"""`enforcer profile`."""

import click

from enforcer.cli import options


@click.command("profile", context_settings={"allow_interspersed_args": False})
@click.option("--platform", type=click.Choice(["macos", "linux"]), help="[default: this machine's]")
@click.option("--only", metavar="NAME", help="One sandbox: agent, interpreters, spawn, tool.NAME or mcp.NAME.")
@click.option("--policy", metavar="FILE", help="The policy.  [default: the one that the config names]")
@options.state
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[--] [ARGS]...")
def command(
    platform: str | None,
    only: str | None,
    policy: str | None,
    state: str | None,
    config: str | None,
    arguments: tuple[str, ...],
) -> None:
    """Print the sandboxes of a brokered run.

    They are Seatbelt profiles, or mounts and Landlock rules.
    """
    from enforcer.base.own_code import own_code
    from enforcer.cli.run.inputs import read_inputs
    from enforcer.cli.run.preparation import prepare
    from enforcer.sandbox.brokered.profiles import profiles
    from enforcer.sandbox.plan import places

    plan = prepare(read_inputs(state, config, {"policy": policy} if policy else {}), arguments, starts_nothing=True)
    plan.protect([], own_code())
    print("\n".join(profiles(plan, platform or places.PLATFORM, only)), end="")
