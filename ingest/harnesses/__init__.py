"""What enforcer knows of each harness: the program, such as Claude Code, that gives a model its tools.

A harness is one module here, whose `HARNESS` is a `descriptor.Harness`. It is plain data and pure functions, so that
every package can use it: the importers take its tools, `serve` its hooks' protocol, and `init` its command, credentials
and settings.
"""

from importlib import import_module
from pkgutil import iter_modules

from ingest.harnesses.descriptor import Harness

_MODULES = [module.name for module in iter_modules(__path__) if module.name != "descriptor"]

HARNESSES: dict[str, Harness] = {
    harness.name: harness for harness in (import_module(f"{__name__}.{module}").HARNESS for module in _MODULES)
}
