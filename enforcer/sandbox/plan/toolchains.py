"""Where version managers and package managers install programs, and which of their files hold nobody's data."""

import glob
import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from ingest.paths import ancestors, passes_through, within


class Kind(Struct, frozen=True):
    name: str
    """Kinds of one name are granted together."""
    roots: str
    """Patterns, between spaces, which may start with `~` or with a variable of the operator's."""
    parts: str = "."
    """Patterns for what programs need in a root. Its settings, caches and logs can hold tokens."""
    variable: str | None = None
    """What tells its programs where the root is, since the agent has another home."""
    prefixes: str | None = None
    """A pattern for the installations in a root, each of which may have settings of its own."""
    is_standing: bool = False
    """Whether it is granted even if nothing on `PATH` leads to it."""


_PREFIX = "bin sbin lib lib64 libexec include share"
_VENV = f"{_PREFIX} pyvenv.cfg"
_CONDA = f"{_PREFIX} condabin compiler_compat shell ssl *-conda*-linux-* etc/fonts etc/profile.d"
_CONDA_ROOTS = "$MAMBA_ROOT_PREFIX $XDG_DATA_HOME/mamba ~/.conda " + " ".join(
    f"{folder}/{name}"
    for folder in ("~", "/opt")
    for name in ("conda", "anaconda3", "miniconda3", "miniforge3", "mambaforge", "micromamba")
)
_SETTINGS = ("etc/npmrc", "pip.conf", ".condarc", "condarc", ".mambarc", "conda-meta/state", "pkgs/urls.txt")
"""Of an installation. They can hold a registry's token."""

KINDS = (
    Kind("pyenv", "$PYENV_ROOT ~/.pyenv", ".", "PYENV_ROOT", "versions/*", is_standing=True),
    Kind("nvm", "$NVM_DIR ~/.nvm $XDG_CONFIG_HOME/nvm", ".", "NVM_DIR", "versions/*/*", is_standing=True),
    Kind("cargo", "$CARGO_HOME ~/.cargo", "bin registry git", is_standing=True),
    Kind("cargo", "$RUSTUP_HOME ~/.rustup", ".", "RUSTUP_HOME", is_standing=True),
    Kind("uv", "$UV_PYTHON_INSTALL_DIR $XDG_DATA_HOME/uv/python", ".", "UV_PYTHON_INSTALL_DIR", is_standing=True),
    Kind("uv", "$UV_TOOL_DIR $XDG_DATA_HOME/uv/tools", is_standing=True),
    Kind("uv", "~/.local/bin", "uv uvx", is_standing=True),
    Kind("mise", "$MISE_DATA_DIR $XDG_DATA_HOME/mise", "bin installs plugins shims", "MISE_DATA_DIR", "installs/*/*"),
    Kind(
        "asdf",
        "$ASDF_DATA_DIR ~/.asdf $ASDF_DIR",
        "bin lib libexec installs plugins shims defaults version.txt",
        "ASDF_DATA_DIR",
        "installs/*/*",
    ),
    Kind("volta", "$VOLTA_HOME ~/.volta", "bin tools layout.v*", "VOLTA_HOME", "tools/image/*/*"),
    Kind("fnm", "$FNM_DIR $XDG_DATA_HOME/fnm ~/.fnm", "fnm aliases node-versions", "FNM_DIR", "node-versions/*/*"),
    *(
        Kind(name, f"${root} ~/.{name}", "bin libexec plugins shims version versions *.d", root, "versions/*")
        for name, root in (("rbenv", "RBENV_ROOT"), ("nodenv", "NODENV_ROOT"), ("goenv", "GOENV_ROOT"))
    ),
    Kind("sdkman", "$SDKMAN_DIR ~/.sdkman", "candidates"),
    Kind(
        "homebrew",
        "$HOMEBREW_PREFIX /home/linuxbrew/.linuxbrew ~/.linuxbrew",
        f"{_PREFIX} opt Cellar Caskroom etc/openssl@3 etc/ca-certificates",
    ),
    Kind("bun", "$BUN_INSTALL ~/.bun", "bin install/global/node_modules"),
    Kind("deno", "$DENO_INSTALL $DENO_INSTALL_ROOT ~/.deno", "bin"),
    Kind("pnpm", "$PNPM_HOME $XDG_DATA_HOME/pnpm ~/Library/pnpm", ".", prefixes="nodejs/*"),
    Kind("pixi", "$PIXI_HOME ~/.pixi", "bin envs", prefixes="envs/*"),
    Kind("pipx", "$PIPX_HOME/shared $XDG_DATA_HOME/pipx/shared ~/.local/pipx/shared", "lib"),
    Kind("go", "$GOPATH/bin $GOBIN ~/go/bin"),
    Kind("go", "$GOROOT", "bin lib pkg src go.env VERSION"),
    Kind("user", "$PYTHONUSERBASE ~/.local", "lib/python*/site-packages", "PYTHONUSERBASE"),
    Kind("user", "~/.local/bin $XDG_BIN_HOME $PYTHONUSERBASE/bin $PIPX_BIN_DIR $UV_TOOL_BIN_DIR"),
)

