"""`python` and `python3`: Monty, an interpreter for part of Python, whose every file operation comes here."""

import asyncio
import urllib.error
import urllib.request
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from enforcer.sandbox.brokered.interpreters import python_sys
from enforcer.sandbox.brokered.interpreters.call import USAGE, Invocation
from enforcer.sandbox.brokered.interpreters.messages import MAX_FILE_BYTES
from enforcer.sandbox.brokered.interpreters.streams import in_thread

T = TypeVar("T")

_IGNORED = "BEISbdqsuO"
_REAL = "this is Monty, a part of Python with no packages; for the real one, give its path, such as .venv/bin/python"
_FETCH_SECONDS = 600


def fetch(url: str, method: str = "GET", headers: dict[str, str] | None = None, body: str | bytes | None = None) -> Any:
    """As in Box, a denial is a reply with the status 403."""
    if not url.startswith(("http://", "https://")):
        raise ValueError("fetch needs an http:// or https:// URL")
    request = urllib.request.Request(
        url, body.encode() if isinstance(body, str) else body, headers or {}, method=method
    )
    try:
        reply = urllib.request.urlopen(request, timeout=_FETCH_SECONDS)
    except urllib.error.HTTPError as error:
        reply = error
    except urllib.error.URLError as error:
        if "Tunnel connection failed: 403" not in str(error.reason):
            raise OSError(f"fetch failed: {error.reason}") from None
        return {"status": 403, "headers": {}, "body": "the gateway denied this connection"}
    with reply:
        if len(data := reply.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise OSError(f"the reply is over the limit of {MAX_FILE_BYTES:,} bytes")
        named = {name.lower(): value for name, value in reply.headers.items()}
        return {"status": reply.status, "headers": named, "body": data.decode(errors="replace")}


def _parsed(words: list[str]) -> tuple[str | None, list[str]]:
    """The text after `-c`, if there is one, and what `sys.argv` is."""
    while words and words[0].startswith("-") and words[0] != "-":
        word, words = words[0].lstrip("-" + _IGNORED) if words[0][1] != "-" else words[0], words[1:]
        if word[:1] == "c" and (word[1:] or words):
            return (word[1:], ["-c", *words]) if word[1:] else (words[0], ["-c", *words[1:]])
        if word[:1] in ("W", "X"):
            words = words if word[1:] else words[1:]
        elif word:
            raise ValueError(f"`-{word.lstrip('-')[:20]}` is not supported: {_REAL}")
    return None, words or [""]


def _interpret(call: Invocation, code: str, argv: list[str], wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> int:
    import pydantic_monty as monty

    from enforcer.sandbox.brokered.interpreters.python_files import System

    def show(stream: str, text: str) -> None:
        wait(_written(call, stream, text))

    limits: Any = {"max_suspensions": 1 << 30}
    policy: Any = {"sleep_system_max": float("inf")}
    try:
        with (
            monty.Monty(max_processes=1) as pool,
            pool.checkout(script_name=argv[0] or "<stdin>", limits=limits, os_policy=policy) as session,
        ):
            whole = wait(_read(call, False)) if "load(sys.stdin" in code else None  # Within `json`, it could not ask.
            functions = {"fetch": fetch, "_read": lambda is_line: wait(_read(call, is_line))}
            session.feed_run(python_sys.PRELUDE, inputs={"_argv": argv, "_whole": whole}, external_lookup=functions)
            session.feed_run(
                python_sys.renamed(code),
                external_lookup=functions,
                print_callback=show,
                cwd=call.directory,
                os=System(call),
            )
    except monty.MontyError as error:
        if isinstance(cause := error.exception(), SystemExit):
            text = str(cause.code if cause.code is not None else 0)
            if text.lstrip("-").isdecimal():
                return int(text)
            show("stderr", f"{text}\n")
            return 1
        display = getattr(error, "display", None)
        said = str(display() if display else error).replace(f"{python_sys.NAME}.", "sys.")
        show("stderr", f"{said}\n" + f"({_REAL})\n" * isinstance(cause, ImportError | AttributeError))
        return 1
    return 0


async def _read(call: Invocation, is_line: bool) -> str:
    source = await call.input.real()
    return (await (source.line() if is_line else source.whole())).decode(errors="replace")


async def _written(call: Invocation, stream: str, text: str) -> None:
    await (call.out if stream == "stdout" else call.err)(text.encode(errors="replace"))


async def run(call: Invocation) -> int:
    if call.argv[1:2] in (["-V"], ["--version"]):
        await call.out(b"Python 3.14 (Monty)\n")
        return 0
    try:
        code, argv = _parsed(call.argv[1:])
    except ValueError as error:
        return await call.fail(str(error), USAGE)
    if code is None and argv[0] in ("", "-"):
        code = (await (await call.input.real()).whole()).decode(errors="replace")
    elif code is None:
        try:
            code = call.files.read(call.path(argv[0])).decode("utf-8-sig", "replace")
        except OSError as error:
            return await call.fail(f"can't open file '{argv[0]}': {error.strerror}", USAGE)
    loop = asyncio.get_running_loop()
    return await in_thread(
        lambda: _interpret(call, code, argv, lambda work: asyncio.run_coroutine_threadsafe(work, loop).result())
    )
