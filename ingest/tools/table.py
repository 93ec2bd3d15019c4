"""Which tool of which harness raises which requests. Any other is a `tool:call`, or by its name an `mcp:call`."""

import re
import shlex
from collections.abc import Callable
from typing import Any, TypeAlias

from ingest.tools.call import MAX_EFFECTS, Effect, NotUnderstood, ToolCall
from ingest.tools.effects import on_file, on_url
from ingest.tools.loose_json import canonical_json
from ingest.tools.machine import Machine
from ingest.tools.programs import Use

Mapper: TypeAlias = Callable[[ToolCall, Machine], list[Effect]]

_PATCHED = re.compile(r"\*\*\* (Add File|Update File|Delete File|Move to): *+(.*)")
_PATCH_USES: dict[str, tuple[Use, ...]] = {
    "Add File": ("write",),
    "Update File": ("read", "write"),
    "Delete File": ("delete",),
    "Move to": ("move", "write"),
}


def _optional(call: ToolCall, *names: str) -> Any:
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def _text(call: ToolCall, *names: str, default: str | None = None) -> str:
    found = _optional(call, *names)
    if not isinstance(found := default if found is None else found, str):
        raise NotUnderstood(f"`{call.tool}` needs `{names[0]}` as a string")
    return found


def _path(use: Use, name: str, call: ToolCall, machine: Machine) -> list[Effect]:
    return on_file(use, machine.home + name[1:] if f"{name}/".startswith("~/") else name, call.cwd, machine)


def _file(name: str, *uses: Use, default: str | None = None) -> Mapper:
    return lambda call, machine: [
        effect for use in uses for effect in _path(use, _text(call, name, default=default), call, machine)
    ]


def _shell(call: ToolCall, machine: Machine) -> list[Effect]:
    from ingest.tools.shell import effects_of

    words, folder = _optional(call, "command", "cmd"), _text(call, "workdir", default="")
    is_argv = isinstance(words, list) and all(isinstance(word, str) for word in words)
    line = shlex.join(words) if is_argv else _text(call, "command", "cmd")
    cwd = folder if folder.startswith("/") else call.cwd and f"{call.cwd}/{folder}".removesuffix("/" * (not folder))
    return effects_of(line, cwd, machine, is_bash=call.harness != "strands")


def _patch(call: ToolCall, machine: Machine) -> list[Effect]:
    patch = call.arguments if isinstance(call.arguments, str) else _text(call, "command", "input", "patch")
    named = [found.groups() for line in patch.split("\n") if (found := _PATCHED.match(line.strip()))]
    if not 0 < len(named) <= MAX_EFFECTS:
        raise NotUnderstood(f"A patch must name 1 to {MAX_EFFECTS:,} files")
    effects = []
    for (verb, name), (following, _) in zip(named, [*named[1:], ("", "")], strict=True):
        for use in ("read", "move") if following == "Move to" else _PATCH_USES[verb]:
            effects += on_file(use, name, call.cwd, machine)
    return effects


def _editor(call: ToolCall, machine: Machine) -> list[Effect]:
    uses: dict[str, tuple[Use, ...]] = {"view": ("read",), "create": ("write",)}
    return _file("path", *uses.get(_text(call, "command"), ("read", "write")))(call, machine)


def _fetch(call: ToolCall, _: Machine) -> list[Effect]:
    body = _text(call, "body", default="").encode(errors="replace")
    return on_url(_text(call, "method", default="GET"), _text(call, "url"), len(body))


TOOLS: dict[str, dict[str, Mapper]] = {
    "claude-code": {
        "Bash": _shell,
        "Monitor": _shell,
        "Read": _file("file_path", "read"),
        "Write": _file("file_path", "write"),
        "Edit": _file("file_path", "read", "write"),
        "MultiEdit": _file("file_path", "read", "write"),
        "NotebookRead": _file("notebook_path", "read"),
        "NotebookEdit": _file("notebook_path", "read", "write"),
        "Grep": _file("path", "read", default="."),
        "Glob": _file("path", "list", default="."),
        "LS": _file("path", "list", default="."),
        "WebFetch": _fetch,
    },
    "codex": {
        **dict.fromkeys(("Bash", "exec_command", "shell", "shell_command"), _shell),
        "apply_patch": _patch,
        "view_image": _file("path", "read"),
    },
    "strands": {
        "shell": _shell,
        "read": _file("path", "read"),
        "write": _file("path", "write"),
        "edit": _file("path", "read", "write"),
        "file_editor": _editor,
        "http_request": _fetch,
        "web_fetch": _fetch,
    },
}


def json_arguments(arguments: Any) -> dict[str, str]:
    return {} if arguments is None else {"arguments": canonical_json(arguments)}


def plain_call(call: ToolCall) -> Effect:
    return Effect("tool:call", {"tool": call.tool} | json_arguments(call.arguments))


def server_and_tool(call: ToolCall) -> tuple[str | None, str]:
    named = re.fullmatch(r"mcp__(.+?)__(.+)", call.tool, re.DOTALL) if call.harness else None
    return (named[1], named[2]) if named else (None, call.tool)


def is_mapped(call: ToolCall) -> bool:
    return call.tool in TOOLS.get(call.harness or "", ())


def effects(call: ToolCall, machine: Machine) -> list[Effect] | NotUnderstood:
    """A call that raises nothing else, such as a line with no command in it, is a `tool:call` too."""
    server, tool = server_and_tool(call)
    if server:
        inputs = {"server": server, "method": "tools/call", "tool": tool}
        return [Effect("mcp:call", inputs | json_arguments(call.arguments))]
    mapper = TOOLS.get(call.harness or "", {}).get(call.tool)
    try:
        return (mapper and mapper(call, machine)) or [plain_call(call)]
    except NotUnderstood as error:
        return error
    except (OSError, ValueError) as error:
        return NotUnderstood(f"Its paths cannot be looked up: {error}")
