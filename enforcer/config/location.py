"""Finds the config, the state directory and the policy that a command should use."""

import os
from pathlib import Path

from enforcer.base.paths import default_state
from enforcer.config.table import Table
from ingest.errors import InputError

CONFIG, POLICY = "box.toml", "policy.dw"
ADOPTED = "config.adopted"
"""`init` leaves this in a workspace's state directory. Without it, a `box.toml` may have come with a clone."""


def box_dir_and_policy(top: Table) -> tuple[str, str | None]:
    box_dir, policy = top.need("box_dir", str), top.get("policy", str)
    if not os.path.isabs(box_dir):
        raise top.error("box_dir", "must be an absolute path, with no `~`")
    return box_dir, os.path.join(os.path.dirname(top.file), policy) if policy else None


def is_adopted(workspace: Path) -> bool:
    return (workspace / CONFIG).exists() and (default_state(workspace) / ADOPTED).exists()


def chosen_config(state: str | None, config: str | None) -> str | None:
    """The one that was given, or else the one that `init` wrote in the current directory."""
    if state is not None and config is not None:
        raise InputError("give --state or --config, not both")
    if state is not None or config is not None or not is_adopted(Path.cwd()):
        return config
    from enforcer.base.git import git

    # A merge replaces an ignored file without a word, and an agent can commit a file that it cannot write.
    if tracked := git("ls-files", "--", CONFIG, POLICY).split():
        raise InputError(f"Git tracks {tracked[0]}, so a merge may have changed it; read it, and use --config {CONFIG}")
    return CONFIG


def locate(state: str | None, config: str | None) -> tuple[Path, str | None]:
    """The state directory, and the policy if a config names one."""
    if (config := chosen_config(state, config)) is None:
        return default_state() if state is None else Path(state).absolute(), None
    box_dir, policy = box_dir_and_policy(Table.read(config))
    return Path(box_dir), policy
