"""Finds a command: its file, the interpreters that it needs, and the installations that they belong to."""

import os
import re
import shutil

from enforcer.sandbox.grants import too_wide
from enforcer.sandbox.paths import ancestors, links_to, within

HEAD_BYTES = 256
"""As much of a script as the kernel reads."""
MAX_INTERPRETERS = 5

TOOLCHAINS = {
    "pyenv": (".pyenv",),
    "nvm": (".nvm",),
    # Not all of `.cargo`, which holds registry tokens.
    "cargo": (".cargo/bin", ".cargo/registry", ".cargo/git", ".rustup"),
    "uv": (".local/share/uv/python", ".local/share/uv/tools", ".local/bin/uv", ".local/bin/uvx"),
}


def interpreter_of(head: bytes) -> list[str]:
    """The interpreter that a script names, and its one argument if it has one; or nothing."""
    match = re.match(
        rb"#![ \t]*([^ \t\0\n]+)[ \t]*([^\0\n]*)", head[: HEAD_BYTES - 1].partition(b"\n")[0].rstrip(b" \t")
    )
    return [os.fsdecode(part) for part in match.groups() if part] if match else []


def found_by_env(interpreter: list[str]) -> str | None:
    """The program that a line such as `#!/usr/bin/env node` asks for."""
    words = interpreter[1].split() if interpreter[1:] and os.path.basename(interpreter[0]) == "env" else []
    return next((word for word in words if not word.startswith("-") and "=" not in word), None)


def chain(program: str, search_path: str) -> list[str]:
    """`program` and its interpreters, as they are spelt."""
    files = [program]
    while len(files) <= MAX_INTERPRETERS:
        try:
            with open(files[-1], "rb") as file:
                interpreter = interpreter_of(file.read(HEAD_BYTES))
        except OSError:
            break
        name = found_by_env(interpreter)
        following = shutil.which(name, path=search_path) if name else next(iter(interpreter), None)
        if not (following and os.path.isabs(following) and os.path.isfile(following)):
            break
        files.append(following)
    return files


def toolchains(home: str) -> dict[str, list[str]]:
    """The real paths of those that are installed."""
    found = {
        name: [os.path.realpath(path) for part in parts if os.path.exists(path := os.path.join(home, part))]
        for name, parts in TOOLCHAINS.items()
    }
    return {name: paths for name, paths in found.items() if paths}


def _trees(file: str, home: str) -> list[str]:
    for paths in toolchains(home).values():
        if any(within(file, path) for path in paths):
            return paths
    if packages := [above for above in ancestors(file) if above.endswith("/node_modules")]:
        return packages[-1:]
    prefix, folder = os.path.split(os.path.dirname(file))
    # A project or `~/.local` may have a `bin` too, so only the parts that programs load are taken.
    if folder == "bin" and os.path.exists(os.path.join(prefix, "pyvenv.cfg")):
        return [prefix]
    if folder == "bin" and not within(home, prefix) and prefix != os.path.join(home, ".local"):
        return [os.path.realpath(os.path.join(prefix, part)) for part in ("bin", "lib", "lib64", "libexec", "share")]
    return []


def installation(files: list[str], home: str) -> list[str]:
    """The real paths of what these programs need in order to run."""
    hops = [hop for file in files for hop in (*links_to(file), os.path.realpath(file)) if os.path.isfile(hop)]
    trees = [tree for hop in hops for tree in _trees(hop, home)]
    safe = [tree for tree in trees if os.path.exists(tree) and not too_wide(tree, "read", home)]
    return outermost([*safe, *map(os.path.realpath, files)])


def outermost(paths: list[str]) -> list[str]:
    return sorted({path for path in paths if not any(path != other and within(path, other) for other in paths)})
