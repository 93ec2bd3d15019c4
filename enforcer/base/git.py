"""Asks Git about the project in the current directory, outside any sandbox."""

import os
import shutil

from ingest.errors import StateError

_SECONDS = 30


def outside_search_path() -> str:
    """`PATH` without the project's own directories, such as an active virtual environment: an agent writes those."""
    project = os.getcwd().rstrip("/") + "/"
    folders = (folder for folder in os.get_exec_path() if os.path.isabs(folder))
    return os.pathsep.join(f for f in folders if not any(f"{p}/".startswith(project) for p in (f, os.path.realpath(f))))


def git(*arguments: str) -> str:
    """What it prints, or nothing if it fails or is absent."""
    import subprocess  # A run may never need it.

    program = shutil.which("git", path=outside_search_path())
    if not program:
        return ""
    # The repository's config may be an agent's. With these, no command that only reads will start what that names.
    command, env = [program, "-c", "core.fsmonitor=false", *arguments], os.environ | {"GIT_ALLOW_PROTOCOL": ""}
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise StateError(f"`git {arguments[0]}` took over {_SECONDS} seconds; is a file in .git a FIFO?") from None
    return "" if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def config_entries(program: str, config: bytes) -> list[tuple[str, str]] | None:
    """Each key and value, as Git reads them; or None if it cannot. Git sees no repository, and follows no `include`."""
    import subprocess

    command, env = [program, "config", "--file", "-", "--no-includes", "--list", "-z"], {"GIT_DIR": os.devnull}
    done = subprocess.run(command, input=config, capture_output=True, check=False, cwd="/", env=env)
    entries = (os.fsdecode(entry).partition("\n") for entry in done.stdout.split(b"\0")[:-1])
    return None if done.returncode else [(key, value) for key, _, value in entries]
