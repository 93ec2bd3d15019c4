"""Plain JSON to values, typed by the schema: an enum is its bare name, and a decimal a number or a string.

A reader always returns the nearest value that it can, or None, and appends what did not fit to `problems`. What it
returns shares no container with its input.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

from ingest.conform import Mismatch, entity_mismatches, inside, missing, undeclared, wrong_type
from ingest.errors import InputError
from ingest.event import Entities, EntityData
from ingest.extensions import CONSTRUCTORS, LONG_MAX, LONG_MIN, PARSERS
from ingest.schema import BOOL, DECIMAL, LONG, STRING, EntityOf, RecordOf, Scalar, Schema, SetOf, Type
from ingest.text import shorten
from ingest.values import MAX_DEPTH, TYPE_NAMES, BadDecimal, Entity, Value, members, parse_entity, set_of

Reader: TypeAlias = "Callable[[Any, list[Mismatch]], Value | None]"

_JSON_NAMES = {str: "a string", int: "an integer", float: "a fraction", bool: "a Boolean", dict: "an object"}
_SEQUENCES = (list, tuple, set, frozenset)
_NATIVE: dict[str, type] = {STRING.name: str, BOOL.name: bool}


def _found(data: object) -> str:
    if type(data) is int and not LONG_MIN <= data <= LONG_MAX:
        return "an integer beyond 64 bits"
    if data is None or isinstance(data, _SEQUENCES):
        return "null" if data is None else "an array"
    return _JSON_NAMES.get(type(data), f"a {type(data).__name__}")


def _decimal_text(data: object) -> str:
    text = str(data)
    return text if "." in text else text + ".0"


def untyped(data: Any, depth: int = 0) -> "Value | None":
    """The value that JSON means when no type is known. Cedar's `__entity` and `__extn` objects are understood."""
    if depth > MAX_DEPTH:
        raise InputError(f"a value is nested deeper than the limit of {MAX_DEPTH} levels")
    match data:
        case None | bool() | str():
            return data
        case int():
            return data if LONG_MIN <= data <= LONG_MAX else BadDecimal(hex(data))
        case float():
            try:
                return PARSERS["decimal"](_decimal_text(data))
            except ValueError:
                return BadDecimal(repr(data))
        case {"__entity": {"type": str(name), "id": str(id_)}}:
            return Entity(name, id_)
        case {"__extn": {"fn": str(name), "arg": str(text)}} if name in CONSTRUCTORS:
            try:
                return CONSTRUCTORS[name](text)
            except ValueError:
                return text
        case dict():
            return {str(name): value for name, item in data.items() if (value := untyped(item, depth + 1)) is not None}
        case list() | tuple() | set() | frozenset():
            return set_of(value for item in data if (value := untyped(item, depth + 1)) is not None)
    return str(data)


def to_plain(value: Value) -> Any:
    """`value` as plain JSON, with an entity spelt `Type::"id"`."""
    match value:
        case bool() | int() | str():
            return value
        case dict():
            return {name: to_plain(item) for name, item in value.items()}
        case frozenset():
            return [to_plain(member) for member in members(value)]
    return str(value)


def _as_entity(data: Any) -> Entity | None:
    match data:
        case str():
            return parse_entity(data)
        case {"type": str(name), "id": str(id_)} | {"__entity": {"type": str(name), "id": str(id_)}}:
            return Entity(name, id_)
    return None


def _scalar(expected: Scalar, where: str) -> Reader:
    native, parse = _NATIVE.get(expected.name), PARSERS.get(expected.name)

    def read(data: Any, problems: list[Mismatch]) -> "Value | None":
        if type(data) is native or (type(data) is int and expected == LONG and LONG_MIN <= data <= LONG_MAX):
            return cast(Value, data)
        value = untyped(data)
        if parse is None:
            problems.append(wrong_type(where, expected, _found(data)))
        elif isinstance(value, str) or (expected == DECIMAL and type(data) in (int, float)):
            text = value if isinstance(value, str) else _decimal_text(data if type(data) is float else value)
            try:
                return parse(_decimal_text(text) if expected == DECIMAL else text)
            except ValueError as error:
                problems.append(wrong_type(where, expected, f"`{shorten(text, 80)}`: {error}"))
        elif TYPE_NAMES.get(type(value)) != expected.name:
            problems.append(wrong_type(where, expected, _found(data)))
        return value

    return read


