"""Commands for an operator."""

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


@click.command()
@click.option("--policy", metavar="FILE", help="The policy.  [default: the one that --config names]")
@options.schemas
@options.state
@click.option(
    "--listen", metavar="HOST:PORT", callback=_address, help="Also answer over HTTP. Port 0 picks a free one."
)
@options.engine
@click.option("--sync", is_flag=True, help="Put each event on the disk before answering, and not within a second.")
def serve(
    policy: str | None,
    state: str | None,
    config: str | None,
    listen: tuple[str, int] | None,
    engine: Any,
    sync: bool,
    **schemas: Any,
) -> None:
    """Decide requests live, and record them.

    It answers on the Unix socket serve.sock in the state directory. SIGHUP loads the policy again.
    """
    from enforcer.config import locate
    from enforcer.loading import PolicyFiles
    from enforcer.server import main

    directory, configured = locate(state, config)
    if not (policy := policy or configured):
        raise click.UsageError("give the policy with --policy FILE")
    if "-" in (policy, *schemas.values()):
        raise click.UsageError("`serve` reads its files again on SIGHUP, so none can be standard input")
    main.serve(main.Options(PolicyFiles(policy, **schemas), directory, listen, engine, sync))


@click.command()
@click.option("--keep", metavar="DIR", help="Run in this new directory, and leave the policies and the log there.")
def demo(keep: str | None) -> None:
    """Watch a policy govern an agent, then query and replay it."""
    from enforcer.demo import run_demo

    run_demo(keep)
