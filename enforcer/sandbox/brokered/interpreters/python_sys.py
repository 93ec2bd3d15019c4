"""The parts of `sys` that scripts use most and Monty lacks. Nothing can be added to it, so their uses are renamed."""

import ast
from contextlib import suppress

NAME = "sy_"
"""As long as `sys`, so that nothing moves."""

PRELUDE = f"""
import sys as {NAME}
class _Input:
    def read(self): return _read(False) if _whole is None else _whole
    def readline(self): return _read(True)
    def readlines(self): return self.read().splitlines(True)
    def __iter__(self): return iter(self.readlines())
    def isatty(self): return False
class _Output:
    def __init__(self, file): self.file = file
    def write(self, text):
        print(text, end="", file=self.file)
        return len(text)
    def flush(self): pass
class _Sys:
    def __init__(self, real):
        self.argv, self.stdin, self.stdout, self.stderr = _argv, _Input(), _Output(real.stdout), _Output(real.stderr)
    def exit(self, status=0): raise SystemExit(str(int(status) if isinstance(status, int) else status or 0))
{NAME} = _Sys({NAME})
exit = {NAME}.exit
def input(prompt=""):
    print(prompt, end="")
    return _read(True).rstrip("\\n")
"""


def _is_of_sys(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in names and getattr(node.value, "id", None) == "sys"


def renamed(code: str) -> str:
    lines = [bytearray(line) for line in code.encode().splitlines(keepends=True)]
    with suppress(SyntaxError, ValueError, RecursionError):  # Monty will say what is wrong.
        nodes = [*ast.walk(ast.parse(code))]
        # `print` takes only Monty's own.
        kept = {id(node.value) for node in nodes if isinstance(node, ast.keyword) and node.arg == "file"}
        for node in nodes:
            if (
                isinstance(node, ast.Attribute)
                and id(node) not in kept
                and _is_of_sys(node, "argv", "exit", "stdin", "stdout", "stderr")
            ):
                lines[node.value.lineno - 1][node.value.col_offset : node.value.col_offset + 3] = NAME.encode()
    return b"".join(lines).decode()
