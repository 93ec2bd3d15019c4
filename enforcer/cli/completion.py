"""`enforcer completion`, and the completion of paths for every command."""

import click

_FILES = ("policy", "paths", "files", "arguments", "server")
_FILE_OR_FOLDER = click.Path()


def complete_paths(command: click.Command) -> None:
    """Click completes a path only for a parameter whose type also checks it, and ours say more about a bad one."""
    for parameter in command.params:
        is_path = isinstance(parameter, click.Argument) and parameter.name in _FILES
        if is_path or (parameter.metavar or "").endswith(("FILE", "DIR")):
            parameter.shell_complete = lambda ctx, text, one=parameter: _FILE_OR_FOLDER.shell_complete(ctx, one, text)  # type: ignore[method-assign,misc]
    for inner in getattr(command, "commands", {}).values():
        complete_paths(inner)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    For bash, add this to ~/.bashrc: eval "$(enforcer completion bash)"
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "enforcer", "_ENFORCER_COMPLETE", f"{shell}_source")
