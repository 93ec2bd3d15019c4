"""`enforcer run`, from its arguments to the agent's exit status."""

import gc
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from msgspec import structs

from enforcer.base.logging import say
from enforcer.base.own_code import own_code
from enforcer.base.paths import APPROVER_TOKEN_VARIABLE, TOKEN_VARIABLE, default_state
from enforcer.config.limits import Limits
from enforcer.config.location import CONFIG, POLICY, chosen_config, is_adopted
from enforcer.config.packs import config_beside
from enforcer.config.routes import Egress
from enforcer.config.shape import Config, read_config, refuse_unbuilt
from enforcer.ipc.link import Attaching, Link, policy_texts
from enforcer.ipc.messages import VERSION, Attach, Watch
from enforcer.sandbox.bounds import Bounds
from enforcer.sandbox.facts import Facts
from enforcer.sandbox.judge import Project
from enforcer.sandbox.notices import Notices
from enforcer.sandbox.plan import disclosure, places
from enforcer.sandbox.plan.aliases import add_aliases
from enforcer.sandbox.plan.installations import outermost
from enforcer.sandbox.plan.planner import Plan, make_plan
from ingest.errors import InputError, StateError
from ingest.links import WatchedLinks
from ingest.paths import as_text
from ingest.text import shorten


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


def _tidy_descriptors() -> None:
    """Keep only the standard three, and fill any that is closed, so that nothing of ours takes its number."""
    for name in os.listdir("/dev/fd"):
        if int(name) > 2:
            with suppress(OSError):
                os.set_inheritable(int(name), False)
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _unloaded_sources(config: Config | None, workspace: Path) -> list[str]:
    """What a later run in this workspace would load, although this one may not."""
    adopted = [str(workspace / name) for name in (CONFIG, POLICY)] if is_adopted(workspace) else []
    return adopted + ([config.policy] if config and config.policy else [])


def _disclose(plan: Plan, files: dict[str, str], watches: Sequence[Watch], is_brokered: bool) -> None:
    for message in disclosure.messages(plan, watches, is_brokered):
        say(message)
    if files["policy"] == os.devnull:
        say("warning: there is no policy, so every request is denied")


def _rehearse(plan: Plan, files: dict[str, str], config: Config | None, is_brokered: bool) -> None:
    from enforcer.decision.policy import PolicyFiles, load

    named = PolicyFiles(**files, config=config.file if config else None)
    policy = load(named.read(), "incremental", named.provider_folder)
    for warning in policy.warnings:
        say(warning)
    plan.protect([], [*policy.code, *own_code()])
    _disclose(plan, files, policy.watches, is_brokered)


class _Mediator(Protocol):
    def run(self) -> int: ...

    def repeat_interruption(self, status: int) -> None: ...


def _mediator(
    plan: Plan, is_brokered: bool
) -> Callable[[], Callable[[Plan, Link, Notices, Bounds, Project], _Mediator]]:
    """Checks what the mode needs, and gives what imports it."""
    if is_brokered:
        if not (find_spec("bashkit") and find_spec("pydantic_monty")):
            raise StateError("brokered mediation needs bashkit and Monty; install enforcer with its extra `brokered`")
        return lambda: import_module("enforcer.sandbox.brokered.lifecycle").BrokeredRun
    if sys.platform != "linux":
        raise InputError("kernel mediation needs Linux; use --mediation brokered")
    from enforcer.sandbox.linux import requirements

    bubblewrap = requirements.check(plan.is_writable)
    return lambda: partial(import_module("enforcer.sandbox.linux.supervisor").Supervisor, bubblewrap_path=bubblewrap)


def _project(plan: Plan, config: Config | None, watches: Sequence[Watch]) -> Project:
    trees = [entry.path for entry in plan.agent.entries if entry.kind == "governed"]
    search = [folder for folder in os.get_exec_path() if os.path.isabs(folder)]
    programs = filter(None, (shutil.which("git", path=folder) for folder in search))
    git = next((program for program in programs if not plan.is_writable(program)), None)
    idle_read = (plan.agent.resolved, os.path.realpath(config.file)) if config and config.agent.command else None
    links = WatchedLinks(outermost(trees), watches, plan.home)
    return Project(plan.home, plan.workspace, links, Facts(plan.workspace), git, idle_read)


