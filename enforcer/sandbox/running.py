"""`enforcer run`, from its arguments to the agent's exit status."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from enforcer.config.locating import CONFIG, chosen_config
from enforcer.config.shape import Config, read_config
from enforcer.own_code import own_code
from enforcer.places import default_state
from enforcer.sandbox import disclosure
from enforcer.sandbox.link import attach
from enforcer.sandbox.notices import Notices, say
from enforcer.sandbox.plan import make_plan
from ingest.errors import InputError, StateError
from ingest.text import read_text


def _policy(config: Config | None) -> str:
    if config:
        return config.policy or os.devnull  # As in Box, having none denies everything.
    if os.path.exists(CONFIG):
        raise InputError(
            f"there is no policy. `enforcer init` did not write the {CONFIG} here, so read it, and then "
            f"use it with --config {CONFIG}"
        )
    raise InputError("there is no policy; `enforcer init` writes one for this project, or give one with --policy FILE")


def _tidy_descriptors() -> None:
    """Keep only the standard three, and fill any that is closed, so that nothing of ours takes its number."""
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            with suppress(OSError):
                os.set_inheritable(int(name), False)
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def run(
    state_name: str | None, config_name: str | None, files: dict[str, str], arguments: Sequence[str], dry: bool
) -> int:
    """`files` are the policy and the schemas that were given, by their names in `compiler.Sources`."""
    if sys.platform != "linux":
        raise StateError("`enforcer run` needs Linux")
    from enforcer.sandbox.linux import requirements
    from enforcer.sandbox.linux.supervisor import Supervisor

    _tidy_descriptors()
    config_name = chosen_config(state_name, config_name)
    config = read_config(config_name) if config_name is not None else None
    state = Path(config.box_dir if config else default_state() if state_name is None else state_name).absolute()
    files = {"policy": files.get("policy") or _policy(config)} | files
    if odd := [
        name for name in files.values() if os.path.exists(name) and not os.path.isfile(name) and name != os.devnull
    ]:
        raise InputError(f"{odd[0]} must be a regular file, since `serve` reads it too")
    texts = {part: read_text(Path(name), name) for part, name in files.items()}
    plan = make_plan(config, str(state), [name for name in files.values() if os.path.isfile(name)], arguments)
    if dry:
        for message in disclosure.granted(plan):
            say(message)
    if config and config.unbuilt:
        names = ", ".join(f"`{name}`" for name in config.unbuilt)
        raise InputError(f"{config.file}: this version of enforcer cannot run {names}, and will not run without")
    if dry:
        return 0
    bubblewrap = requirements.check(plan.is_writable)
    session = f"run-{os.urandom(8).hex()}"
    link, welcome = attach(state, files, texts, session, say)
    plan.protect([name for name in welcome.sources if name != os.devnull], [*{*welcome.code, *own_code()}])
    for message in (*disclosure.granted(plan), *disclosure.warnings(plan, welcome.watches)):
        say(message)
    if files["policy"] == os.devnull:
        say("warning: there is no policy, so every request is denied")
    notices = Notices()
    supervisor = Supervisor(plan, link, notices, bubblewrap)
    try:
        status = supervisor.run()
    finally:
        link.socket.close()
        notices.summarise(session)
    supervisor.terminal.repeat_interruption(status)
    return status
