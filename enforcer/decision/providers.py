"""Runs information providers: finds the callable that each declaration names, and types what it returns."""

import decimal
import importlib
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from compiler.providers import Function, Providers
from ingest.conform import Mismatch
from ingest.errors import InputError
from ingest.extensions import Decimal
from ingest.plain import Reader, Readers
from ingest.schema import EntityType, Schema
from ingest.text import shorten
from ingest.values import Value, members
from rules import regex
from rules.monitor import ProviderError
from rules.program import Invocation, Program

Implementations = Mapping[str, Callable[..., Any]]
"""By a provider's name, or by `Provider::Name.method`."""


def _to_python(value: "Value | None") -> object:
    match value:
        case None | bool() | int() | str():
            return value
        case dict():
            return {name: _to_python(item) for name, item in value.items()}
        case frozenset():
            return [_to_python(member) for member in members(value)]
        case Decimal():
            return decimal.Decimal(str(value))
    return str(value)


class BoundProviders:
    """The `Provide` of one program. With `lazily`, a provider that cannot be found fails only when it is called."""

    def __init__(
        self, program: Program, declared: Providers, folder: Path | None, given: Implementations, lazily: bool = False
    ) -> None:
        self._declared, self._folder, self._given = declared, folder, given
        self.files: list[str] = []
        """Where the providers' code is, or would be looked for."""
        self._modules: dict[str, types.ModuleType] = {}
        self._bound: dict[int, tuple[list[Callable[..., Any]], Reader]] = {}
        enums = {name: EntityType(ids=ids) for name, ids in declared.enums.items()}
        self._readers = Readers(Schema(enums | program.schema.entity_types, {}), lenient=False)
        for call in () if lazily else program.calls:
            if call.output is not None:
                self._bind(call)

    def __call__(self, call: Invocation, arguments: "list[list[Value | None]]") -> Value:
        problems: list[Mismatch] = []
        try:
            functions, read = self._bound.get(call.index) or self._bind(call)
            result: list[object] = []
            for function, values in zip(functions, arguments, strict=True):
                result = [function(*result, *map(_to_python, values))]
            value = read(result[0], problems)
        except (Exception, SystemExit) as error:
            raise ProviderError(shorten(f"{type(error).__name__}: {error}", 300)) from None
        if problems or value is None:
            raise ProviderError(problems[0].message if problems else "it returned nothing")
        return value

    def _bind(self, call: Invocation) -> tuple[list[Callable[..., Any]], Reader]:
        name = call.steps[0].name
        provider = self._declared.declared[name]
        first = self._find(name, provider)
        methods = [self._find(f"{name}.{step.name}", provider.methods[step.name]) for step in call.steps[1:]]
        assert call.output is not None
        self._bound[call.index] = [first, *methods], self._readers.of(call.output, "result")
        return self._bound[call.index]

    def _find(self, name: str, declared: Function) -> Callable[..., Any]:
        made = declared.implementation
        if name in self._given:
            return self._given[name]
        if made is None:
            example = '"implementation": {"kind": "python", "callable": "module:function"}'
            raise InputError(f"the provider `{name}` has no implementation; declare one, as in {example}")
        if made.kind == "builtin":
            return regex.FUNCTIONS[made.callable]
        module, _, function = made.callable.partition(":")
        try:
            found: Callable[..., Any] = getattr(self._module(module), function)
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"the provider `{name}` cannot load `{made.callable}`: {cause}") from None
        if not callable(found):
            raise InputError(f"the provider `{name}` names `{made.callable}`, which is not callable")
        return found

    def _module(self, name: str) -> types.ModuleType:
        """A file beside the declarations is read afresh for each policy, and shadows no installed module."""
        path = self._folder.joinpath(*name.split(".")).with_suffix(".py") if self._folder else None
        self.files += [str(path)] if path else []
        if path is None or not path.is_file():
            module, top = importlib.import_module(name), sys.modules[name.partition(".")[0]]
            self.files += getattr(top, "__path__", None) or filter(None, [getattr(top, "__file__", None)])
            return module
        if name not in self._modules:
            module = sys.modules[f"enforcer_provider_{name}"] = types.ModuleType(f"enforcer_provider_{name}")
            module.__file__ = str(path)
            exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
            self._modules[name] = module
        return self._modules[name]
