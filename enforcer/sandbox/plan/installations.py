"""Finds a command: its file, the interpreters that it needs, and the installations that they belong to."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from enforcer.sandbox.plan import places
from enforcer.sandbox.plan.grants import too_wide
from enforcer.sandbox.plan.toolchains import Toolchain, standing
from ingest.paths import ancestors, links_to, passes_through, within

HEAD_BYTES = 256
"""As much of a script as the kernel reads."""
MAX_INTERPRETERS = 5


def interpreter_of(head: bytes) -> list[str]:
    """The interpreter that a script names, and its one argument if it has one; or nothing."""
    head = head[:HEAD_BYTES].ljust(HEAD_BYTES, b"\0")
    if not re.match(rb"#![ \t]*[^ \t\0\n]+[ \t\0\n]", head):  # A name that may have been cut short is not tried.
        return []
    line = head[:-1].partition(b"\n")[0].rstrip(b" \t").partition(b"\0")[0]
    return [*map(os.fsdecode, re.split(rb"[ \t]+", line[2:].lstrip(b" \t"), maxsplit=1))]


def found_by_env(interpreter: list[str]) -> str | None:
    """The program that a line such as `#!/usr/bin/env node` asks for."""
    words = interpreter[1].split() if interpreter[1:] and os.path.basename(interpreter[0]) == "env" else []
    return next((word for word in words if not word.startswith("-") and "=" not in word), None)


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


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
        if not (following and os.path.isabs(following) and _is_program(following)):
            break
        files.append(following)
    return files


def _toolchain(file: str, home: str, known: list[Toolchain]) -> list[str]:
    """The toolchain or the Python that `file` is part of. These hold nobody's data."""
    if names := {toolchain.name for toolchain in known if toolchain.holds(file)}:
        return [path for toolchain in known if toolchain.name in names for path in toolchain.paths]
    prefix = Path(file).parent.parent
    is_python = Path(file).name.startswith("python") and any(prefix.glob("lib/python*/os.py"))
    return [str(prefix / "bin"), str(prefix / "lib")] if is_python and not within(home, str(prefix)) else []


def _trees(file: str, home: str, known: list[Toolchain]) -> list[str]:
    if toolchain := _toolchain(file, home, known):
        return toolchain
    if packages := [above for above in ancestors(file) if above.endswith("/node_modules")]:
        return packages[-1:]
    prefix, folder = os.path.split(os.path.dirname(file))
    if folder != "bin" or within(home, prefix) or prefix == os.path.join(home, ".local"):
        return []
    # A project may have a `bin` too, so only the parts that programs load are taken.
    return [os.path.join(prefix, part) for part in ("bin", "lib", "lib64", "libexec", "share", "pyvenv.cfg")]


def installation(files: list[str], home: str, writable: Sequence[str], whole: bool = True) -> list[str]:
    """The real paths of a `chain`'s files and, if `whole`, of what they need in order to run.

    An agent may have planted a link or a `#!` line in a `writable` tree, so only a toolchain is granted by one.
    """
    found, is_trusted, known = [], True, standing(home, writable)
    for file in files:
        real = os.path.realpath(file)
        is_trusted = is_trusted and not passes_through(file, writable)
        if is_trusted:
            hops = [hop for hop in (*links_to(file), real) if whole and os.path.isfile(hop)]
            found += [real, *(tree for hop in hops for tree in _trees(hop, home, known))]
        elif not passes_through(real, writable) and (toolchain := _toolchain(real, home, known)):
            found += toolchain if whole else [real]
    stores = places.credential_stores(home)
    plain = [path for path in found if os.path.exists(path) and os.path.realpath(path) == path]
    return outermost([p for p in plain if not (too_wide(p, "read", home) or any(within(p, store) for store in stores))])


def outermost(paths: list[str]) -> list[str]:
    return sorted({path for path in paths if not any(path != other and within(path, other) for other in paths)})
