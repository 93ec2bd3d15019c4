"""Spares a command the parts of its libraries that it never uses. These affect the whole process: not for the API."""

import sys
from importlib import import_module
from types import ModuleType


def import_msgspec_alone() -> None:
    """It takes `typing_extensions` if that is installed, for older Pythons' sake, and with it `inspect`: 10 ms."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]  # Importing it then fails.
        try:
            import_module("msgspec")
        finally:
            del sys.modules["typing_extensions"]


def defer(name: str) -> None:
    """The module is loaded when something in it is first asked for, and not when it is imported.

    `importlib.util.LazyLoader` cannot do this, since an `import` statement makes it load the module.
    """

    def load(attribute: str) -> object:
        if attribute.startswith("__") and attribute != "__all__":  # `import` itself asks for `__path__`.
            raise AttributeError(attribute)
        if sys.modules.get(name) is placeholder:
            del sys.modules[name]
        return getattr(import_module(name), attribute)

    placeholder = ModuleType(name)
    vars(placeholder)["__getattr__"] = load
    sys.modules.setdefault(name, placeholder)