def _entity(expected: EntityOf, where: str, schema: Schema) -> Reader:
    only = expected.names[0] if len(expected.names) == 1 else None
    declared = schema.entity_types.get(only or "")
    enum = {id_: Entity(only, id_) for id_ in declared.ids or ()} if only and declared else {}

    def read(data: Any, problems: list[Mismatch]) -> "Value | None":
        if type(data) is str and data in enum:
            return enum[data]
        entity = _as_entity(data) or (Entity(only, data) if only and type(data) is str else None)
        if entity is None:
            hint = f'; write it as {expected.names[0]}::"id"' if expected.names else ""
            problems.append(wrong_type(where, expected, _found(data) + hint))
            return untyped(data)
        problems.extend(entity_mismatches(entity, expected, where, schema))
        return entity

    return read


def _set(expected: SetOf, where: str, schema: Schema) -> Reader:
    read_item = reader(expected.item, f"{where}[]", schema)

    def read(data: Any, problems: list[Mismatch]) -> "Value | None":
        if not isinstance(data, _SEQUENCES):
            problems.append(wrong_type(where, expected, _found(data)))
            return untyped(data)
        return set_of(value for item in data if (value := read_item(item, problems)) is not None)

    return read


def _record(expected: RecordOf, where: str, schema: Schema) -> Reader:
    readers = {name: reader(item, inside(where, name), schema) for name, item in expected.attributes.items()}
    native = {name: _NATIVE.get(item.name) for name, item in expected.attributes.items() if isinstance(item, Scalar)}
    required = expected.attributes.keys() - expected.optional

    def read(data: Any, problems: list[Mismatch]) -> "Value | None":
        if not isinstance(data, dict):
            problems.append(wrong_type(where, expected, _found(data)))
            return untyped(data)
        record: dict[str, Any] = {}
        for name, item in data.items():
            if type(item) is native.get(name):
                record[name] = item
            elif item is not None:
                if name in readers:
                    value = readers[name](item, problems)
                else:
                    name, value = str(name), untyped(item)
                    if len(problems) < 100:  # Looking for a near miss is slow, and one problem is enough to deny.
                        problems.append(undeclared(where, name, expected))
                if value is not None:
                    record[name] = value
        if not required <= record.keys():
            problems.extend(missing(inside(where, n), expected.attributes[n]) for n in sorted(required - record.keys()))
        return record

    return read


def reader(expected: Type, where: str, schema: Schema) -> Reader:
    match expected:
        case Scalar():
            return _scalar(expected, where)
        case EntityOf():
            return _entity(expected, where, schema)
        case SetOf():
            return _set(expected, where, schema)
        case RecordOf():
            return _record(expected, where, schema)


def read_entities(data: list[Any], schema: Schema) -> Entities:
    """Entity data in Cedar's JSON format. Whether it fits the schema is left to `entity_data_mismatches`."""
    entities: Entities = {}
    for index, item in enumerate(data):
        parts: dict[str, Any] = {"uid": None, "attrs": {}, "parents": [], "tags": {}} | (
            item if isinstance(item, dict) else {}
        )
        entity, attributes, tags = _as_entity(parts["uid"]), parts["attrs"], parts["tags"]
        listed = parts["parents"] if isinstance(parts["parents"], list) else [None]
        parents = [parent for parent in map(_as_entity, listed) if parent]
        shaped = len(parts) == 4 and isinstance(attributes, dict) and isinstance(tags, dict)
        if not (entity and shaped and len(parents) == len(listed)):
            example = '{"uid": {"type": "User", "id": "a"}, "attrs": {}, "parents": [], "tags": {}}'
            raise InputError(f"`entities[{index}]` should look like {example}")
        if entity in entities:
            raise InputError(f"`entities[{index}]` describes {shorten(str(entity), 120)} a second time")
        declared = schema.entity_types.get(entity.type)
        tag_type = declared.tags if declared else None
        types = declared.attributes if declared else RecordOf()
        tag_types = RecordOf(dict.fromkeys(tags, tag_type) if tag_type else {})
        entities[entity] = EntityData(
            _record(types, "", schema)(attributes, []),  # type: ignore[arg-type]
            frozenset(parents),
            _record(tag_types, "", schema)(tags, []),  # type: ignore[arg-type]
        )
    return entities
