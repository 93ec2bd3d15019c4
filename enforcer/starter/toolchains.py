"""The operator's toolchains, as `init` grants them: what can be read, and the agent's `PATH`."""

import os
from pathlib import Path

from msgspec import Struct

from enforcer.sandbox import places
from enforcer.sandbox.grants import too_wide
from enforcer.sandbox.installations import installation, outermost, toolchains
from ingest.paths import within

_TOOLCHAIN_VARIABLES = {
    "pyenv": {"PYENV_ROOT": ".pyenv"},
    "nvm": {"NVM_DIR": ".nvm"},
    "cargo": {"RUSTUP_HOME": ".rustup"},
    "uv": {"UV_PYTHON_INSTALL_DIR": ".local/share/uv/python"},
}


class Toolchains(Struct, frozen=True):
    reads: list[str]
    """The real paths to grant, the harness's among them."""
    env: dict[str, str]
    """With `PATH`."""
    advice: list[str]


def _search_path(visible: list[str], first: list[str]) -> str:
    folders = [os.path.realpath(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    useful = (folder for folder in folders if any(within(folder, t) or os.path.dirname(t) == folder for t in visible))
    return os.pathsep.join(dict.fromkeys([*first, *filter(os.path.isdir, useful), "/usr/bin", "/bin"]))


def find_toolchains(home: str, workspace: str, harness_reads: list[str]) -> Toolchains:
    found = toolchains(home)
    pythons = [path for venv in (".venv", "venv") if os.path.isfile(path := f"{workspace}/{venv}/bin/python")]
    system = [os.path.realpath(tree) for tree in places.SYSTEM]
    reads = outermost(
        [
            *(path for paths in found.values() for path in paths),
            *harness_reads,
            *(path for python in pythons for path in installation([python], home, [workspace])),
        ]
    )
    reads = [path for path in reads if not any(within(path, tree) for tree in (*system, workspace))]
    reads = [path for path in reads if not too_wide(path, "read", home)]
    env = {"PATH": _search_path([*system, *reads], [os.path.dirname(python) for python in pythons])}
    for toolchain in found:
        env |= {name: os.path.realpath(os.path.join(home, at)) for name, at in _TOOLCHAIN_VARIABLES[toolchain].items()}
    return Toolchains(reads, env, [])


def prepare_new_home(found: Toolchains, home: str, agent_home: str, offline: bool) -> None:
    """Cargo must be able to write in its home. One that cannot download gets the operator's crates to read."""
    for part in (".cargo/registry", ".cargo/git") if offline else ():
        if (crates := os.path.realpath(os.path.join(home, part))) in found.reads:
            Path(agent_home, ".cargo").mkdir(exist_ok=True)
            Path(agent_home, part).symlink_to(crates)
