"""A `box.toml` as a `Config`. Everything that can be refused without looking at the file system is refused here."""

import os
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from enforcer.config import routes, telemetry
from enforcer.config.limits import Limits, limits
from enforcer.config.location import box_dir_and_policy
from enforcer.config.protect import protect
from enforcer.config.table import Table, path_problem
from enforcer.config.variables import NAME, TELEMETRY, expanded, reserved
from ingest.errors import InputError
from ingest.text import quote, shorten
from ingest.tools.typed import TAKEN, namespace

_LABEL = r"[A-Za-z0-9._-]{1,32}"
_LISTS = ("read", "write", "read_file", "write_file", "list", "deny")
_AGENT_LISTS = ("metadata", "exec", "governed")
_PROCESS_KEYS = ("command", "workspace", "env", "filesystem", "network", "file-watching", "experimental-features")
INTERPRETERS = ("zsh", "bash", "sh", "python", "python3")
_MCP_SECONDS = 30
_ALWAYS_ON = "native-filesystem-policy"


class Grant(Struct, frozen=True):
    kind: str
    """The name of its list."""
    path: str
    """As it was written."""


class Process(Struct, frozen=True):
    where: str
    command: tuple[str, ...] = ()
    workspace: str | None = None
    env: dict[str, str] = {}
    grants: tuple[Grant, ...] = ()
    timeout: int = 0
    """Only an MCP server has one."""


class Config(Struct, frozen=True):
    file: str
    name: str
    box_dir: str
    policy: str | None
    agent: Process
    tools: dict[str, Process]
    egress: routes.Egress
    servers: dict[str, Process | routes.Remote]
    spawn: Process
    """Only its grants count."""
    unbuilt: tuple[str, ...]
    """The tables and keys that ask for something that this version cannot do."""
    limits: Limits


def _labelled(top: Table, key: str) -> Iterator[tuple[str, Table]]:
    tables = top.table(key)
    for label in tables:
        if not _is_label(label):
            raise tables.error(label, "must be named with 1 to 32 letters, digits, `.`, `_` or `-`")
        yield label, tables.table(label)


def _is_label(text: str) -> bool:
    return bool(re.fullmatch(_LABEL, text)) and text not in (".", "..")


def _grants(table: Table, is_agent: bool, *more: str) -> tuple[Grant, ...]:
    grants = []
    for kind in table.only(*_LISTS, *_AGENT_LISTS, *more):
        if kind in _AGENT_LISTS and not is_agent:
            raise table.error(kind, "is only for `[agent]`")
        seen = set()
        for path in table.strings(kind):
            glob = "is a pattern; name a file or a directory" if re.search(r"[*?\[]", path) else None
            if problem := path_problem(path) or glob or ("is there twice" if path in seen else None):
                raise table.error(kind, f"has {quote(shorten(path, 200))}, which {problem}")
            seen.add(path)
            grants.append(Grant(kind, path))
    return tuple(grants)


def _command(table: Table, required: bool) -> tuple[str, ...]:
    if required:
        table.need("command", list)
    elif "command" not in table:
        return ()
    program, *arguments = table.strings("command") or ("",)
    if not program:
        raise table.error("command", "is empty")
    if "${" in program or ("/" in program and not os.path.isabs(program)):
        raise table.error("command", "must start with an absolute path or a bare name, with no `~` or `${`")
    arguments = [expanded(argument) for argument in arguments]
    if any("${" in argument for argument in arguments):
        raise table.error("command", f"may use only these variables: {', '.join(f'${{{n}}}' for n in TELEMETRY)}")
    return program, *arguments


def _environment(table: Table) -> dict[str, str]:
    for name in table:
        if not re.fullmatch(NAME, name):
            raise table.error(name, "is not the name of a variable")
        if why := reserved(name):
            raise table.error(name, f"cannot be set: {why}")
        if name in ("HOME", "TMPDIR") and not os.path.isabs(table.need(name, str)):
            raise table.error(name, "must be an absolute path, with no `~`")
    return {name: table.need(name, str) for name in table}


