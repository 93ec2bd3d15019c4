"""What `init` needs to know: the project, the harness, and the toolchains and programs on this machine."""

import os
import re
import shutil

from msgspec import Struct

from enforcer.base.git import git, outside_search_path
from enforcer.base.paths import default_state
from enforcer.cli.init.harness import HarnessSetup, harness_setup
from enforcer.cli.init.repository import Repository, find_repository
from enforcer.cli.init.toolchains import Toolchains, find_toolchains
from enforcer.sandbox.plan import places
from enforcer.sandbox.plan.grants import too_wide
from enforcer.sandbox.plan.installations import outermost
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
    repository: Repository
    env: dict[str, str]

    @property
    def governed(self) -> list[str]:
        return outermost([self.workspace, *self.repository.trees])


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
    repository = find_repository(home, workspace, agent_home)
    terminal = {"TERM": os.environ.get("TERM", "xterm-256color"), "LANG": os.environ.get("LANG", "C.UTF-8")}
    return Survey(
        name=name,
        home=home,
        workspace=workspace,
        state=str(state),
        agent_home=agent_home,
        harness=harness,
        toolchains=toolchains,
        helpers=outermost([*(helper for helper in real_helpers if not within(helper, workspace)), *harness.reads]),
        repository=repository,
        env={"HOME": agent_home, **toolchains.env, **terminal, **repository.env, **harness.env},
    )
