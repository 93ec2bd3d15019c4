"""Compares a trace's events with the schema, doing the work once for all the events of one form."""

from collections.abc import Iterator

from ingest.conform import Mismatch, event_mismatches, mirror_mismatches, mirrored
from ingest.event import Event
from ingest.schema import EntityOf, Pin, RecordOf, Schema, SetOf, Type
from ingest.values import Entity, Path, at_path

CONFORMS = object()
"""The form of events that a live request or outcome could have made under this very schema."""

# The mismatches that depend on an event's values, and not only on its form.
_UNMIRRORED, _UNLISTED = "unmirrored field", "unknown enum value"


def _enums(declared: Type, path: Path, schema: Schema) -> Iterator[tuple[Path, frozenset[Entity] | None]]:
    """The places that hold an enum, each with its values, or with None if it takes a full check to tell."""
    match declared:
        case RecordOf(attributes):
            for name, item in attributes.items():
                yield from _enums(item, (*path, name), schema)
        case SetOf(item) if any(_enums(item, path, schema)):
            yield path, None
        case EntityOf(names) if any(schema.entity_types[name].ids for name in names):
            yield path, frozenset(Entity(name, id_) for name in names for id_ in schema.entity_types[name].ids or ())


class Mismatches:
    def __init__(self, schema: Schema, strict: bool) -> None:
        self._schema = schema
        self._strict = strict
        self.first: dict[str, tuple[int, str]] = {}
        """The number of the first event with each kind of mismatch, and its message."""
        self._forms: dict[object, tuple[list[Pin], list[tuple[str, Path, frozenset[Entity] | None]]]] = {}

    def check(self, event: Event, number: int) -> Mismatch | None:
        """Note what is new about `event`. In strict mode, also return why it must be rejected."""
        known = self._forms.get(event.form)
        if known is not None and not self._values_stand_out(event, *known):
            return None
        found = list(event_mismatches(event, self._schema))
        for mismatch in found:
            self.first.setdefault(mismatch.kind, (number, mismatch.message))
        if event.form is not None and known is None and not (self._strict and found):
            self._forms[event.form] = self._value_checks(event)
        return found[0] if found and self._strict else None

    def _values_stand_out(
        self, event: Event, pins: list[Pin], enums: list[tuple[str, Path, frozenset[Entity] | None]]
    ) -> bool:
        for pin in pins if self._strict or _UNMIRRORED not in self.first else ():
            if pin.source.path or len(pin.field) > 1:
                if next(mirror_mismatches(event, [pin]), None):
                    return True
            elif (own := getattr(event, pin.source.root)) != event.fields.get(pin.field[0], own):
                return True
        if self._strict or _UNLISTED not in self.first:
            for root, path, listed in enums:
                value = at_path(getattr(event, root), path)
                if value is not None and (listed is None or (isinstance(value, Entity) and value not in listed)):
                    return True
        return False

    def _value_checks(self, event: Event) -> tuple[list[Pin], list[tuple[str, Path, frozenset[Entity] | None]]]:
        signature = self._schema.signatures.get((event.action, event.kind))
        if signature is None:
            return [], []
        action = self._schema.actions[event.action]
        roots: dict[str, Type] = {"fields": signature.fields}
        if event.kind in self._schema.decision_kinds:
            roots |= {"context": action.context, "principal": action.principal, "resource": action.resource}
        enums = [(root, *found) for root, declared in roots.items() for found in _enums(declared, (), self._schema)]
        return mirrored(signature), enums
