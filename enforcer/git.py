"""Asks Git about the project in the current directory, outside any sandbox."""

import os
import shutil
import subprocess


def outside_search_path() -> str:
    """`PATH` without the project's own directories, such as an active virtual environment: an agent writes those."""
    project = os.getcwd().rstrip("/") + "/"
    folders = (folder for folder in os.get_exec_path() if os.path.isabs(folder))
    return os.pathsep.join(f for f in folders if not any(f"{p}/".startswith(project) for p in (f, os.path.realpath(f))))


def git(*arguments: str) -> str:
    """What it prints, or nothing if it fails or is absent."""
    program = shutil.which("git", path=outside_search_path())
    if not program:
        return ""
    command = [program, "-c", "core.fsmonitor=false", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return "" if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")
