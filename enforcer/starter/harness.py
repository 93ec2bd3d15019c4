"""What `init` sets up for a harness: its command, its installation, its model's hosts and its credentials."""

import json
import os
import shutil
from pathlib import Path

from msgspec import Struct

from enforcer.config.locating import CONFIG
from enforcer.config.variables import SHELL
from enforcer.git import outside_search_path
from enforcer.sandbox.grants import too_wide
from enforcer.sandbox.installations import chain, installation

_LAUNCHER = ".pi/bash"
"""pi takes only a path for its shell, and an alias's is new in each run. So this script in its home leads there."""


class Model(Struct, frozen=True):
    name: str
    host: str
    variable: str
    """The one in which the harness looks for its key."""
    header: str = "Authorization"


_ANTHROPIC = Model("anthropic", "api.anthropic.com", "ANTHROPIC_API_KEY", "x-api-key")
_OPENAI = Model("openai", "api.openai.com", "OPENAI_API_KEY")
_BEDROCK = Model("bedrock", "bedrock-runtime.us-west-2.amazonaws.com", "AWS_BEARER_TOKEN_BEDROCK")


class Harness(Struct, frozen=True):
    program: str
    arguments: tuple[str, ...]
    env: dict[str, str]
    settings: tuple[str, ...]
    """Its files in a project, which can make it run commands."""
    models: tuple[Model, ...]


HARNESSES = {
    "claude-code": Harness(
        "claude",
        (),
        {"DISABLE_AUTOUPDATER": "1", "CLAUDE_CODE_SHELL": SHELL},
        (".claude", ".claude/*", ".mcp.json"),
        (_ANTHROPIC,),
    ),
    # A second sandbox cannot be built inside this one.
    "codex": Harness("codex", ("-c", 'sandbox_mode="danger-full-access"'), {}, (".codex", ".codex/*"), (_OPENAI,)),
    "strands": Harness("strands", (), {}, (".strands", ".strands/*"), (_BEDROCK, _OPENAI, _ANTHROPIC)),
    "pi": Harness("pi", (), {}, (".pi", ".pi/*"), (_ANTHROPIC, _OPENAI)),
}

SETTINGS = tuple(name for harness in HARNESSES.values() for name in harness.settings)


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


def _egress(models: tuple[Model, ...]) -> str:
    text = ""
    for model in models:
        lines = [f"[egress.{model.name}]", f'destinations = ["{model.host}"]', f'secret.ref = "env://{model.variable}"']
        lines += [f'secret.header = "{model.header}"'] * (model.header != "Authorization")
        text += "".join("# " * (not os.environ.get(model.variable)) + f"{line}\n" for line in lines) + "\n"
    return text


def harness_setup(name: str | None, home: str, workspace: str, agent_home: str, is_brokered: bool) -> HarnessSetup:
    if name is None:
        return HarnessSetup(egress=_egress((Model("example", "api.example.com", "EXAMPLE_TOKEN"),)))
    harness, search = HARNESSES[name], outside_search_path()
    program = shutil.which(harness.program, path=search)
    files = chain(os.path.abspath(program), search) if program else []
    programs = [path for path in installation(files[:1], home, [workspace]) if not too_wide(path, "exec", home)]
    if name == "pi":
        programs += [f"{agent_home}/{_LAUNCHER}", "/usr/bin/env"]
    advice = []
    if not files:
        advice.append(f"`{harness.program}` is not on PATH, so {CONFIG} has no command; install it and use --force")
    if not any(os.environ.get(model.variable) for model in harness.models):
        names = " or ".join(model.variable for model in harness.models)
        advice.append(f"{names} is not set, so the `[egress]` table in {CONFIG} is commented out")
    return HarnessSetup(
        name,
        [files[0], *harness.arguments] if files else [],
        harness.env,
        installation(files, home, [workspace]),
        programs,
        [model.host for model in harness.models],
        _egress(harness.models),
        advice,
    )


def prepare_home(setup: HarnessSetup, agent_home: str, is_brokered: bool) -> None:
    """Writes the harness's settings. The home exists, and may hold links that an agent has left."""
    launcher = Path(agent_home, _LAUNCHER)
    if is_brokered and setup.name == "pi" and not os.path.lexists(launcher.parent):
        launcher.with_name("agent").mkdir(parents=True)
        launcher.write_text('#!/usr/bin/env bash\nexec bash "$@"\n')
        launcher.chmod(0o700)
        Path(launcher.parent, "agent/settings.json").write_text(json.dumps({"shellPath": str(launcher)}))
