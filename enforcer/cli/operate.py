"""Commands for an operator."""

import gc
import os
from typing import Any

import click

from enforcer.cli import options


def _address(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, _, port = text.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise click.BadParameter("expected HOST:PORT, such as 127.0.0.1:8181")
    return host.strip("[]"), int(port)


_mediation = click.option(
    "--mediation",
    type=click.Choice(["kernel", "brokered"]),
    help="Decide system calls, or what a brokered shell and Python do.  [default: kernel; on macOS, brokered]",
)


@click.command()
@click.option("--policy", metavar="FILE", help="The policy.  [default: the one that --config names]")
@options.schemas
@options.state
@click.option(
    "--listen", metavar="HOST:PORT", callback=_address, help="Also answer over HTTP. Port 0 picks a free one."
)
@click.option(
    "--proxy", metavar="HOST:PORT", callback=_address, help="Also be a gateway for clients that give the token."
)
@options.engine
@options.observe
@click.option("--sync", is_flag=True, help="Put each event on the disk before answering, and not within a second.")
def serve(
    policy: str | None,
    state: str | None,
    config: str | None,
    listen: tuple[str, int] | None,
    proxy: tuple[str, int] | None,
    engine: Any,
    sync: bool,
    observe: bool,
    **schemas: Any,
) -> None:
    """Decide requests live, and record them.

    It answers on the Unix socket serve.sock in the state directory. SIGHUP loads the policy again.
    """
    from enforcer.config.location import chosen_config, locate
    from enforcer.decision.policy import PolicyFiles
    from enforcer.server import main

    directory, configured = locate(state, config)
    if not (policy := policy or configured):
        raise click.UsageError("give the policy with --policy FILE")
    if "-" in (policy, *schemas.values()):
        raise click.UsageError("`serve` reads its files again on SIGHUP, so none can be standard input")
    config = chosen_config(state, config)
    files = PolicyFiles(policy, **schemas, config=config)
    main.serve(main.Options(files, directory, listen, engine, sync, config, proxy, observe))


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--policy", metavar="FILE", help="The policy.  [default: the one that the config names]")
@options.schemas
@options.state
@_mediation
@options.observe
@click.option("--shell", is_flag=True, help="Start a shell in place of the config's command. ARGS are the shell's.")
@click.option("--dry-run", is_flag=True, help="Check the config and the policy, print the grants, and start nothing.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[--] [ARGS]...")
def run(
    policy: str | None,
    state: str | None,
    config: str | None,
    mediation: str | None,
    observe: bool,
    shell: bool,
    dry_run: bool,
    arguments: tuple[str, ...],
    **schemas: Any,
) -> None:
    """Run an agent in a sandbox, and decide what it does.

    ARGS are appended to the config's command, or are the command if there is none. The exit status is the agent's.
    """
    gc.disable()  # Until the agent starts. Importing makes no garbage, and looking for it takes a tenth of the time.
    from enforcer.cli.run import launch

    files = {part: name for part, name in {"policy": policy, **schemas}.items() if name is not None}
    if "-" in files.values():
        raise click.UsageError("standard input is the agent's, so no file can be read from it")
    status = launch.run(state, config, files, arguments, dry_run, mediation, observe, shell)
    os._exit(status)  # Nothing is buffered, or worth tearing down.


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--platform", type=click.Choice(["macos", "linux"]), help="[default: this machine's]")
@click.option("--only", metavar="NAME", help="One sandbox: agent, interpreters, spawn, tool.NAME or mcp.NAME.")
@click.option("--policy", metavar="FILE", help="The policy.  [default: the one that the config names]")
@options.state
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[--] [ARGS]...")
def profile(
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
    from enforcer.cli.run import launch
    from enforcer.sandbox.plan import places

    launch.print_profiles(
        state, config, {"policy": policy} if policy else {}, arguments, platform or places.PLATFORM, only
    )


@click.command()
@click.option(
    "--autonomy",
    type=click.Choice(["read", "edit", "run", "network"]),
    help="What the agent may do: read the project, also change it, also run programs, also reach each --host."
    "  [default: run, or network with --host]",
)
@click.option(
    "--harness",
    type=click.Choice(["claude-code", "codex", "pi", "opencode", "mini-swe-agent", "strands"]),
    help="The agent to set up.",
)
@click.option("--host", "hosts", metavar="HOST", multiple=True, help="A host that the agent may reach. Repeatable.")
@click.option("--force", is_flag=True, help="Replace box.toml and policy.dw if they exist.")
@_mediation
def init(autonomy: str | None, harness: str | None, hosts: tuple[str, ...], force: bool, mediation: str | None) -> None:
    """Write a config and a policy for this directory's project."""
    from enforcer.cli.init.starter import write_starter
    from enforcer.sandbox.plan.places import is_brokered

    autonomy = autonomy or ("network" if hosts else "run")
    if bool(hosts) != (autonomy == "network"):
        raise click.UsageError("--autonomy network needs at least one --host, and no other level takes one")
    write_starter(autonomy, harness, hosts, force, is_brokered(mediation))


@click.command()
@_mediation
def doctor(mediation: str | None) -> None:
    """Try each boundary of a scratch sandbox, and report what held."""
    from enforcer.cli.doctor.examination import examine
    from enforcer.sandbox.plan.places import is_brokered

    raise click.exceptions.Exit(0 if examine(is_brokered(mediation)) else 1)


@click.command()
@click.option("--keep", metavar="DIR", help="Run in this new directory, and leave the policies and the log there.")
def demo(keep: str | None) -> None:
    """Watch a policy govern an agent, then query and replay it."""
    from enforcer.cli.demo.tour import run_demo

    run_demo(keep)
