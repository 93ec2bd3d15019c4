"""Turns TOML into structs, and says which key is at fault when msgspec refuses it.

msgspec's own messages leave out the names in a `dict`, and may quote a value, which could be a secret. So they are
never shown. The `description` of a constraint is the text that follows the key in a refusal.
"""

import re
from collections.abc import Collection
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, structs

from ingest.errors import InputError, did_you_mean
from ingest.text import quote, shorten
from ingest.toml import read_toml

T = TypeVar("T")

Text: TypeAlias = Annotated[str, Meta(pattern=r"\A[^\0]*\Z", description="holds a NUL character")]
Texts: TypeAlias = tuple[Text, ...]
AbsolutePath: TypeAlias = Annotated[
    str, Meta(pattern=r"\A/[^\0]*\Z", description="must be an absolute path, with no `~` or NUL character")
]

_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "an array", dict: "a table"}


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the file, with all the keys that it may have."""


class Key(Struct, frozen=True):
    """A place in a config. `key / "name"` and `key / 0` are places in it."""

    file: str
    dotted: str = ""

    def __truediv__(self, part: str | int) -> "Key":
        if isinstance(part, int):
            return Key(self.file, f"{self.dotted}[{part}]")
        spelt = part if re.fullmatch(r"[\w-]{1,80}", part, re.ASCII) else quote(shorten(part, 80))
        return Key(self.file, f"{self.dotted}.{spelt}" if self.dotted else spelt)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.file}: `{self.dotted}` {problem}")

    def unknown(self, name: str, known: Collection[str]) -> InputError:
        hint = did_you_mean(name, known) or f"; the keys here are {', '.join(known)}"
        return (self / name).error(f"is not a known key{hint}")


def read(file: str, kind: type[T]) -> T:
    return convert(read_toml(Path(file), file), kind, Key(file))


def convert(value: object, kind: type[T], key: Key) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        pass
    raise _fault(value, kind, key)


def _toml_type(kind: Any) -> Any:
    """The class of the values that TOML has for a type."""
    origin = get_origin(kind) or kind
    if origin is Annotated:
        return _toml_type(get_args(kind)[0])
    if origin is Literal:
        return type(get_args(kind)[0])
    return dict if issubclass(origin, Struct) else list if origin is tuple else origin


def _fault(value: Any, kind: Any, key: Key) -> InputError:
    """Why msgspec has refused `value`. If a part of it is at fault, the conversion of that part raises."""
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    by_type = {_toml_type(option): option for option in options if option is not NoneType}
    if type(value) not in by_type:
        return key.error("must be " + " or ".join(_KINDS[wanted] for wanted in by_type))
    kind = by_type[type(value)]
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return key.error("must be " + " or ".join(map(quote, arguments)))
    if origin is Annotated:
        return key.error(arguments[1].description)
    if origin is tuple:
        for index, item in enumerate(value):
            convert(item, arguments[0], key / index)
    elif origin is dict:
        _convert_entries(value, arguments[0], arguments[1], key)
    else:
        _convert_fields(value, kind, key)
    return key.error("is not valid")


def _convert_entries(table: dict[str, Any], name_kind: Any, item_kind: Any, key: Key) -> None:
    for name, item in table.items():
        if get_origin(name_kind) is Literal and name not in get_args(name_kind):
            raise key.unknown(name, get_args(name_kind))
        convert(name, name_kind, key / name)
        convert(item, item_kind, key / name)


def _convert_fields(table: dict[str, Any], kind: type[Struct], key: Key) -> None:
    fields = {field.encode_name: field for field in structs.fields(kind)}
    for name, item in table.items():
        if name in fields:
            convert(item, fields[name].type, key / name)
        elif issubclass(kind, Table):
            raise key.unknown(name, fields)
    for name, field in fields.items():
        if field.required and name not in table:
            raise (key / name).error("is missing")
