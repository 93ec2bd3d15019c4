"""Which tool or MCP server a program's start is, if any.

As in Box, the agent's PATH starts with a link for each stdio MCP server, named after its program.
"""

import os
from collections.abc import Iterable

from enforcer.config.shape import INTERPRETERS
from enforcer.config.variables import SHELL
from enforcer.sandbox.judge import Denied
from enforcer.sandbox.plan.places import OWN
from enforcer.sandbox.plan.planner import Spec

FOLDER = f"{OWN}/bin"


def add_aliases(agent: Spec, specs: Iterable[Spec]) -> None:
    """For kernel mediation, in which the shell is the system's own."""
    agent.env = {name: value.replace(SHELL, "/bin/bash") for name, value in agent.env.items()}
    programs = [spec.program for spec in specs if spec.timeout]
    links = {f"{FOLDER}/{name}": path for path in programs if (name := os.path.basename(path)) not in INTERPRETERS}
    agent.links |= links
    agent.env["PATH"] = f"{FOLDER}{os.pathsep}" * bool(links) + agent.env["PATH"]


def chosen(specs: list[Spec], executed: str, argv: list[str]) -> Spec | None:
    """Of those whose program this is, the one with the most arguments, all of which start `argv`.

    Through an alias that is one server's alone, the arguments do not matter, unless the config names the program by its
    path: that may be an interpreter which the agent has other uses for.
    """
    if fitting := [spec for spec in specs if spec.argv[1:] == argv[1 : len(spec.argv)]]:
        return max(fitting, key=lambda spec: len(spec.argv))
    match [spec for spec in specs if spec.timeout and executed == f"{FOLDER}/{os.path.basename(spec.program)}"]:
        case [server] if "/" not in server.argv[0] or not argv[1:]:
            return server
    return None


def why_not(tools: list[Spec]) -> str:
    tables = ", ".join(f"`[{tool.where}]`" for tool in tools)
    return f"It runs only as {tables}, and these are not the arguments named there"


def with_server(denial: Denied, tool: Spec | None) -> Denied:
    if tool and tool.timeout:
        denial.reason = f'MCP server "{tool.tool}" may not start: {denial.reason}'
    return denial
