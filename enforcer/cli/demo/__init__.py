"""`enforcer demo`: a scripted agent runs in a real sandbox against mock hosts. Its history is queried and replayed."""

import click


@click.command("demo")
@click.option("--keep", metavar="DIR", help="Run in this new directory, and leave the policies and the log there.")
def command(keep: str | None) -> None:
    """Watch a policy govern an agent, then query and replay it."""
    from enforcer.cli.demo.tour import run_demo

    run_demo(keep)
