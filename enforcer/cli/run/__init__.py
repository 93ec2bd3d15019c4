"""`enforcer run`. It plans a sandbox, attaches to `serve`, and hands both to a *mediator*, which starts the agent and
asks about all that it does.
"""

import gc
import os
from typing import Any

import click

from enforcer.cli import options


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--policy", metavar="FILE", help="The policy.  [default: the one that the config names]")
@options.schemas
@options.state
@options.mediation
@options.observe
@click.option("--shell", is_flag=True, help="Start a shell in place of the config's command. ARGS are the shell's.")
@click.option("--dry-run", is_flag=True, help="Check the config and the policy, print the grants, and start nothing.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[--] [ARGS]...")
def command(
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
    from enforcer.base.logging import say
    from enforcer.cli.run.inputs import read_inputs
    from enforcer.ipc.attaching import start_ahead
    from enforcer.server import transient

    files = {part: name for part, name in {"policy": policy, **schemas}.items() if name is not None}
    if "-" in files.values():
        raise click.UsageError("standard input is the agent's, so no file can be read from it")
    inputs = read_inputs(state, config, files)
    starter = None if dry_run else start_ahead(inputs.state, inputs.files_for_serve, observe, say, transient.main)
    from enforcer.cli.run import launch  # While that `serve` loads its own code.

    status = launch.run(inputs, starter, arguments, mediation, dry_run=dry_run, observe=observe, shell=shell)
    os._exit(status)  # Nothing is buffered, or worth tearing down.
