"""From the arguments of `run` or `profile` to a sandbox's plan. Nothing is started here."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, structs

from enforcer.base.paths import default_state
from enforcer.config.location import CONFIG, POLICY, chosen_config, is_adopted
from enforcer.config.packs import config_beside
from enforcer.config.shape import Config, read_config
from enforcer.ipc.link import policy_texts
from enforcer.sandbox.plan.planner import Plan, make_plan
from ingest.errors import InputError


class PreparedRun(Struct, frozen=True):
    plan: Plan
    config: Config | None
    state: Path
    files: dict[str, str]
    """The paths of the policy and the schemas, by their names in `compiler.Sources`."""
    texts: dict[str, str]
    """What those files hold."""


def _policy(config: Config | None) -> str:
    if config:
        return config.policy or os.devnull  # As in Box, having none denies everything.
    if os.path.exists(CONFIG):
        raise InputError(
            f"there is no policy. `enforcer init` did not write the {CONFIG} here, so read it, and then "
            f"use it with --config {CONFIG}"
        )
    if above := next(filter(is_adopted, Path.cwd().parents), None):
        raise InputError(f"there is no policy here; run from {above}, or give --config {above / CONFIG}")
    raise InputError("there is no policy; `enforcer init` writes one for this project, or give one with --policy FILE")


def _unloaded_sources(config: Config | None, workspace: Path) -> list[str]:
    """What a later run in this workspace would load, although this one may not."""
    adopted = [str(workspace / name) for name in (CONFIG, POLICY)] if is_adopted(workspace) else []
    return adopted + ([config.policy] if config and config.policy else [])


def _shell(search_path: str | None) -> str:
    return "bash" if shutil.which("bash", path=search_path) else "sh"


def _with_shell(config: Config) -> Config:
    """With a shell in place of the agent's command. All else stays, so it shows what the agent would find."""
    return structs.replace(config, agent=structs.replace(config.agent, command=(_shell(config.agent.env.get("PATH")),)))


def prepare(
    state_name: str | None,
    config_name: str | None,
    files: dict[str, str],
    arguments: Sequence[str],
    *,
    starts_nothing: bool,
    shell: bool = False,
) -> PreparedRun:
    """`files` are those that were given. A caller that `starts_nothing` needs no command."""
    config_name = chosen_config(state_name, config_name)
    config = read_config(config_name) if config_name is not None else None
    if shell and config:
        config = _with_shell(config)
    elif shell:
        arguments = [_shell(None), *arguments]
    state = Path(config.box_dir if config else default_state() if state_name is None else state_name).absolute()
    files = {"policy": files.get("policy") or _policy(config)} | files
    texts = policy_texts(files, state, config_name)
    if starts_nothing and not (arguments or (config and config.agent.command)):
        arguments = ["/bin/sh"]
    plan = make_plan(config, str(state), [name for name in files.values() if name != os.devnull], arguments)
    plan.protect(_unloaded_sources(config, Path(plan.workspace)), [])
    if beside := config_beside(files["policy"]):
        plan.protect([beside], [])
    return PreparedRun(plan, config, state, files, texts)
