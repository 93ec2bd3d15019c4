"""One of bashkit's utilities, in an interpreter of its own, so that its file operations are known to be its."""

import shlex

from msgspec import structs

from enforcer.sandbox.brokered.interpreters.call import Invocation
from enforcer.sandbox.brokered.interpreters.machine import Bashkit, as_function, builtins
from enforcer.sandbox.brokered.interpreters.names import FILTERS, INSIDE
from ingest.tools.programs import WITH_OPERANDS, files_of
from ingest.tools.words import Word

_STARTING = ("awk", "find", "xargs")
"""These start other commands."""
_FINDING = ("find", "xargs")
"""These also start programs, which bashkit would read as scripts of its own unless they see files as a shell does."""
_ALWAYS_READING = ("tr", "xargs", "patch")


def _reads_input(call: Invocation, name: str) -> bool:
    """bashkit waits for the end of any input that it is given, so an alias's own is given only where it is wanted."""
    words = call.argv[1:]
    if name in _ALWAYS_READING or "-" in words or "/dev/stdin" in words or "/dev/fd/0" in words:
        return True
    if name == "dd" or (name == "jq" and {"-n", "--null-input"} & {*words}):
        return name == "dd" and not any(word.startswith("if=") for word in words)
    if name in WITH_OPERANDS:
        return not any(use == "read" for use, _ in files_of(name, [*map(Word, words)], lambda _: False))
    return not any(call.files.mode(call.path(word)) for word in words if word and not word.startswith("-"))


async def run(call: Invocation, name: str) -> int:
    is_fed = name in FILTERS
    if is_fed:
        call = structs.replace(call, input=await call.input.real())
        is_fed = (
            _reads_input(call, name)
            if call.input.descriptor is not None
            else not (call.input.is_empty and name == "rg")
        )
    command, others, prelude = shlex.join(["command", name, *call.argv[1:]]), frozenset[str](), ""
    if name in _STARTING:
        others, prelude = (
            (builtins()[1] | builtins()[0] & INSIDE | INSIDE) - {name},
            "".join(map(as_function, ("bash", "sh", name))),
        )
    return await Bashkit(call, name in _FINDING, others).execute(f"{prelude}{'__input | ' * is_fed}{command}")
