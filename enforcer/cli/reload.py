"""`enforcer reload`."""

import click

from enforcer.cli import options


@click.command("reload")
@options.state
def command(state: str | None, config: str | None) -> None:
    """Have `serve` load its policy again.

    This ends once the new policy is in force. If that has an error, the old one stays, and the exit status is 2.
    """
    from enforcer.base.logging import say
    from enforcer.config.location import locate
    from enforcer.ipc import admin_client, admin_requests

    directory = locate(state, config)[0]
    try:
        say(admin_client.send(directory, admin_requests.Reload(), admin_requests.Done).done)
    except admin_client.NotServing:
        say(f"no `enforcer serve` is running in {directory}; the next one reads the policy as it then is")