def _experiments(table: Table, unbuilt: list[str], *others: str) -> None:
    features = table.table("experimental-features").only(_ALWAYS_ON, *others)
    unbuilt += [features.place(key) for key in features if features.need(key, bool) and key != _ALWAYS_ON]


def _process(table: Table, unbuilt: list[str], *more_keys: str) -> Process:
    is_agent = table.only(*_PROCESS_KEYS, *more_keys).where == "agent"
    network = table.table("network").only("contain_egress")
    if is_agent and "contain_egress" in network:
        raise network.error("contain_egress", "is only for tools and MCP servers: the agent is always contained")
    if network.get("contain_egress", bool) is False:
        unbuilt.append(network.place("contain_egress"))
    table.get("file-watching", bool)  # It is for macOS.
    _experiments(table, unbuilt)
    workspace = table.get("workspace", str)
    if workspace is not None and not os.path.isabs(workspace):
        raise table.error("workspace", "must be an absolute path, with no `~`")
    grants = _grants(table.table("filesystem"), is_agent)
    return Process(table.where, _command(table, not is_agent), workspace, _environment(table.table("env")), grants)


def _agent(table: Table, unbuilt: list[str]) -> Process:
    for ingress in table.tables("ingress"):
        ingress.only("listen", "workload_port").need("listen", str)
        ingress.need("workload_port", int)
        unbuilt.append(ingress.where)
    return _process(table, unbuilt, "ingress")


def _tool(table: Table, unbuilt: list[str]) -> Process:
    if "grammar" in table:
        keys = "format", "version", "name", "program", "effects", "global", "shell"
        unbuilt.append(table.table("grammar").only(*keys).where)
    return _process(table, unbuilt, "grammar")


def _route(table: Table, sources: tuple[str, ...]) -> routes.Route:
    table.only("destinations", "protocol", "secret", "backends").choice("protocol", "http")
    for backend in table.tables("backends"):
        backend.only("url", "auth").need("url", str)
    if "backends" not in table:
        table.need("secret", dict)
    return routes.route(table, sources)


def server_name_problem(name: str) -> str | None:
    if not _is_label(name):
        return "must be 1 to 32 letters, digits, `.`, `_` or `-`"
    return f"cannot be `{name}`, which is the namespace of other actions" if namespace(name) in TAKEN else None


def _server_tables(top: Table, kind: str) -> Iterator[tuple[str, Table, int]]:
    """Those of one type, each with its time limit."""
    spaces: dict[str, str] = {}
    for label, table in _labelled(top, "mcp"):
        if (first := spaces.setdefault(namespace(label), label)) != label:
            raise top.table("mcp").error(label, f"would share the namespace `{namespace(label)}` with `mcp.{first}`")
        if problem := server_name_problem(label):
            raise top.table("mcp").error(label, problem)
        if not 0 < (timeout := table.need("timeout", int) if "timeout" in table else _MCP_SECONDS) <= 10**9:
            raise table.error("timeout", "must be a number of seconds, from 1")
        if table.choice("type", "stdio", "http", required=True) == kind:
            yield label, table, timeout


def _local_servers(top: Table, tools: dict[str, Process], unbuilt: list[str]) -> dict[str, Process]:
    servers: dict[str, Process] = {}
    owners = {tool.command: tool.where for tool in tools.values()}
    for label, table, timeout in _server_tables(top, "stdio"):
        server = _process(table, unbuilt, "type", "argument_wildcards", "timeout")
        if server.command[0] in INTERPRETERS:
            raise table.error("command", f"cannot start with `{server.command[0]}`; give the program's absolute path")
        if (other := owners.setdefault(server.command, server.where)) != server.where:
            raise table.error("command", f"is also that of `{other}`, so a start could be either's")
        servers[label] = structs.replace(server, timeout=timeout)
    return servers


