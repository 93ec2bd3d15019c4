"""A bashkit interpreter in which every command, but for the shell's builtins, is one that `Call.run` has decided.

bashkit looks a name up among functions, then its special builtins (which have `bash` and `sh`), then the commands that
it has been given, then its own, and last among files. So it is given a command for each of its own, `bash` and `sh` are
functions, and whatever file it would execute reads as a script that starts that file.
"""

import functools
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from bashkit import Bash, BuiltinContext, BuiltinResult, CommandContext, ExecutionProfile

from enforcer.sandbox.brokered.interpreters.call import BROKEN_PIPE, Invocation
from enforcer.sandbox.brokered.interpreters.messages import Status
from enforcer.sandbox.brokered.interpreters.mount import View, mounted
from enforcer.sandbox.brokered.interpreters.names import INSIDE
from enforcer.sandbox.brokered.interpreters.pipes import HOLD
from enforcer.sandbox.brokered.interpreters.streams import Input, Write, copy, in_thread, stood_for, token_for

INPUT = "/dev/.enforcer/input"
_CONTENT = "/dev/.enforcer/content"
_KEYWORDS = "! [[ ]] { } case coproc do done elif else esac fi for function if in select then time until while"
_MOST_HELD = 10 << 20
"""bashkit cuts the output that it holds back at this many bytes, and says nothing."""
_CUT = "the output was cut at 10 MiB, which is a limit of the brokered shell"
_MOST_READS = 1000
"""Of the alias's input. bashkit charges each command for all of the token, so it is kept short."""
_TOO_MUCH_READ = "read: in a brokered run, give an executable file, or this much of the input, by `cat |`\n"
_SUBSTITUTION = re.compile(r"/dev/fd/[1-9][0-9]")


@functools.cache
def builtins() -> tuple[frozenset[str], frozenset[str]]:
    """Those that bash has too, and the others of bashkit's."""
    shells, every = (frozenset(Bash().execute_sync(f"compgen {flag}").stdout.split()) for flag in ("-b", "-c"))
    return shells, every - shells - {*_KEYWORDS.split()}


def as_function(name: str) -> str:
    return f'{name}() {{ __start {name} "$@"; }}; '


class _ShellsView(View):
    """To run a file and to take input from it, bashkit makes the same calls. So an executable reads as a token too."""

    def __init__(self, call: Invocation) -> None:
        super().__init__(call.files)
        self.most_reads = 1
        self._input, self._streaming = token_for(lambda: call.input).encode(), 0

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """A command's redirection is opened once, and appended to many times. Any other write is an open by itself."""
        self._streaming += 1
        try:
            yield
        finally:
            self._streaming -= 1
            if not self._streaming:
                self.files.close_all()

    def write_file(self, path: str, data: bytes) -> None:
        super().write_file(path, data)
        self.files.close(*[path] * bool(data))

    def append_file(self, path: str, data: bytes) -> None:
        super().append_file(path, data)
        self.files.close(*[path] * bool(data and not self._streaming))

    def stat(self, path: str) -> Status:
        if path.startswith(f"{_CONTENT}/") or path == INPUT:
            return Status(stat.S_IFREG | 0o444, 0, 0)
        return super().stat(path)

    def read_file(self, path: str) -> bytes:
        if path == INPUT:  # Each `read` uses a line up.
            last = token_for(lambda: Input(is_file=True)).encode()
            return self._input * self.most_reads + last
        if path.startswith(f"{_CONTENT}/") or not (mode := self.files.mode(path)) & 0o111 or stat.S_ISDIR(mode):
            return self.files.read(path.removeprefix(_CONTENT))
        sourced = f'source {shlex.quote(_CONTENT + path)} "$@"'
        token = token_for(lambda: Input(None, self.files.read(path), is_file=True))
        return f'if [[ ${{BASH_SOURCE[0]}} == "$0" ]]; then __found "$0" "$@"; else {sourced}; fi {token}'.encode()


def _quiet(write: Write) -> Write:
    """bashkit says in its own way that a reader has gone."""

    async def written(data: bytes) -> None:
        try:
            await write(data)
        except RuntimeError as error:
            raise BrokenPipeError(str(error)) from None

    return written


class _Counted:
    def __init__(self, write: Write) -> None:
        self._write, self.count, self.is_broken = write, 0, False

    async def write(self, data: bytes) -> None:
        self.count += len(data)
        try:
            await self._write(data)
        except BrokenPipeError:
            self.is_broken = True
            raise


