"""The operator's toolchains, as `init` grants them: what can be read, and the agent's `PATH`.

A folder of the operator's `PATH` is granted if it is a toolchain's. So is what its programs link to, and their
interpreters. Any other folder may hold scripts with secrets in them, so it is left out, and named.
"""

import glob
import json
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from enforcer.base.paths import state_root
from enforcer.config.location import CONFIG
from enforcer.sandbox.plan import places
from enforcer.sandbox.plan.grants import too_wide
from enforcer.sandbox.plan.installations import chain, installation, outermost
from enforcer.sandbox.plan.toolchains import KINDS, SEPARATE, Toolchain, expanded, installed, marked, standing
from ingest.paths import as_text, links_to, overlap, passes_through, spelt, within

_VIRTUAL_ENVIRONMENTS = (".venv", "venv", ".env", "env")
_PASSED_ON = ("JAVA_HOME", "GOROOT", "CONDA_PREFIX")
"""The agent gets each of these that names an installation which it can read."""
_SNAPS = "/snap/bin"
_TOOL_VERSIONS = ".tool-versions"
_MISE_CONFIG = ".config/mise/config.toml"
_PLAIN_NAME = re.compile(r"(?!.*://)[\w@:/.+-]+")
"""A URL can hold a password."""


class Toolchains(Struct, frozen=True):
    reads: list[str]
    """The real paths to grant, the harness's among them."""
    env: dict[str, str]
    """With `PATH`."""
    advice: list[str]
    versions: dict[str, str] = {}
    """The files, by their paths from the agent's home, that tell shims which versions the operator uses."""
    crates: dict[str, str] = {}
    """The real paths of Cargo's downloads, by where it looks for them in a home."""


def _is_in(path: str, trees: Iterable[str]) -> bool:
    return any(within(path, tree) for tree in trees)


def _programs(folder: str) -> list[str]:
    paths = glob.glob(f"{glob.escape(folder)}/*")
    return sorted(path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK))


class _Search:
    """Collects the toolchains that the folders of a `PATH` lead to."""

    def __init__(self, home: str, writable: Sequence[str], system: Sequence[str]) -> None:
        self._home, self._writable, self._system = home, writable, system
        self._grouped, self._separate = installed(KINDS, home, writable), installed(SEPARATE, home, writable)
        self.used = standing(home, writable)
        self.reads = [path for toolchain in self.used for path in toolchain.paths]

    def _use(self, toolchains: list[Toolchain]) -> bool:
        for toolchain in toolchains:
            if toolchain not in self.used:
                self.used.append(toolchain)
                self.reads += toolchain.paths
        return bool(toolchains)

    def _add_listed(self, path: str) -> bool:
        holders = [toolchain for toolchain in (*self._grouped, *self._separate) if toolchain.holds(path)]
        names = {toolchain.name for toolchain in holders}
        return self._use([toolchain for toolchain in self._grouped if toolchain.name in names] + holders)

    def _add_marked(self, folder: str) -> bool:
        found = marked(folder, self._home)
        return self._use([found] if found else [])

    def _add_unlisted(self, program: str, interpreters: list[str]) -> None:
        """It may be in another project, whose own agent wrote it. So only a Python is granted for where it leads."""
        folder = os.path.dirname(program)
        is_in_package = "/node_modules/" in program
        if (is_in_package or not self._add_marked(folder)) and not os.path.islink(program):
            self.reads += installation([program], self._home, self._writable, whole=is_in_package)
        self.reads += installation([program, *interpreters], self._home, [folder, *self._writable])

    def _follow(self, files: list[str]) -> None:
        """`files` are a program and its interpreters."""
        for at, file in enumerate(files):
            if passes_through(file, self._writable):
                return None
            for hop in filter(os.path.isfile, (*links_to(file), os.path.realpath(file))):
                if not (_is_in(hop, self._system) or self._add_listed(hop)):
                    return self._add_unlisted(hop, files[at + 1 :])
        return None

    def add(self, folders: list[str]) -> None:
        """`folders` are real paths, in none of which the agent can write."""
        listed = [folder for folder in folders if self._add_listed(folder)]
        for folder in folders:
            if folder not in listed and self._add_marked(folder):
                self._add_unlisted(f"{folder}/python", [])
        search_path = os.pathsep.join(folder for folder in folders if _is_in(folder, (*self._system, *self.reads)))
        for folder in (folder for folder in listed if not _is_in(folder, self._system)):
            for program in _programs(folder):
                self._follow(chain(program, search_path))


