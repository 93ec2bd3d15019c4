"""`bash`, `sh` and `zsh`, which are all bashkit. No start-up file is read."""

import os
import re
import shlex
from contextlib import suppress

from bashkit import BashError

from enforcer.sandbox.brokered.interpreters.call import NOT_FOUND, NOT_STARTED, USAGE, Invocation
from enforcer.sandbox.brokered.interpreters.machine import INPUT, Bashkit, as_function, builtins
from enforcer.sandbox.brokered.interpreters.names import INSIDE
from enforcer.sandbox.brokered.interpreters.pipes import holding

Commands = list[tuple[str | None, list[str | None]]]

_VERSION = b"GNU bash, version 5.2 (enforcer's brokered shell, which is bashkit)\n"
_IGNORED = ("--login", "--noprofile", "--norc", "--noediting", "--posix", "--no-rcs", "--no-globalrcs")
_NESTED = ("bash", "sh")
_PRELUDE = (
    "".join(map(as_function, _NESTED))
    + 'read() { if __has_token line; then builtin read "$@" < <(__input line "$@"); else builtin read "$@"; fi; }; '
    + 'mapfile() { if __has_token; then builtin mapfile "$@" < <(__input all); else builtin mapfile "$@"; fi; }; '
    + 'umask() { builtin umask "$@" && __umask "$(builtin umask)"; }; '
    + f'readarray() {{ mapfile "$@"; }}; exec 0<{INPUT}; '
)


def _options(words: list[str]) -> tuple[str, list[str], list[str]]:
    """The letters that say what to run, the commands that set the other options, and the operands."""
    letters, settings = "", list[str]()
    while words and words[0][:1] in ("-", "+"):
        word, words = words[0], words[1:]
        if word in ("-", "--"):
            break
        if word.startswith("--") and word not in _IGNORED:
            raise ValueError(f"{word}: this option is not supported")
        for letter in "" if word in _IGNORED else word[1:]:
            if letter in "oO" and words:
                setting = f"set {word[0]}o" if letter == "o" else f"shopt {'-s' if word[0] == '-' else '-u'}"
                settings, words = [*settings, f"{setting} {shlex.quote(words[0])}"], words[1:]
            elif letter in "abefhmuvxBCEHPT":
                settings.append(f"set {word[0]}{letter}")
            elif letter in "cilns":
                letters += letter
            else:
                raise ValueError(f"{word[0]}{letter}: invalid option")
    return letters, settings, words


def _hidden_shell(commands: Commands) -> str | None:
    """A form by which a script would reach bashkit's own `bash`, whose start is not decided."""
    for name, arguments in commands:
        words = [word for word in arguments if not (word or "").startswith("-") and word not in ("command", "builtin")]
        if name in ("command", "builtin") and words and words[0] in _NESTED and not {"-v", "-V"} & {*arguments}:
            return f"{name} {words[0]}"
        if name == "unset" and (found := next((word for word in words if word in _NESTED), None)):
            return f"unset {found}"
    return None


def _programs(call: Invocation, commands: Commands) -> list[str]:
    """Only those that are there. bashkit would say of any other that it is, and treat a function as it treats them."""
    names = {name for name, _ in commands if name} - builtins()[0] - builtins()[1] - INSIDE
    folders = [*map(call.path, call.env.get("PATH", "").split(os.pathsep))]
    return [name for name in names if "/" in name or any(call.files.mode(f"{folder}/{name}") for folder in folders)]


async def _converse(call: Invocation, machine: Bashkit) -> int:
    """A line at a time, with no editing and no job control."""
    await machine.execute(_PRELUDE)
    status, text = 0, ""
    while True:
        await call.err(b"> " if text else b"brokered$ ")
        if not (line := (await call.input.line()).decode(errors="replace")):
            return status
        try:
            machine.analysed(text := text + line)
        except BashError as error:
            if any(word in str(error).lower() for word in ("end of", "eof", "unterminated", "expected '")):
                continue
        if text.split()[:1] == ["exit"]:
            return int(text.split()[1]) if text.split()[1:] and text.split()[1].isdecimal() else status
        status, text = await _checked(call, machine, text, f"exec 0<{INPUT}; {holding(text)}"), ""


async def _checked(call: Invocation, machine: Bashkit, script: str, whole: str) -> int:
    commands: Commands = []
    with suppress(BashError):  # Running it will say what is wrong.
        commands = machine.analysed(script)
    machine.learn(_programs(call, commands))
    if form := _hidden_shell(commands):
        return await call.fail(
            f"`{form}` cannot be decided in a brokered run; write just `{form.split()[1]}`", NOT_STARTED
        )
    return await machine.execute(whole, may_read=bool(re.search(r"\bread\b", script)))


async def run(call: Invocation) -> int:
    if "--version" in call.argv[1:2]:
        await call.out(_VERSION)
        return 0
    try:
        letters, settings, words = _options(call.argv[1:])
    except ValueError as error:
        return await call.fail(str(error), USAGE)
    machine, name = Bashkit(call, True, (builtins()[1] | INSIDE) - builtins()[0] - {*_NESTED}), call.argv[0]
    if "c" in letters:
        if not words:
            return await call.fail("-c: option requires an argument", USAGE)
        script, name, words = words[0], [*words[1:], name][0], words[2:]
    elif words and "s" not in letters:
        try:
            script, name, words = call.files.read(call.path(words[0])).decode(errors="replace"), words[0], words[1:]
        except OSError as error:
            status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_STARTED
            return await call.fail(f"{words[0]}: {error.strerror}", status)
    elif (source := await call.input.real()).descriptor is not None and os.isatty(source.descriptor):
        return await _converse(call, machine)
    else:
        script = (await source.whole()).decode(errors="replace")
    whole = _PRELUDE + "".join(f"{setting}; " for setting in settings) + holding(script)
    flags = ["-n"] if "n" in letters else []
    return await _checked(call, machine, script, shlex.join(["bash", *flags, "-c", whole, name, *words]))
