"""Finds the state directory, and the policy if a `box.toml` names one."""

import tomllib
from pathlib import Path

from enforcer.places import default_state
from ingest.errors import InputError
from ingest.text import read_text


def locate(state: str | None, config: str | None) -> tuple[Path, str | None]:
    if config is None:
        return default_state() if state is None else Path(state).absolute(), None
    if state is not None:
        raise InputError("give --state or --config, not both")
    try:
        table = tomllib.loads(read_text(Path(config), config))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{config}: this is not TOML: {error}") from None
    box_dir, policy = table.get("box_dir"), table.get("policy")
    if box_dir is None:
        raise InputError(f"{config}: there is no `box_dir`, which names the state directory")
    if not isinstance(box_dir, str) or not Path(box_dir).is_absolute() or "\0" in box_dir:
        raise InputError(f"{config}: `box_dir` must be an absolute path, with no `~`")
    if policy is not None and (not isinstance(policy, str) or "\0" in policy):
        raise InputError(f"{config}: `policy` must be a path")
    return Path(box_dir), policy and str(Path(config).parent / policy)
