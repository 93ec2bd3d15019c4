"""A tool call's requests, by its harness's table. Any other tool is a `tool:call`, or by its name an `mcp:call`."""

import re

from ingest.harnesses import HARNESSES
from ingest.inputs import tool_inputs
from ingest.tools.call import Effect, NotUnderstood, ToolCall
from ingest.tools.machine import AgentMachine
from ingest.tools.mappers import Mapper, json_arguments, on_mcp


def plain_call(call: ToolCall) -> Effect:
    return Effect("tool:call", tool_inputs(tool=call.tool, arguments=json_arguments(call.arguments)))


def server_and_tool(call: ToolCall) -> tuple[str | None, str]:
    named = re.fullmatch(r"mcp__(.+?)__(.+)", call.tool, re.DOTALL) if call.harness else None
    return (named[1], named[2]) if named else (None, call.tool)


def whole_call(call: ToolCall) -> Effect:
    server, tool = server_and_tool(call)
    return on_mcp(server, "tools/call", tool=tool, arguments=call.arguments) if server else plain_call(call)


def is_mapped(call: ToolCall) -> bool:
    """Whether other requests take the place of its `tool:call`."""
    return bool(call.harness and call.tool in HARNESSES[call.harness].tools)


def mapper_of(call: ToolCall) -> Mapper | None:
    if call.harness is None:
        return None
    harness = HARNESSES[call.harness]
    if side_effects := harness.side_effects.get(call.tool):
        return lambda call, machine: [plain_call(call), *side_effects(call, machine)]
    return harness.tools.get(call.tool)


def mapped(mapper: Mapper, call: ToolCall, machine: AgentMachine) -> list[Effect] | NotUnderstood:
    try:
        return mapper(call, machine)
    except NotUnderstood as error:
        return error
    except (OSError, ValueError) as error:
        return NotUnderstood(f"Its paths cannot be looked up: {error}")


def effects(call: ToolCall, machine: AgentMachine) -> list[Effect] | NotUnderstood:
    """A call that raises nothing else, such as a line with no command in it, is a `tool:call` too."""
    mapper = mapper_of(call)
    return (mapper and mapped(mapper, call, machine)) or [whole_call(call)]
