"""The MCP broker against the SDK's own round trip, and the installed hook against an empty Python."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack

from mcp import Client, StdioServerParameters

from tests.benchmarks.measure import Result, in_turn, seconds
from tests.helpers import mcp_sdk
from tests.helpers.support import ENFORCER, ROOT, Server, run, sql

POLICY = (ROOT / "examples/customer_mail.dw").read_text()
TYPED = 'forbid (principal, action == crm::Action::"echo", resource) when { context.input.text like "*secret*" };'
ROUNDS, CALLS = 20, 100


async def _round_trips(commands):
    """The median of each. They take turns, so that a busy moment cannot favour one."""
    times = [[] for _ in commands]
    async with AsyncExitStack() as stack:
        servers = [StdioServerParameters(command=first, args=rest) for first, *rest in commands]
        clients = [await stack.enter_async_context(Client(server)) for server in servers]
        for _ in range(ROUNDS):
            for client, own in zip(clients, times, strict=True):
                for _ in range(CALLS):
                    started = time.perf_counter()
                    result = await client.call_tool("echo", {"text": "hello"})
                    own.append(time.perf_counter() - started)
                    assert result.content[0].text == "hello"
    return [1e3 * statistics.median(own) for own in times]


def _serving(folder, name, policy):
    (file := folder / f"{name}.dw").write_text(policy)
    return Server(file, folder / name).ready()


def broker(folder):
    server, direct = _serving(folder, "broker", POLICY + TYPED), [sys.executable, mcp_sdk.__file__, "serve", "whole"]
    try:
        brokered = [ENFORCER, "mcp", "--name", "crm", "--state", str(server.state), "--", *direct]
        ours, peer = asyncio.run(_round_trips([brokered, direct]))
    finally:
        server.stop()
    assert sql(server.state, "SELECT count(output) AS n FROM tool_actions") == [{"n": ROUNDS * CALLS}]
    yield Result("An MCP tool call through the broker, against the SDK alone", ours, peer, "ms", at_most=1.25)


def hook(folder):
    server, settings = _serving(folder, "hook", POLICY), folder / "settings.json"
    line = {"command": "git status --short && grep -rn TODO src | head -20 > todo.txt"}
    call = json.dumps({"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": line, "cwd": str(folder)})

    def timed(command, **options):
        return lambda: seconds(lambda: subprocess.run(command, check=True, capture_output=True, **options))

    try:
        run("hook", "install", "claude-code", "--settings", settings, "--state", server.state)
        installed = json.loads(settings.read_text())["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
        ours, peer = in_turn(
            40, timed(installed, shell=True, input=call.encode()), timed([sys.executable, "-c", "pass"])
        )
    finally:
        server.stop()
    yield Result(
        "The installed hook on a shell line, against `python -c pass`", ours * 1e3, peer * 1e3, "ms", at_most=3
    )
