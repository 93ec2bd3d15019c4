"""Every command goes through `run`, which has it decided before anything else is done."""

import asyncio
import errno
from collections.abc import Awaitable, Callable

from msgspec import structs

from enforcer.sandbox.brokered.interpreters import curl, extras, host, python, shell, utilities
from enforcer.sandbox.brokered.interpreters import messages as m
from enforcer.sandbox.brokered.interpreters.call import BROKEN_PIPE, NOT_FOUND, NOT_STARTED, Invocation
from enforcer.sandbox.brokered.interpreters.names import PYTHONS, SHELLS
from enforcer.sandbox.brokered.interpreters.remote import Files

_OWN: dict[str, Callable[[Invocation], Awaitable[int]]] = {
    **dict.fromkeys(SHELLS, shell.run),
    **dict.fromkeys(PYTHONS, python.run),
    **extras.COMMANDS,
    "curl": curl.run,
}


async def _inside(call: Invocation, name: str) -> int:
    try:
        return await (_OWN[name](call) if name in _OWN else utilities.run(call, name)) % 256
    except BrokenPipeError:
        return BROKEN_PIPE
    except OSError as error:
        return await call.fail(": ".join(filter(None, (error.filename, error.strerror))))


async def run(call: Invocation) -> int:
    try:
        begun = m.Begun(*call.remote.ask(m.Begin(call.files.by, call.argv, call.directory, call.env.get("PATH", ""))))
    except OSError as error:
        is_missing = error.errno == errno.ENOENT
        why = "command not found" if is_missing and "/" not in call.argv[0] else error.strerror
        await call.err(f"bash: {call.argv[0]}: {why}\n".encode())
        return NOT_FOUND if is_missing else NOT_STARTED
    argv = ["bash", *begun.script, *call.argv[1:]] if begun.script else call.argv
    call, status = structs.replace(call, argv=argv, files=Files(call.remote, begun.number)), -1
    if begun.inside is None:
        return await host.run(call)
    try:
        status = await _inside(call, begun.inside)
    except asyncio.CancelledError:
        status = 128 + host.last_signal
        raise
    finally:
        call.files.close_all()
        call.remote.ask(m.End(begun.number, status))
    return status