class Bashkit:
    def __init__(self, call: Invocation, is_shell: bool, others: Iterable[str] = ()) -> None:
        """`others` are the commands that it can start."""
        self._call, self._view = call, _ShellsView(call) if is_shell else View(call.files)
        self._stood_for: Input | None = None
        self._bash = Bash(
            cwd=call.directory,
            env=call.env,
            username=call.env.get("USER"),
            profile=ExecutionProfile.Interactive,
            custom_builtins={HOLD: lambda _: "", "__has_token": self._has_token, "__umask": self._umask},
        )
        self._bash.mount("/", mounted(self._view))
        own: dict[str, Callable[..., object]] = {"__start": self._start, "__found": self._found, "__input": self._input}
        for name, command in (own | dict.fromkeys(others, self._named)).items():
            self._bash.add_command(name, command)  # type: ignore[arg-type]

    async def _streamed(self, context: CommandContext, argv: list[str], out: Write | None = None) -> int:
        streams = {"out": _quiet(out or context.stdout.write), "err": _quiet(context.stderr.write)}
        source = Input(lambda _: context.stdin.read_chunk())
        # What `<(...)` gives is in this interpreter alone, so the command gets a copy.
        copies = {word: f"/tmp/.{os.urandom(8).hex()}" for word in argv if _SUBSTITUTION.fullmatch(word)}
        try:
            for word, path in copies.items():
                self._call.files.replace(path, await in_thread(functools.partial(context.fs.read_file, word)))
            argv = [copies.get(word, word) for word in argv]
            with self._view.streaming() if isinstance(self._view, _ShellsView) else nullcontext():
                return await self._call.run(argv, env=context.env, directory=context.cwd, input=source, **streams)
        except BrokenPipeError:
            return BROKEN_PIPE
        finally:
            for path in filter(self._call.files.mode, copies.values()):
                self._call.files.change("unlink", path)

    async def _named(self, context: CommandContext) -> int:
        return await self._streamed(context, [context.name, *context.argv])

    async def _start(self, context: CommandContext) -> int:
        return await self._streamed(context, context.argv)

    async def _found(self, context: CommandContext) -> int:
        """bashkit gives the path of a program that it has looked for, and not the name that it looked for."""
        path, *arguments = context.argv
        is_searched = os.path.dirname(path) in context.env.get("PATH", "").split(os.pathsep)
        name, out = os.path.basename(path), _Counted(context.stdout.write)
        status = await self._streamed(
            context, [name if is_searched and name not in INSIDE else path, *arguments], out.write
        )
        return await self._call.fail(_CUT) if out.count > _MOST_HELD else status

    def _umask(self, context: BuiltinContext) -> str:
        self._call.remote.mask |= int(context.argv[0], 8) & 0o777
        return ""

    def _has_token(self, context: BuiltinContext) -> BuiltinResult:
        self._stood_for = stood_for((context.stdin or "")[:10_000].encode())
        if context.argv and self._stood_for and self._stood_for.is_file:
            self._stood_for = Input()
            return BuiltinResult(stderr=_TOO_MUCH_READ)
        return BuiltinResult(exit_code=int(self._stood_for is None))

    async def _input(self, context: CommandContext) -> int:
        """With no argument, all of this command's input. Else of what the last token stood for: `all`, or a record."""
        source = self._stood_for if context.argv else self._call.input
        try:
            if source and context.argv[:1] not in ([], ["all"]):
                end = next(
                    (
                        word or "\0"
                        for flag, word in zip(context.argv, context.argv[1:], strict=False)
                        if flag[:1] + flag[-1:] == "-d"
                    ),
                    "\n",
                )
                await context.stdout.write(await source.line(end[:1].encode()))
            elif source:
                await copy(source, _quiet(context.stdout.write))
        except BrokenPipeError:
            pass
        return 0

    def learn(self, names: Iterable[str]) -> None:
        """A program that bashkit has to find for itself has its output held back, and one that it knows does not."""
        for name in names:
            self._bash.add_command(name, self._named)

    def analysed(self, script: str) -> list[tuple[str | None, list[str | None]]]:
        return [(command.name, command.args) for command in self._bash.analyze(script).commands]

    async def execute(self, script: str, may_read: bool = False) -> int:
        if isinstance(self._view, _ShellsView):
            self._view.most_reads = _MOST_READS if may_read else 16
        out, err, problem = _Counted(self._call.out), _Counted(self._call.err), None
        try:
            result = await self._bash.execute(script, capture=0, stdout=out.write, stderr=err.write)
            status, problem = result.exit_code, result.error
        except Exception as error:
            status, problem = 1, str(error)
        if out.is_broken or err.is_broken:
            return BROKEN_PIPE
        if out.count - _MOST_HELD in (0, 1):
            return await self._call.fail(_CUT)
        return await self._call.fail(problem, status or 1) if problem else status
