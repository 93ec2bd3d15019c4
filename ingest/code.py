"""Generated Python. Its text holds only fixed fragments and numbered names: every value is passed in as a global."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any


def tuple_of(names: Iterable[str]) -> str:
    return "(" + "".join(f"{name}, " for name in names) + ")"


class Code:
    def __init__(self, **helpers: object) -> None:
        self.globals: dict[str, Any] = dict(helpers)
        self._numbers = itertools.count()
        self._strings: dict[str, str] = {}

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def constant(self, value: object) -> str:
        if type(value) is str and value in self._strings:
            return self._strings[value]
        name = self.name("k")
        self.globals[name] = value
        if type(value) is str:
            self._strings[value] = name
        return name

    def function(self, parameters: Iterable[str], lines: Iterable[str]) -> str:
        """Define a function, and return its name."""
        name = self.name("fn")
        source = f"def {name}({', '.join(parameters)}):\n" + "".join(f" {line}\n" for line in lines)
        exec(compile(source, "<policy>", "exec"), self.globals)
        return name

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = self.globals[name]
        return function
