"""A server and a client from the official SDK. As a script: `serve [whole]`, or `exercise MODE (URL | COMMAND...)`."""

import asyncio
import json
import os
import sys
from typing import Literal

from mcp import Client, MCPError, StdioServerParameters
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel

BIG = 10_000_000
PAGE = 3


class Customer(BaseModel):
    name: str
    sensitive: bool


class Patient(BaseModel):
    name: str
    age: int
    note: str


class Address(BaseModel):
    city: str
    kind: Literal["home", "work"] = "home"


class Paged(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        result, start = await super()._handle_list_tools(ctx, params), int((params and params.cursor) or 0)
        following = str(start + PAGE) if result.tools[start + PAGE :] else None
        return result.model_copy(update={"tools": result.tools[start : start + PAGE], "next_cursor": following})


def make_server(is_paged=True):
    server, seen, crowd = (Paged if is_paged else MCPServer)("crm", log_level="CRITICAL"), [], asyncio.Barrier(20)

    @server.tool(name="read-customer")
    def read_customer(name: str) -> Customer:
        return Customer(name=name, sensitive=name == "ann")

    @server.tool()
    def pay(amount: float, to: Address, memo: int | str | None = None) -> str:
        seen.append(amount)
        return f"{amount} to {to.city}"

    @server.tool()
    async def together(number: int) -> int:
        await crowd.wait()
        return number

    @server.tool()
    async def slow(ctx: Context) -> str:
        try:
            await ctx.report_progress(1, 2)
            await asyncio.sleep(60)
        finally:
            seen.append("cancelled")
        return "late"

    @server.tool(structured_output=False)
    def big() -> str:
        return "x" * BIG

    @server.tool()
    def history() -> str:
        return json.dumps(seen)

    @server.tool()
    async def echo(text: str) -> str:
        return text

    @server.tool()
    def patient() -> Patient:
        return Patient(name="Zoë Doe", age=47, note="Zoë Doe is on +1 415 555 0132")

    @server.resource("file:///notes/{name}")
    def note(name: str) -> str:
        return f"note {name}"

    return server


async def text(client, tool, **arguments):
    try:
        return (await client.call_tool(tool, arguments)).content[0].text
    except MCPError as error:
        return f"{error.code} {error.message}"


async def exercise(server, mode, can_cancel=True):
    async with Client(server, mode=mode) as client:
        found = {"unlisted": await text(client, "pay", amount=0.5, to={"city": "Oslo"}, memo=7)}
        page, found["pages"] = await client.list_tools(), 1
        while page.next_cursor:
            page, found["pages"] = await client.list_tools(cursor=page.next_cursor), found["pages"] + 1
        found["denied"] = await text(client, "pay", amount=100.01, to={"city": "Oslo"}, memo="rent")
        found["missing"] = await text(client, "drop_tables")
        found["together"] = await asyncio.gather(*(text(client, "together", number=n) for n in range(20)))
        found["big"] = len(await text(client, "big"))
        found["note"] = (await client.read_resource("file:/x/../notes/%61")).contents[0].text
        if can_cancel:
            progressed = asyncio.Event()

            async def progress(*_):
                progressed.set()

            call = asyncio.create_task(client.call_tool("slow", {}, progress_callback=progress))
            await progressed.wait()
            call.cancel()
            while "cancelled" not in await text(client, "history"):
                await asyncio.sleep(0.1)
        found["history"] = json.loads(await text(client, "history"))
        for name in ("bob", "ann"):
            await client.call_tool("read-customer", {"name": name})
            found[f"after {name}"] = await text(client, "echo", text="hello")
    return found


async def main(mode, *command):
    stdio = StdioServerParameters(command=command[0], args=list(command[1:]), env=dict(os.environ))
    async with asyncio.timeout(80):
        print(json.dumps(await exercise(command[0] if "://" in command[0] else stdio, mode)))


if __name__ == "__main__":
    make_server(is_paged=not sys.argv[2:]).run() if sys.argv[1] == "serve" else asyncio.run(main(*sys.argv[2:]))
