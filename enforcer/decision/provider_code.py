"""Loads and calls providers' code. It imports little, since each worker process for providers starts with it."""

import importlib
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ingest.text import shorten
from rules import regex

Code = tuple[str, bytes] | None
"""The path and the text of a module beside the declarations. None stands for an installed one."""

_modules: dict[str, types.ModuleType] = {}
"""In a worker process."""


def load(name: str, code: Code) -> types.ModuleType:
    """A file beside the declarations shadows no installed module."""
    if code is None:
        return importlib.import_module(name)
    module = sys.modules[f"enforcer_provider_{name}"] = types.ModuleType(f"enforcer_provider_{name}")
    module.__file__ = code[0]
    exec(compile(code[1], code[0], "exec"), module.__dict__)
    return module


def chained(functions: Sequence[Callable[..., Any]], arguments: Sequence[Sequence[object]]) -> object:
    """A provider, and then each of its methods, which gets the previous result first."""
    result: list[object] = []
    for function, values in zip(functions, arguments, strict=True):
        result = [function(*result, *values)]
    return result[0]


def described(error: BaseException) -> str:
    return shorten(f"{type(error).__name__}: {error}", 300)


def prepare_worker(search_path: list[str], modules: Mapping[str, Code]) -> None:
    """It is given the text that was read with the policy, so an edit takes effect only at a reload."""
    sys.path[:] = search_path
    try:
        _modules.update((name, load(name, code)) for name, code in modules.items())
    except (Exception, SystemExit) as error:
        raise RuntimeError(f"its module could not be loaded: {described(error)}") from None


def _function(name: str) -> Callable[..., Any]:
    module, _, function = name.partition(":")
    return getattr(_modules[module], function) if function else regex.FUNCTIONS[name]


def call_in_worker(names: list[str], arguments: list[list[object]]) -> bytes | str:
    """The result, pickled, or else why there is none."""
    try:
        return pickle.dumps(chained([*map(_function, names)], arguments))
    except BaseException as error:
        return described(error)
    finally:
        with suppress(Exception):  # The process ends without flushing it.
            sys.stdout.flush()