def _can_be_granted(path: str, home: str, kept_apart: Sequence[str]) -> bool:
    return (
        (os.path.isdir(path) or os.path.isfile(path))
        and not too_wide(path, "read", home)
        and not _is_in(path, places.credential_stores(home))
        and not any(overlap(path, tree) for tree in kept_apart)
        and as_text(path) == path
        and not re.search(r"[*?\[]", path)
    )


def _variables(used: list[Toolchain], visible: Sequence[str], workspace: str) -> dict[str, str]:
    env: dict[str, str] = {}
    for toolchain in used:
        if toolchain.variable and any(_is_in(path, visible) for path in toolchain.paths):
            env.setdefault(toolchain.variable, toolchain.root)
    if "MISE_DATA_DIR" in env:  # Its record of what is trusted is in the operator's home.
        env["MISE_TRUSTED_CONFIG_PATHS"] = workspace
    for name in _PASSED_ON:
        if os.path.isabs(value := os.environ.get(name, "")) and _is_in(f"{os.path.realpath(value)}/bin", visible):
            env[name] = os.path.realpath(value)
    if places.PLATFORM == "linux":  # LeakSanitizer needs ptrace, and fails a program at its exit if it has none.
        env["LSAN_OPTIONS"] = "detect_leaks=0"
    return env


def _settings(patterns: str, home: str, writable: Sequence[str]) -> str:
    """The text of the first of these files that exists."""
    for path in (path for pattern in patterns.split() for each in expanded(pattern, home) for path in glob.glob(each)):
        if os.path.isfile(path) and not passes_through(path, writable):
            with suppress(OSError):
                return Path(path).read_text(errors="replace")
    return ""


def _mise_versions(config: str) -> str:
    """Its `[tools]` with nothing but their versions, since `[env]` and a tool's options can hold tokens."""
    try:
        tools = tomllib.loads(config).get("tools")
    except tomllib.TOMLDecodeError:  # mise cannot read it either.
        return ""
    lines = []
    for name, wanted in tools.items() if isinstance(tools, dict) else ():
        choices = wanted if isinstance(wanted, list) else [wanted]
        versions = [str(each.get("version", "latest") if isinstance(each, dict) else each) for each in choices]
        if all(map(_PLAIN_NAME.fullmatch, (name, *versions))):
            lines.append(f"{json.dumps(name)} = {json.dumps(versions)}\n")
    return "".join(["[tools]\n", *lines])


def _versions(used: list[Toolchain], home: str, writable: Sequence[str]) -> dict[str, str]:
    files, names = {}, {toolchain.name for toolchain in used}
    if names & {"asdf", "mise"}:
        lines = [
            line.partition("#")[0].split() for line in _settings(f"~/{_TOOL_VERSIONS}", home, writable).split("\n")
        ]
        plain = [words for words in lines if words and all(map(_PLAIN_NAME.fullmatch, words))]
        files[_TOOL_VERSIONS] = "".join(" ".join(words) + "\n" for words in plain)
    if "mise" in names:
        patterns = "$MISE_GLOBAL_CONFIG_FILE $MISE_CONFIG_DIR/config.toml $XDG_CONFIG_HOME/mise/config.toml"
        files[_MISE_CONFIG] = _mise_versions(_settings(patterns, home, writable))
    return {name: text for name, text in files.items() if text}


