"""The utilities that bashkit lacks, or has in a form that could lose a file or hold output back."""

import asyncio
import errno
import getopt
import os
import re
import stat
import time
from collections.abc import Awaitable, Callable

from enforcer.sandbox.brokered.interpreters.call import Invocation

_FAILED, _TIMED_OUT = 125, 124
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}

Options = dict[str, list[str]]
COMMANDS: dict[str, Callable[[Invocation], Awaitable[int]]] = {}


def _command(
    letters: str, names: str = "", in_order: bool = True
) -> Callable[[Callable[[Invocation, Options, list[str]], Awaitable[int]]], None]:
    def register(work: Callable[[Invocation, Options, list[str]], Awaitable[int]]) -> None:
        async def run(call: Invocation) -> int:
            try:
                pairs, words = (getopt.getopt if in_order else getopt.gnu_getopt)(call.argv[1:], letters, names.split())
            except getopt.GetoptError as error:
                return await call.fail(f"{error}, in a brokered run", _FAILED if in_order else 1)
            return await work(
                call, {name: [value for same, value in pairs if same == name] for name, _ in pairs}, words
            )

        COMMANDS[work.__name__.lstrip("_")] = run

    return register


@_command("iu:C:")
async def _env(call: Invocation, options: Options, words: list[str]) -> int:
    env = {name: value for name, value in call.env.items() if "-i" not in options and name not in options.get("-u", ())}
    while words and "=" in words[0]:
        name, _, env_value = words.pop(0).partition("=")
        env[name] = env_value
    if not words:
        await call.out("".join(f"{name}={value}\n" for name, value in env.items()).encode())
        return 0
    found = env if "PATH" in env else env | {"PATH": call.env.get("PATH", "")}
    return await call.run(words, env=found, directory=os.path.normpath(call.path(options.get("-C", [""])[-1])))


@_command("n:")
async def _nice(call: Invocation, _: Options, words: list[str]) -> int:
    return await call.run(words or ["echo", "0"])


@_command("")
async def _nohup(call: Invocation, _: Options, words: list[str]) -> int:
    return await call.run(words) if words else await call.fail("missing operand", _FAILED)


@_command("s:k:", "signal= kill-after= foreground")
async def _timeout(call: Invocation, _: Options, words: list[str]) -> int:
    if not (words[1:] and (found := re.fullmatch(r"([0-9]*\.?[0-9]+)([smhd]?)", words[0]))):
        return await call.fail("it needs a time and a command", _FAILED)
    try:
        return await asyncio.wait_for(call.run(words[1:]), float(found[1]) * _UNITS[found[2]] or None)
    except TimeoutError:
        return _TIMED_OUT


@_command("acmr:", "no-create", in_order=False)
async def _touch(call: Invocation, options: Options, words: list[str]) -> int:
    now = call.files.examine(call.path(options["-r"][-1]))[0].modified if "-r" in options else time.time_ns()

    def touch(word: str) -> None:
        if not call.files.mode(call.path(word)):
            if options.keys() & {"-c", "--no-create"}:
                return
            call.files.open(call.path(word), "a")
        call.files.change("touch", call.path(word), number=now)

    return await _each(call, words, "touch", touch)


@_command("sfnT", "symbolic force", in_order=False)
async def _ln(call: Invocation, options: Options, words: list[str]) -> int:
    if not words:
        return await call.fail("missing file operand")
    *sources, last = words if words[1:] else [*words, "."]
    is_folder = stat.S_ISDIR(call.files.mode(call.path(last), follow="-n" not in options)) and "-T" not in options
    is_symbolic = bool(options.keys() & {"-s", "--symbolic"})
    for source in sources:
        path = call.path(os.path.join(last, os.path.basename(source)) if is_folder else last)
        if options.keys() & {"-f", "--force"} and (mode := call.files.mode(path, follow=False)):
            aim = os.path.join(os.path.dirname(path) if is_symbolic else call.directory, source)
            real = call.files.examine(aim)[1] if call.files.mode(aim) or not is_symbolic else None
            if not stat.S_ISLNK(mode) and real == call.files.examine(path)[1]:
                return await call.fail(f"'{source}' and '{last}' are the same file")
            call.files.change("unlink", path)
        if is_symbolic:
            call.files.change("symlink", path, source)
        else:
            call.files.change("link", call.path(source), path)
    return 0


async def _each(call: Invocation, words: list[str], verb: str, work: Callable[[str], object]) -> int:
    status = 0 if words else await call.fail("missing operand")
    for word in words:
        try:
            work(word)
        except OSError as error:
            status = await call.fail(f"cannot {verb} '{word}': {error.strerror}")
    return status


@_command("fnvt:T", "force no-clobber verbose", in_order=False)
async def _mv(call: Invocation, options: Options, words: list[str]) -> int:
    *sources, last = [*words, *options.get("-t", ())] or [""]
    is_folder = stat.S_ISDIR(call.files.mode(call.path(last))) and "-T" not in options

    def move(source: str) -> None:
        path = call.path(os.path.join(last, os.path.basename(source.rstrip("/"))) if is_folder else last)
        is_file = not stat.S_ISDIR(call.files.mode(call.path(source), follow=False))
        if not is_folder and (sources[1:] or "-t" in options or (is_file and last.endswith("/"))):
            raise OSError(errno.ENOTDIR, f"'{last}' is not a directory")
        if not (options.keys() & {"-n", "--no-clobber"} and call.files.mode(path, follow=False)):
            call.files.move(call.path(source), path)

    return await _each(call, sources, "move", move)


@_command("pm:v", "parents mode= verbose", in_order=False)
async def _mkdir(call: Invocation, options: Options, words: list[str]) -> int:
    mode = [*options.get("-m", ()), *options.get("--mode", ())][-1:]
    if mode and not re.fullmatch("[0-7]{1,4}", mode[0]):
        return await call.fail("the mode must be in octal, in a brokered run")

    def make(word: str) -> None:
        path = os.path.normpath(call.path(word))
        if options.keys() & {"-p", "--parents"}:
            call.files.make_directories(os.path.dirname(path))
            if stat.S_ISDIR(call.files.mode(path)):
                return
        call.files.change("mkdir", path, number=~int(mode[0], 8) & 0o777 if mode else 0)

    return await _each(call, words, "create directory", make)


@_command("", in_order=False)
async def _rmdir(call: Invocation, _: Options, words: list[str]) -> int:
    return await _each(call, words, "remove", lambda word: call.files.change("rmdir", call.path(word)))


@_command("ai", "append", in_order=False)
async def _tee(call: Invocation, options: Options, words: list[str]) -> int:
    streams, paths, source = {"/dev/stdout": call.out, "/dev/stderr": call.err}, list[str](), await call.input.real()

    def begin(word: str) -> None:
        call.files.open(path := call.path(word), "a" if options.keys() & {"-a", "--append"} else "w")
        paths.append(path)

    status = await _each(call, files, "open", begin) if (files := [w for w in words if w not in streams]) else 0
    while piece := await source.read():
        for path in paths:
            call.files.write(path, piece)
        for write in (call.out, *(streams[word] for word in words if word in streams)):
            await write(piece)
    return status
