"""What `init` needs to know of the project's Git repository."""

import os
from pathlib import Path

from msgspec import Struct

from enforcer.base.git import git
from enforcer.config.location import CONFIG, POLICY
from enforcer.sandbox.plan.grants import too_wide
from enforcer.sandbox.plan.installations import outermost
from ingest.git_index import read_regular
from ingest.paths import ancestors, passes_through, spelt, within

_TEMPLATE = ".config/git/template"


class Repository(Struct, frozen=True):
    trees: list[str] = []
    """What Git needs outside the workspace: the rest of the work tree, and the Git directory."""
    directory: str | None = None
    """The Git directory, if it is outside the workspace."""
    settings: list[str] = []
    """The project's own files and folders that Git has been told to obey: its hooks, and configs that are included."""
    reads: list[str] = []
    """The operator's own ignore file."""
    env: dict[str, str] = {}
    advice: list[str] = []


def _path_from(*arguments: str) -> str:
    return os.path.realpath(found) if (found := git(*arguments)) else ""


def _leads_back(top: str, directory: str) -> bool:
    """Whether `directory` is really this work tree's. An agent may have written a `.git` that names another's."""
    if os.path.isdir(dot_git := f"{top}/.git"):
        return directory == dot_git
    own = _path_from("rev-parse", "--git-dir")
    if within(own, top):
        return False
    if own != directory:
        record = read_regular(f"{own}/gitdir", 4096) if os.path.dirname(own) == f"{directory}/worktrees" else None
        return bool(record) and os.path.realpath(os.path.join(own, os.fsdecode(record or b"").strip())) == dot_git
    return bool(named := git("config", "--local", "core.worktree")) and os.path.realpath(f"{own}/{named}") == top


def _problem(top: str, directory: str, outside: list[str], home: str, workspace: str) -> str | None:
    if top != next((folder for folder in (workspace, *ancestors(workspace)) if os.path.lexists(f"{folder}/.git")), ""):
        return f"its config names another work tree, {top}"
    if wide := next((tree for tree in outside if too_wide(tree, "governed", home)), None):
        return f"{wide} {too_wide(wide, 'governed', home)}"
    if ".git/" not in f"{directory}/":
        return f"the name of {directory} does not end in .git, so the pack `git` would not guard it"
    return None if _leads_back(top, directory) else f"{directory} does not name {top} as its work tree"


def _ignore_file(home: str, writable: list[str]) -> str | None:
    """Only the operator's own config can name it. A repository's may have been written by an agent."""
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config", "git/ignore")
    named = (git("config", scope, "--includes", "--path", "core.excludesFile") for scope in ("--global", "--system"))
    path = next(filter(None, named), default)
    is_usable = os.path.isabs(path) and os.path.isfile(path) and not passes_through(path, writable)
    return os.path.realpath(path) if is_usable else None


def write_template(agent_home: str) -> None:
    """For a repository that the agent makes in the workspace. It cannot read these two, so `git add -A` would fail."""
    (exclude := Path(agent_home, _TEMPLATE, "info/exclude")).parent.mkdir(parents=True)
    exclude.write_text(f"/{CONFIG}\n/{POLICY}\n")


def _environment(ignore_file: str | None, template: str | None) -> dict[str, str]:
    """The operator's own config may hold tokens, so only a few settings are passed on."""
    env: dict[str, str] = {}
    for part in ("name", "email"):
        if value := git("config", f"user.{part}"):
            env |= {f"GIT_{role}_{part.upper()}": value for role in ("AUTHOR", "COMMITTER")}
    settings = {"init.defaultBranch": git("config", "init.defaultBranch"), "init.templateDir": template or ""}
    if not git("config", "--local", "core.excludesFile"):
        settings["core.excludesFile"] = ignore_file or ""
    # This is how Git passes `-c` on. The numbered variables have KEY in their names, and a harness may drop those.
    quoted = ["'{}={}'".format(key, value.replace("'", r"'\''")) for key, value in settings.items() if value]
    return env | ({"GIT_CONFIG_PARAMETERS": " ".join(quoted)} if quoted else {})


def _settings(top: str, directory: str, workspace: str) -> list[str]:
    """The config is read as a file, since an agent can damage a repository so that Git does not find it."""
    config = "config", "--file", f"{directory}/config", "--includes", "--path"
    hooks = git(*config, "core.hooksPath") or git("config", "--path", "core.hooksPath")
    listed = git(*config, "-z", "--get-regexp", r"^include(if\..*)?\.path$").split("\0")
    paths = [os.path.join(directory, entry.partition("\n")[2]) for entry in listed if entry]
    lines = git("worktree", "list", "--porcelain").splitlines()
    trees = [top, *(line.removeprefix("worktree ") for line in lines if line.startswith("worktree "))]
    paths += [os.path.join(tree, hooks) for tree in trees if hooks]
    # Husky's hooks, in `.husky/_`, only start the scripts beside that folder.
    real = (os.path.realpath(path.removesuffix("/_")) for path in paths)
    return sorted({path for path in real if path != workspace and (within(path, workspace) or within(path, directory))})


def find_repository(home: str, workspace: str, agent_home: str) -> Repository:
    top, directory = _path_from("rev-parse", "--show-toplevel"), _path_from("rev-parse", "--git-common-dir")
    template = os.path.join(agent_home, _TEMPLATE)
    has_template = os.path.isdir(template) or not os.path.lexists(agent_home)
    ignore_file = _ignore_file(home, [workspace, agent_home])
    reads = [ignore_file] if ignore_file else []
    env = _environment(ignore_file, template if has_template and not top else None)
    if not (top and within(workspace, top)):
        return Repository([], None, _settings(workspace, f"{workspace}/.git", workspace), reads, env)
    settings = _settings(top, directory, workspace)
    if not (outside := outermost([tree for tree in (top, directory) if not within(tree, workspace)])):
        return Repository([], None, settings, reads, env)
    if problem := _problem(top, directory, outside, home, workspace):
        return Repository([], None, settings, reads, env, [f"warning: Git will not work in the sandbox: {problem}"])
    advice = [f"for Git's sake, the agent may also read {', '.join(spelt(tree, home) for tree in outside)}"]
    return Repository(outside, None if within(directory, workspace) else directory, settings, reads, env, advice)