def _broken_links(folders: Iterable[str], visible: Sequence[str]) -> list[str]:
    links = (program for folder in folders for program in _programs(folder) if os.path.islink(program))
    seen = (*places.SYSTEM, *visible)
    return [link for link in links if not all(_is_in(hop, seen) for hop in (*links_to(link), os.path.realpath(link)))]


def _advice(left_out: list[str], broken: list[str], home: str) -> list[str]:
    def listed(paths: list[str]) -> str:
        return ", ".join(dict.fromkeys(spelt(path, home) for path in paths))

    lines = []
    if _SNAPS in left_out:
        lines.append(f"{_SNAPS} is left out, since snap cannot start a program in a sandbox")
    if others := [folder for folder in left_out if folder != _SNAPS]:
        lines.append(
            f"these folders of PATH are left out: {listed(others)}; to grant one, add its real path to `read` and to "
            f"`PATH` in {CONFIG}"
        )
    if broken:
        lines.append(f"these links on PATH will not work until where they lead is in `read`: {listed(broken)}")
    return lines


def _crates(used: list[Toolchain], reads: list[str]) -> dict[str, str]:
    roots = [toolchain.root for toolchain in used if toolchain.name == "cargo"][:1]
    found = {f".cargo/{part}": os.path.realpath(f"{root}/{part}") for root in roots for part in ("registry", "git")}
    return {name: path for name, path in found.items() if path in reads}


def find_toolchains(home: str, workspace: str, harness_reads: list[str]) -> Toolchains:
    system = [os.path.realpath(tree) for tree in places.SYSTEM]
    agents_homes = [path for pattern in expanded("$XDG_DATA_HOME/enforcer", home) for path in glob.glob(pattern)]
    writable = [workspace, *map(os.path.realpath, agents_homes)]
    named = [folder for folder in os.get_exec_path() if os.path.isdir(folder)]
    real = {folder: os.path.realpath(folder) for folder in named if os.path.isabs(folder)}
    trusted = [*dict.fromkeys(path for folder, path in real.items() if not passes_through(folder, writable))]
    pythons = [path for venv in _VIRTUAL_ENVIRONMENTS if os.path.isfile(path := f"{workspace}/{venv}/bin/python")]

    search = _Search(home, writable, system)
    search.add(trusted)
    bases = [path for python in pythons for path in installation([python], home, writable)]
    kept_apart = [*writable, os.path.realpath(state_root())]
    wanted = [path for path in (*search.reads, *harness_reads, *bases) if not _is_in(path, system)]
    reads = outermost([path for path in wanted if _can_be_granted(path, home, kept_apart)])

    visible = [*system, *reads, workspace]
    granted = [path for path in real.values() if _is_in(path, visible)]
    with_granted_files = {os.path.dirname(path) for path in reads if os.path.isfile(path)}
    folders = [path for path in real.values() if path in granted or path in with_granted_files]
    env = {"PATH": os.pathsep.join(dict.fromkeys([*map(os.path.dirname, pythons), *folders, "/usr/bin", "/bin"]))}
    env |= _variables(search.used, visible, workspace)
    broken = _broken_links([folder for folder in trusted if folder in granted], visible)
    advice = _advice([folder for folder in named if real.get(folder) not in granted], broken, home)
    return Toolchains(reads, env, advice, _versions(search.used, home, writable), _crates(search.used, reads))


def prepare_new_home(found: Toolchains, agent_home: str, offline: bool) -> None:
    """Cargo must be able to write in its home. One that cannot download gets the operator's crates to read."""
    for name, text in found.versions.items():
        Path(agent_home, name).parent.mkdir(parents=True, exist_ok=True)
        Path(agent_home, name).write_text(text)
    for name, crates in found.crates.items() if offline else ():
        Path(agent_home, ".cargo").mkdir(exist_ok=True)
        Path(agent_home, name).symlink_to(crates)
