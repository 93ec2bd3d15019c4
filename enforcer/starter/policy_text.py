"""The `policy.dw` that `init` writes."""

import os
from collections.abc import Iterable, Sequence

from enforcer.config.locating import CONFIG, POLICY
from enforcer.sandbox import places
from enforcer.starter.harness import SETTINGS
from enforcer.starter.survey import Survey
from ingest.paths import spelt
from ingest.text import quote

_CHANGES = ("fs:write", "fs:delete", "fs:move")
# Git runs what these say, for the operator too, outside any sandbox.
_GIT = (
    *(".git", ".git/config", ".git/hooks", ".git/hooks/*", ".git/*commondir", ".git/*config.worktree"),
    *(".git/modules/*/config", ".git/modules/*/hooks", ".git/modules/*/hooks/*"),
)
_TAINT = """\
// Rules can look back. This one stops all connections, and with them DNS queries,
// for a day once a customer's file has been read:
//
// @id("customer_data_stays")
// forbid (principal, action == Box::Action::"net:connect", resource)
// when temporal { formerly within 1d Box::Action::"fs:read"::response{ input.path like "*/customers/*" } };
"""


def _rule(effect: str, id_: str, note: str, actions: Sequence[str], *clauses: tuple[str, Iterable[str]]) -> str:
    names = [f'Box::Action::"{action}"' for action in actions]
    scope = f"action == {names[0]}" if len(names) == 1 else "action in [\n  " + ",\n  ".join(names) + "\n]"
    head = f'// {note}\n@id("{id_}")' if effect == "permit" else f'@id("{id_}")\n@description({quote(note)})'
    bodies = "".join(f"\n{word} {{\n  " + " ||\n  ".join(tests) + "\n}" for word, tests in clauses)
    return f"{head}\n{effect} (principal, {scope}, resource){bodies};\n"


def _like(field: str, *patterns: str) -> list[str]:
    return [f"context.input.{field} {'like' if '*' in text else '=='} {quote(text)}" for text in patterns]


def _under(field: str, path: str, home: str, rest: str = "/*") -> str:
    start = quote(spelt(path, home))[:-1].replace("*", "\\*")
    return f'context.input.{field} like {start}{rest}"'


def _is(field: str, path: str, home: str) -> str:
    return f"context.input.{field} == {quote(spelt(path, home))}"


def _programs(paths: Iterable[str], home: str) -> list[str]:
    return [(_is if os.path.isfile(path) else _under)("program_path", path, home) for path in dict.fromkeys(paths)]


def _files(found: Survey, may_change: bool) -> list[str]:
    home, workspace = found.home, found.workspace
    project = "when", [_is("path", workspace, home), _under("path", workspace, home)]

    def anywhere(*names: str) -> list[str]:
        return [_under("path", workspace, home, f"*/{name}") for name in names]

    git = anywhere(*_GIT) + ([_is("path", found.hooks, home), _under("path", found.hooks, home)] if found.hooks else [])
    settings = anywhere(*SETTINGS)
    outside = "can run commands outside the sandbox, so the operator changes them."
    return [
        _rule("permit", "project_read", "Read and list the project.", ["fs:read"], project),
        *[_rule("permit", "project_change", "Change the project.", _CHANGES, project)] * may_change,
        _rule(
            "forbid",
            "no_env_files",
            "A .env file holds credentials. Ask the operator for what you need from it.",
            ["fs:read", *_CHANGES],
            ("when", _like("path", "*/.env") + anywhere(".env.*")),
            ("unless", _like("path", "*.example", "*.sample", "*.template")),
        ),
        _rule("forbid", "git_settings", f"Git's config and hooks {outside}", _CHANGES, ("when", git)),
        _rule(
            "forbid",
            "sandbox_settings",
            "A later run may load this file.",
            _CHANGES,
            ("when", anywhere(CONFIG, POLICY)),
        ),
        _rule("forbid", "harness_settings", f"A harness's settings {outside}", _CHANGES, ("when", settings)),
    ]


def _commands(found: Survey, may_run: bool) -> list[str]:
    if may_run:
        system = [os.path.realpath(tree) for tree in ("/usr", "/bin", "/sbin", "/nix/store") if os.path.isdir(tree)]
        trees = [tree for tree in system if not tree.startswith("/usr/")]
        paths = [*trees, *found.toolchains.reads, found.workspace, found.agent_home, places.SCRATCH[0]]
        note = "The system's programs, the toolchains', and those that the agent builds."
        return [
            _rule("permit", "utilities", "The shell, Python, and utilities such as cat and grep.", ["shell:exec"]),
            _rule("permit", "programs", note, ["shell:spawn"], ("when", _programs(paths, found.home))),
        ]
    interpreters = [
        f"(context.input has program_path && {test})" for test in _like("program_path", "*/python*", "*/lua*")
    ]
    note = "Git, programs that search and compare, and the harness's own. What they do to files is still decided."
    helpers = "when", _programs(found.helpers, found.home) or ["false"]
    return [
        _rule("permit", "utilities", "The shell, and utilities such as cat.", ["shell:exec"], ("unless", interpreters)),
        _rule("permit", "helpers", note, ["shell:spawn"], helpers),
    ]


def _network(id_: str, whose: str, hosts: Sequence[str]) -> list[str]:
    named = "when", _like("host", *hosts)
    return [
        _rule("permit", f"{id_}_connect", f"Connect to {whose},", ["net:connect"], named),
        _rule("permit", f"{id_}_request", "and make requests there.", ["http:request"], named),
    ]


def policy_text(found: Survey, autonomy: str, hosts: Sequence[str]) -> str:
    rules = [*_files(found, autonomy != "read"), *_commands(found, autonomy in ("run", "network"))]
    rules += _network("model", "the model's API", found.harness.hosts) if found.harness.hosts else []
    rules += _network("hosts", "these hosts", hosts) if hosts else []
    note = "Tools that a hook or a framework reports. Inside `enforcer run`, what they do is decided too."
    rules.append(_rule("permit", "tools", note, ["tool:call"]))
    head = "// What no `permit` covers is denied, and a `forbid` beats any `permit`. Try `enforcer check`.\n"
    return "\n".join([head, *rules, _TAINT])
