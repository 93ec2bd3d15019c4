"""What `init` needs to know: the project, the harness, and the toolchains and programs on this machine."""

import os
import re
import shutil

from msgspec import Struct

from enforcer.git import git, outside_search_path
from enforcer.places import default_state
from enforcer.sandbox import places
from enforcer.sandbox.grants import too_wide
from enforcer.sandbox.installations import outermost
from enforcer.starter.harness import HarnessSetup, harness_setup
from enforcer.starter.toolchains import Toolchains, find_toolchains
from ingest.errors import InputError
from ingest.paths import within

_HELPERS = ("git", "rg", "fd", "fdfind", "awk", "diff", "cmp", "file", "which", "tree", "less", "ps", "getconf")


class Survey(Struct, frozen=True):
    name: str
    home: str
    workspace: str
    state: str
    agent_home: str
    harness: HarnessSetup
    toolchains: Toolchains
    helpers: list[str]
    """The real paths of the programs, and the directories of programs, that an agent needs in order to look about."""
    hooks: str | None
    """Where git has been told to find hooks, if that is in the workspace."""
    env: dict[str, str]


def _environment() -> dict[str, str]:
    env = {"TERM": os.environ.get("TERM", "xterm-256color"), "LANG": os.environ.get("LANG", "C.UTF-8")}
    # The operator's own git config may hold tokens, so only the name in it is passed on.
    for part in ("name", "email"):
        if value := git("config", f"user.{part}"):
            env |= {f"GIT_{role}_{part.upper()}": value for role in ("AUTHOR", "COMMITTER")}
    return env


def survey(harness_name: str | None, is_brokered: bool) -> Survey:
    home, workspace, state = places.operator_home(), os.getcwd(), default_state()
    if problem := too_wide(workspace, "governed", home):
        raise InputError(f"run `enforcer init` in a project's directory: {workspace} {problem}")
    name = re.sub(r"[^A-Za-z0-9_-]", "-", os.path.basename(workspace))[:32]
    data = os.environ.get("XDG_DATA_HOME", "")
    data = os.path.realpath(data if os.path.isabs(data) else os.path.join(home, ".local", "share"))
    agent_home = os.path.join(data, "enforcer", "homes", f"{name}-{state.name.rpartition('-')[2]}")
    harness = harness_setup(harness_name, home, workspace, agent_home, is_brokered)
    toolchains = find_toolchains(home, workspace, harness.reads)
    helpers = [*(shutil.which(helper, path=outside_search_path()) for helper in _HELPERS), git("--exec-path")]
    real_helpers = [os.path.realpath(helper) for helper in helpers if helper]
    hooks = os.path.realpath(hooks_path) if (hooks_path := git("config", "--path", "core.hooksPath")) else None
    return Survey(
        name,
        home,
        workspace,
        str(state),
        agent_home,
        harness,
        toolchains,
        outermost([*(helper for helper in real_helpers if not within(helper, workspace)), *harness.reads]),
        hooks if hooks and hooks != workspace and within(hooks, workspace) else None,
        {"HOME": agent_home, **toolchains.env, **_environment(), **harness.env},
    )
