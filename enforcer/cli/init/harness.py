"""What `init` sets up for a harness, by its descriptor: its command, installation, hosts and credentials."""

import json
import os
import shutil

from msgspec import Struct

from enforcer.base.git import outside_search_path
from enforcer.cli.init.agent_home import rewrite_file
from enforcer.config.location import CONFIG
from enforcer.sandbox.plan.grants import too_wide
from enforcer.sandbox.plan.installations import chain, installation
from ingest.harnesses import HARNESSES
from ingest.harnesses.descriptor import Credential, Launch, Setup

LAUNCHES: dict[str, Launch] = {name: harness.launch for name, harness in HARNESSES.items() if harness.launch}
SETTINGS = tuple(name for harness in HARNESSES.values() for name in harness.settings)
"""The files in a project that can make any of the harnesses run a program."""


class HarnessSetup(Struct, frozen=True):
    name: str | None = None
    command: list[str] = []
    env: dict[str, str] = {}
    reads: list[str] = []
    """The real paths of its installation, and of its interpreters'."""
    programs: list[str] = []
    """What it must be able to start in a brokered run."""
    hosts: list[str] = []
    egress: str = ""
    """The `[egress]` tables for the config."""
    advice: list[str] = []


def _bound(credentials: tuple[Credential, ...]) -> list[Credential]:
    """The credentials whose variables are set, and only the first for each host."""
    by_host: dict[str, Credential] = {}
    for credential in credentials:
        if os.environ.get(credential.variable):
            by_host.setdefault(credential.host, credential)
    return list(by_host.values())


def _setups(launch: Launch, agent_home: str, is_brokered: bool) -> list[Setup]:
    return [launch.setup(agent_home, is_brokered), *(credential.setup for credential in _bound(launch.credentials))]


def _table(credential: Credential, is_bound: bool) -> str:
    lines = [
        f"[egress.{credential.name}]",
        f"destinations = {json.dumps([credential.host + path for path in credential.paths])}",
        f'secret.ref = "env://{credential.variable}"',
    ]
    if credential.header != "Authorization":
        lines.append(f'secret.header = "{credential.header}"')
    return "".join(f"{line}\n" if is_bound else f"# {line}\n" for line in lines) + "\n"


def _egress(credentials: tuple[Credential, ...]) -> str:
    return "".join(_table(credential, credential in _bound(credentials)) for credential in credentials)


def harness_setup(name: str | None, home: str, workspace: str, agent_home: str, is_brokered: bool) -> HarnessSetup:
    if name is None:
        return HarnessSetup(egress=_egress((Credential("example", "api.example.com", "EXAMPLE_TOKEN"),)))
    launch, search = LAUNCHES[name], outside_search_path()
    setups = _setups(launch, agent_home, is_brokered)
    program = shutil.which(launch.program, path=search)
    files = chain(os.path.abspath(program), search) if program else []
    programs = [path for path in installation(files[:1], home, [workspace]) if not too_wide(path, "exec", home)]
    advice = []
    if not files:
        advice.append(f"`{launch.program}` is not on PATH, so {CONFIG} has no command; install it and use --force")
    if not _bound(launch.credentials):
        names = " or ".join(credential.variable for credential in launch.credentials)
        advice.append(f"{names} is not set, so the `[egress]` table in {CONFIG} is commented out")
    return HarnessSetup(
        name,
        command=[files[0], *(word for setup in setups for word in setup.arguments)] if files else [],
        env={variable: value for setup in setups for variable, value in setup.env.items()},
        reads=installation(files, home, [workspace]),
        programs=[*programs, *(path for setup in setups for path in setup.programs)],
        hosts=[*dict.fromkeys(credential.host for credential in launch.credentials), *launch.other_hosts],
        egress=_egress(launch.credentials),
        advice=[*advice, *(line for setup in setups for line in setup.advice)],
    )


def prepare_home(setup: HarnessSetup, agent_home: str, is_brokered: bool) -> None:
    """Writes the harness's settings. The home exists, and may hold links that an agent has left."""
    for part in _setups(LAUNCHES[setup.name], agent_home, is_brokered) if setup.name else ():
        for path, rewrite in part.files.items():
            rewrite_file(agent_home, path, rewrite)