def _settings(top: Table, unbuilt: list[str]) -> None:
    top.get("file-attributes", bool)  # It is for macOS.
    _experiments(top, unbuilt, "tool-grammars", "ingress", "secret-sources")
    shell = (
        top.table("limits")
        .only("shell", *Limits.__struct_fields__)
        .table("shell")
        .only("timeout", "max_input", "max_output", "max_stdin")
    )
    for key in shell:
        least = int(key in ("timeout", "max_stdin"))
        if not (key == "timeout" and shell.raw(key) is False) and shell.need(key, int) < least:
            raise shell.error(key, f"must be at least {least}")
        unbuilt.append(shell.place(key))
    for _, table in _labelled(top, "secret-source"):
        unbuilt.append(
            table.only("protocol", "command", "output", "pass-env", "pass-secret-env", "reads", "deny").where
        )


def _egress(top: Table, unbuilt: list[str]) -> routes.Egress:
    gateway, found = top.table("gateway").only("upgrade_http", "private_hosts"), []
    unbuilt += [gateway.place("upgrade_http")] * bool(gateway.strings("upgrade_http"))
    sources, servers = tuple(top.table("secret-source")), []
    for _, table in _labelled(top, "egress"):
        found.append(_route(table, sources))
        unbuilt += [table.place("backends")] * ("backends" in table)
    for label, table, timeout in _server_tables(top, "http"):
        route = routes.route(table.only("type", "destinations", "secret", "timeout"), sources)
        servers.append(routes.Remote(label, route, timeout))
    routes.refuse_overlaps(top.file, found, [server.route for server in servers])
    found += [server.route for server in servers if server.route.secret]
    for route in found:
        if route.secret and (route.secret.scheme not in ("env", "aws") or route.secret.name[:1] in ("", "@")):
            unbuilt.append(f"{route.where}.secret.ref")
    targets = [telemetry.target(table, top.need("box_dir", str), unbuilt) for _, table in _labelled(top, "telemetry")]
    protected = tuple(protect(label, table) for label, table in _labelled(top, "protect"))
    return routes.Egress(tuple(found), routes.private_hosts(gateway), tuple(servers), tuple(targets), protected)


def refuse_unbuilt(file: str, unbuilt: Sequence[str]) -> None:
    if unbuilt:
        names = ", ".join(f"`{name}`" for name in unbuilt)
        raise InputError(f"{file}: this version of enforcer cannot run {names}, and will not run without")


def read_egress(file: str) -> routes.Egress:
    """The part of a config that is for `serve`."""
    unbuilt: list[str] = []
    egress = _egress(_top(file), unbuilt)
    refuse_unbuilt(file, unbuilt)
    return egress


def _top(file: str) -> Table:
    return Table.read(file).only(
        *("name", "box_dir", "policy", "agent", "tool", "egress", "mcp", "telemetry", "spawn", "protect"),
        *("file-attributes", "limits", "gateway", "experimental-features", "secret-source"),
        *("packs", "disabled_rules"),
    )


def read_config(file: str) -> Config:
    top = _top(file)
    if not _is_label(name := top.need("name", str)):
        raise top.error("name", "must be 1 to 32 letters, digits, `.`, `_` or `-`")
    box_dir, policy = box_dir_and_policy(top)
    unbuilt: list[str] = []
    _settings(top, unbuilt)
    agent = _agent(top.table("agent"), unbuilt)
    tools = {label: _tool(table, unbuilt) for label, table in _labelled(top, "tool")}
    egress = _egress(top, unbuilt)
    servers: dict[str, Process | routes.Remote] = {**_local_servers(top, tools, unbuilt)}
    servers |= {server.name: server for server in egress.servers}
    for table in egress.protect:
        if unknown := table.servers - servers.keys():  # Else a slip of the pen would leave a server unprotected.
            raise top.table("protect").error(table.name, f"names `mcp:{min(unknown)}`, which has no `[mcp]` table")
    spawn = Process(
        "spawn", grants=_grants(top.table("spawn").only("filesystem").table("filesystem"), False, "unchanged")
    )
    return Config(
        file, name, box_dir, policy, agent, tools, egress, servers, spawn, tuple(unbuilt), limits(top.table("limits"))
    )