def _supervise(
    plan: Plan,
    config: Config | None,
    state: Path,
    files: dict[str, str],
    texts: dict[str, str],
    is_brokered: bool,
    observe: bool,
) -> int:
    loaded, session = _mediator(plan, is_brokered), f"run-{os.urandom(8).hex()}"
    _tidy_descriptors()
    command = shorten(as_text(shlex.join(plan.agent.argv)), 1000)
    greeting = Attach(VERSION, session, texts, config.egress if config else Egress(), observe, os.getpid(), command)
    with Attaching(state, files | ({"config": config.file} if config else {}), greeting, say) as attaching:
        mediator = loaded()  # While `serve` is starting.
        link, welcome = attaching.finish()
    plan.protect([name for name in welcome.sources if name != os.devnull], [*{*welcome.code, *own_code()}])
    _disclose(plan, files, welcome.watches, is_brokered)
    if observe:
        say("warning: the policy is only observed; `enforcer log --cause observed` lists what it would deny")
    for spec in (plan.agent, *plan.tools):
        spec.env, spec.is_muted = welcome.variables | spec.env, spec.tool in welcome.protected
    for route in (
        config.egress.routes if config else ()
    ):  # This process has no use for them, and its forks enter sandboxes.
        if route.secret and route.secret.scheme == "env":
            os.environ.pop(route.secret.name, None)
    for target in config.egress.telemetry if config else ():
        os.environ.pop(target.secret or "", None)
    for name in (TOKEN_VARIABLE, APPROVER_TOKEN_VARIABLE):
        os.environ.pop(name, None)
    notices = Notices()
    bounds = Bounds(config.limits if config else Limits(), link)
    supervisor = mediator(plan, link, notices, bounds, _project(plan, config, welcome.watches))
    gc.freeze()
    gc.enable()
    try:
        status = supervisor.run()
    finally:
        link.socket.close()
        notices.summarise(session)
    supervisor.repeat_interruption(status)
    return status


def _shell(search_path: str | None) -> str:
    return "bash" if shutil.which("bash", path=search_path) else "sh"


def _with_shell(config: Config) -> Config:
    """With a shell in place of the agent's command. All else stays, so it shows what the agent would find."""
    return structs.replace(config, agent=structs.replace(config.agent, command=(_shell(config.agent.env.get("PATH")),)))


def _planned(
    state_name: str | None,
    config_name: str | None,
    files: dict[str, str],
    arguments: Sequence[str],
    needs_none: bool,
    shell: bool = False,
) -> tuple[Plan, Config | None, Path, dict[str, str], dict[str, str]]:
    config_name = chosen_config(state_name, config_name)
    config = read_config(config_name) if config_name is not None else None
    if shell and config:
        config = _with_shell(config)
    elif shell:
        arguments = [_shell(None), *arguments]
    state = Path(config.box_dir if config else default_state() if state_name is None else state_name).absolute()
    files = {"policy": files.get("policy") or _policy(config)} | files
    texts = policy_texts(files, state, config_name)
    if needs_none and not (arguments or (config and config.agent.command)):
        arguments = ["/bin/sh"]
    plan = make_plan(config, str(state), [name for name in files.values() if name != os.devnull], arguments)
    plan.protect(_unloaded_sources(config, Path(plan.workspace)), [])
    if beside := config_beside(files["policy"]):
        plan.protect([beside], [])
    return plan, config, state, files, texts


def run(
    state_name: str | None,
    config_name: str | None,
    files: dict[str, str],
    arguments: Sequence[str],
    dry: bool,
    mediation: str | None,
    observe: bool,
    shell: bool,
) -> int:
    """`files` are the policy and the schemas that were given, by their names in `compiler.Sources`."""
    plan, config, state, files, texts = _planned(state_name, config_name, files, arguments, dry, shell)
    if not (is_brokered := places.is_brokered(mediation)):
        add_aliases(plan.agent, plan.tools)
    if dry:
        _rehearse(plan, files, config, is_brokered)
    if config:
        refuse_unbuilt(config.file, config.unbuilt)
    return 0 if dry else _supervise(plan, config, state, files, texts, is_brokered, observe)


def print_profiles(
    state: str | None,
    config: str | None,
    files: dict[str, str],
    arguments: Sequence[str],
    platform: str,
    only: str | None,
) -> None:
    from enforcer.sandbox.brokered.profiles import profiles

    plan = _planned(state, config, files, arguments, True)[0]
    plan.protect([], own_code())
    print("\n".join(profiles(plan, platform, only)), end="")
