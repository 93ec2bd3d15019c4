"""The built-in actions: Strands Box's, under Box's names so that its policies load unchanged, and `tool:call`."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

NAMESPACE = "Box"
ACTION_TYPE = f"{NAMESPACE}::Action"


class Verb(Struct, frozen=True):
    input: str
    output: str | None
    target: tuple[str, ...]
    """What a denial says the action was on: input fields and the punctuation between them. `a|b` is the first there."""


_ENUMS = {
    "FsReadOperation": ("read_content", "read_metadata", "enumerate", "read_link", "change_dir", "exec"),
    "FsWriteOperation": ("write_content", "create_dir", "set_permissions", "symlink"),
    "FsDeleteOperation": ("remove_file", "remove_dir"),
    "FsMoveOperation": ("rename",),
    "FsOtherOperation": ("other",),
    "FsResponseResult": ("completed", "descriptor_issued", "indeterminate"),
}
_COMMAND = "command: String, program: String, arg1?: String, arg2?: String, arg_count: Long, cwd: String"

VERBS = {
    **{
        f"fs:{name}": Verb(f"path: String, operation: Fs{name.title()}Operation", "result: FsResponseResult", ("path",))
        for name in ("read", "write", "delete", "move", "other")
    },
    "net:connect": Verb(
        "host: String, port: Long, ip?: String, ip4?: String, ip6?: String", None, ("host", ":", "port")
    ),
    "http:request": Verb(
        "host: String, port: Long, method: String, path: String, body_bytes: Long, intercepted: Bool",
        "status: Long",
        ("host", ":", "port", "path"),
    ),
    "shell:exec": Verb(_COMMAND, "status: Long", ("program",)),
    "shell:spawn": Verb(
        f"{_COMMAND}, program_path: String, credential_reads?: Set<String>", "status: Long", ("program_path",)
    ),
    "mcp:call": Verb(
        "server: String, method: String, tool?: String, prompt?: String, uri?: String",
        None,
        ("server", "/", "tool|prompt|uri|method"),
    ),
    "tool:call": Verb("tool: String", None, ("tool",)),
}


def _action(name: str, verb: Verb) -> str:
    output = f"    output?: {{ {verb.output} }},\n" if verb.output else ""
    context = f"    input: {{ {verb.input} }},\n{output}    sessionId: String\n"
    return (
        f'action "{name}" appliesTo {{\n  principal: Agent,\n  resource: Resource,\n  context: {{\n{context}  }}\n}};'
    )


def _enum(name: str, ids: tuple[str, ...]) -> str:
    return f"entity {name} enum [" + ", ".join(f'"{id_}"' for id_ in ids) + "];"


ACTION_SCHEMA = "\n".join(
    [
        f"namespace {NAMESPACE} {{",
        "entity Agent, Resource;",
        *(_enum(name, ids) for name, ids in _ENUMS.items()),
        *(_action(name, verb) for name, verb in VERBS.items()),
        "}\n",
    ]
)


def event_schema(principal: str) -> str:
    """The three usual kinds of event, with `principal` as the declaration of who called."""
    ids = f"{principal}, callerResource: resourceType(A), requestId: String, sessionId: String"
    return (
        f"decision event <A>::request {{ ...inputs(A), {ids} }}\n"
        f"event <A>::response {{ ...inputs(A), ...outputs(A), {ids} }}\n"
        f"event <A>::error {{ ...inputs(A), {ids} }}\n"
    )


# Nothing is pinned, so history spans sessions; and a taint may last a year.
EVENT_SCHEMA = "max_window = 365d\n" + event_schema("callerPrincipal: principalType(A)")


def target(action_type: str, action: str, inputs: object) -> str:
    """What an action was on, such as a path or `host:port`; for an action that is not built in, its name."""
    verb = VERBS.get(action) if action_type == ACTION_TYPE else None
    if verb is None or not isinstance(inputs, dict):
        return action
    text = ""
    for part in verb.target:
        value = part if len(part) == 1 else inputs[part] if part in inputs else _first(inputs, part.split("|"))
        if not isinstance(value, str | int):
            return text.rstrip(":/") or action
        text += str(value)
    return text


def _first(inputs: Mapping[str, Any], names: list[str]) -> object:
    return next((inputs[name] for name in names if name in inputs), None)
