"""Whether a value, some entity data or a whole event is what the schema declares.

Checks report every mismatch and decide nothing: live, a mismatch is a denial, and in a replay it is a warning.
"""

from collections.abc import Iterator

from msgspec import Struct

from ingest.errors import did_you_mean
from ingest.event import Entities, Event
from ingest.schema import EntityOf, Pin, RecordOf, Reference, Scalar, Schema, SetOf, Signature, Type
from ingest.text import shorten
from ingest.values import TYPE_NAMES, Entity, Value, at_path, key, members

SCOPE_FIELDS = (Pin(("callerPrincipal",), Reference("principal")), Pin(("callerResource",), Reference("resource")))


class Mismatch(Struct, frozen=True):
    kind: str
    """A few words that are the same for all mismatches of this sort."""
    message: str


def wrong_type(where: str, expected: Type, found: str) -> Mismatch:
    return Mismatch("wrong type", f"`{where}` should be {expected}, not {found}")


def missing(where: str, expected: Type) -> Mismatch:
    return Mismatch("missing field", f"`{where}` ({expected}) is required")


def undeclared(where: str, name: str, record: RecordOf) -> Mismatch:
    hint = did_you_mean(name, record.attributes)
    return Mismatch("undeclared field", f"`{inside(where, shorten(name, 80))}` is not in the schema{hint}")


def inside(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name


def entity_mismatches(entity: Entity, expected: EntityOf, where: str, schema: Schema) -> Iterator[Mismatch]:
    if entity.type not in expected.names:
        yield wrong_type(where, expected, shorten(entity.type, 80))
    elif (declared := schema.entity_types.get(entity.type)) and declared.ids and entity.id not in declared.ids:
        listed = ", ".join(declared.ids)
        yield Mismatch("unknown enum value", f"`{where}` should be one of {listed}, not `{shorten(entity.id, 80)}`")


def value_mismatches(value: Value, expected: Type, where: str, schema: Schema) -> Iterator[Mismatch]:
    match expected, value:
        case Scalar(name), _ if TYPE_NAMES[type(value)] == name:
            pass
        case EntityOf(), Entity():
            yield from entity_mismatches(value, expected, where, schema)
        case SetOf(item), frozenset():
            for member in members(value):
                yield from value_mismatches(member, item, f"{where}[]", schema)
        case RecordOf(attributes, optional), dict():
            for name, item in attributes.items():
                if name in value:
                    yield from value_mismatches(value[name], item, inside(where, name), schema)
                elif name not in optional:
                    yield missing(inside(where, name), item)
            yield from (undeclared(where, name, expected) for name in value if name not in attributes)
        case _:
            yield wrong_type(where, expected, TYPE_NAMES[type(value)])


def _has_cycle(entities: Entities) -> bool:
    from graphlib import CycleError, TopologicalSorter

    try:
        TopologicalSorter({entity: data.parents for entity, data in entities.items()}).prepare()
    except CycleError:
        return True
    return False


def entity_data_mismatches(entities: Entities, schema: Schema) -> Iterator[Mismatch]:
    for entity, data in entities.items():
        where = shorten(str(entity), 120)
        if entity in schema.actions:
            if data.attributes or data.tags or not data.parents <= schema.actions[entity].groups:
                yield Mismatch("entity data", f"`{where}` is an action, so only the schema can describe it")
            continue
        declared = schema.entity_types.get(entity.type)
        if declared is None:
            hint = did_you_mean(entity.type, schema.entity_types)
            yield Mismatch("entity data", f"the type of `{where}` is not in the schema{hint}")
            continue
        yield from entity_mismatches(entity, EntityOf((entity.type,)), where, schema)
        yield from value_mismatches(data.attributes, declared.attributes, where, schema)
        for parent in sorted(data.parents):
            if parent.type not in declared.ancestors:
                yield Mismatch("entity data", f"`{where}` cannot be in a {shorten(parent.type, 80)}")
        for name, tag in data.tags.items():
            if declared.tags is None:
                yield Mismatch("entity data", f"`{where}` cannot have tags")
            else:
                yield from value_mismatches(tag, declared.tags, f"{where}.getTag({shorten(name, 80)!r})", schema)
    if _has_cycle(entities):
        yield Mismatch("entity data", "an entity is its own ancestor")


def mirrored(signature: Signature) -> list[Pin]:
    """The logged fields that must repeat the event's own scope or context."""
    scope = [pin for pin in SCOPE_FIELDS if pin.field[0] in signature.fields.attributes]
    pinned = [pin for pin in signature.pins if pin.source.root == "context" or not pin.source.path]
    return list(dict.fromkeys(scope + pinned))


def mirror_mismatches(event: Event, pins: list[Pin]) -> Iterator[Mismatch]:
    for pin in pins:
        logged, own = at_path(event.fields, pin.field), pin.source.resolve(event)
        if logged is not None and (own is None or key(logged) != key(own)):
            yield Mismatch("unmirrored field", f"logged `{'.'.join(pin.field)}` is not the event's own `{pin.source}`")


def event_mismatches(event: Event, schema: Schema) -> Iterator[Mismatch]:
    """Everything for which Dogwood 1.2 would reject `event`, entity data aside."""
    action = schema.actions.get(event.action)
    signature = schema.signatures.get((event.action, event.kind))
    if action is None:
        hint = did_you_mean(str(event.action), map(str, schema.actions))
        yield Mismatch(
            "undeclared action", f"the action `{shorten(str(event.action), 120)}` is not in the schema{hint}"
        )
    elif signature is None:
        hint = did_you_mean(event.kind, schema.kinds)
        yield Mismatch("undeclared kind", f"the kind `{shorten(event.kind, 80)}` is not in the event schema{hint}")
    else:
        yield from value_mismatches(event.fields, signature.fields, "", schema)
        yield from mirror_mismatches(event, mirrored(signature))
        if event.kind in schema.decision_kinds:
            yield from request_mismatches(event, schema)


def request_mismatches(event: Event, schema: Schema) -> Iterator[Mismatch]:
    action = schema.actions[event.action]
    for where, entity, expected in (
        ("principal", event.principal, action.principal),
        ("resource", event.resource, action.resource),
    ):
        yield from entity_mismatches(entity, expected, where, schema) if entity else [missing(where, expected)]
    yield from value_mismatches(event.context, action.context, "context", schema)