SEPARATE = (
    Kind("conda", " ".join(f"{root} {root}/envs/*" for root in _CONDA_ROOTS.split()), _CONDA),
    Kind("pipx", "$PIPX_HOME/venvs/* $XDG_DATA_HOME/pipx/venvs/* ~/.local/pipx/venvs/*", _VENV),
    Kind("sdk", "~/sdk/go*"),
    Kind("snap", "/snap/*/*[0-9]"),
)
"""Each root of these is granted without the others, though with the `KINDS` of its name."""

MARKED = {
    "conda-meta": _CONDA,
    "pyvenv.cfg": _VENV,
    "lib/python*/os.py": _PREFIX,
    "lib/node_modules": "bin include lib/node_modules",
    "pkg/tool": "bin lib pkg src go.env VERSION",
    "lib/jvm.cfg": "bin conf include jmods lib release",
    "boot/plexus-classworlds*": "bin boot lib conf/logging",
}
"""An installation that can be anywhere is known by one of these, and needs those parts."""


class Toolchain(Struct, frozen=True):
    name: str
    root: str
    paths: tuple[str, ...]
    """Like `root`, they are real."""
    variable: str | None = None

    def holds(self, path: str) -> bool:
        return any(within(path, tree) for tree in self.paths)


def expanded(pattern: str, home: str) -> list[str]:
    """The pattern, with its start filled in; nothing if that is a variable with no path in it."""
    start, slash, rest = pattern.partition("/")
    usual = {"~": home, "$XDG_DATA_HOME": f"{home}/.local/share", "$XDG_CONFIG_HOME": f"{home}/.config"}
    if not start:
        return [pattern]
    given = [value for value in os.environ.get(start[1:], "").split(os.pathsep) if os.path.isabs(value)]
    return [glob.escape(value) + slash + rest for value in given or filter(None, [usual.get(start)])]


def _matches(root: str, patterns: str) -> list[str]:
    return [path for part in patterns.split() for path in sorted(glob.glob(f"{glob.escape(root)}/{part}"))]


def _without(tree: str, settings: list[str]) -> Iterator[str]:
    """The fewest paths that cover all else in `tree`. No grant can name a link, so those beside the way are lost."""
    if not any(within(path, tree) for path in settings):
        yield tree
    elif tree not in settings:
        for path in sorted(entry.path for entry in os.scandir(tree) if not entry.is_symlink()):
            yield from _without(path, settings)


def _installed(kind: Kind, home: str, writable: Sequence[str]) -> Iterator[Toolchain]:
    patterns = [filled for pattern in kind.roots.split() for filled in expanded(pattern, home)]
    for root in (root for pattern in patterns for root in sorted(glob.glob(pattern))):
        parts = [os.path.realpath(part) for part in _matches(root, kind.parts) if not passes_through(part, writable)]
        named = " ".join(f"{kind.prefixes}/{name}" for name in _SETTINGS) if kind.prefixes else ""
        settings = [*map(os.path.realpath, _matches(root, named))]
        if paths := tuple(path for part in parts for path in _without(part, settings)):
            yield Toolchain(kind.name, os.path.realpath(root), paths, kind.variable)


def installed(kinds: Sequence[Kind], home: str, writable: Sequence[str]) -> list[Toolchain]:
    """Nothing that is reached through a `writable` tree is taken, since an agent may have put a link there."""
    return [*dict.fromkeys(found for kind in kinds for found in _installed(kind, home, writable))]


def standing(home: str, writable: Sequence[str]) -> list[Toolchain]:
    return installed([kind for kind in KINDS if kind.is_standing], home, writable)


def marked(folder: str, home: str) -> Toolchain | None:
    """The installation of which this real path is the folder of programs. No link in it is followed."""
    root, name = os.path.split(folder)
    if name not in ("bin", "sbin", "condabin") or within(home, root):
        return None
    parts = next((parts for mark, parts in MARKED.items() if _matches(root, mark)), None)
    if parts is None and any(above in ("/opt", f"{home}/.local") for above in ancestors(root)):
        parts = _PREFIX
    paths = tuple(path for path in _matches(root, parts or "") if not os.path.islink(path))
    return Toolchain(root, root, paths) if paths else None
