"""One command, as whatever runs it gets it."""

import os
from collections.abc import Awaitable, Callable

from msgspec import Struct, structs

from enforcer.sandbox.brokered.interpreters.remote import Files, Remote
from enforcer.sandbox.brokered.interpreters.streams import Input, Write

USAGE, NOT_STARTED, NOT_FOUND, BROKEN_PIPE = 2, 126, 127, 141


class Invocation(Struct, frozen=True):
    argv: list[str]
    env: dict[str, str]
    directory: str
    input: Input
    out: Write
    err: Write
    remote: Remote
    files: Files
    """Its own, once it has been allowed. Before that, its parent's."""
    runner: "Callable[[Invocation], Awaitable[int]]"

    async def run(self, argv: list[str], **changes: object) -> int:
        """Has another command decided, and runs it."""
        return await self.runner(structs.replace(self, argv=argv, **changes))

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    async def fail(self, message: str, status: int = 1) -> int:
        await self.err(f"{os.path.basename(self.argv[0])}: {message}\n".encode(errors="replace"))
        return status
