"""Requests and outcomes as callers send them, and the events that they become.

The logged record of such an event is derived from its request side, so the two cannot disagree.
"""

from collections.abc import Callable
from typing import Any, cast

from msgspec import Struct

from ingest.conform import Mismatch, entity_data_mismatches, missing, value_mismatches
from ingest.errors import InputError, did_you_mean
from ingest.event import NO_ENTITIES, Channel, Event
from ingest.plain import read_entities, reader
from ingest.schema import EntityOf, RecordOf, Reference, Schema, Signature, type_at
from ingest.text import shorten
from ingest.values import Entity, Path, Record, Value, at_path

DEFAULT_SESSION = "default"

# Two sources that no schema can spell, for the ids that a caller does not put in the context.
REQUEST_ID, SESSION = Reference("context", ("#request_id",)), Reference("context", ("#session",))


class Request(Struct, forbid_unknown_fields=True, gc=False):
    action: str
    input: dict[str, Any] | None = None
    principal: str | dict[str, Any] | None = None
    resource: str | dict[str, Any] | None = None
    context: dict[str, Any] | None = None
    entities: list[Any] | None = None
    session: str | None = None
    channel: Channel = "api"
    kind: str | None = None


class Outcome(Struct, forbid_unknown_fields=True, gc=False):
    request_id: str
    output: dict[str, Any] | None = None
    error: str | None = None
    kind: str | None = None


def _put(record: Record, path: Path, value: Value) -> None:
    for name in path[:-1]:
        record = cast(Record, record.setdefault(name, {}))
    record[path[-1]] = value


def _logged(signature: Signature, event: Event, output: "Value | None") -> Record:
    fields: Record = {}
    for pin in signature.sources:
        source = pin.source
        value = (
            event.request_id if source is REQUEST_ID else event.session if source is SESSION else source.resolve(event)
        )
        if value is not None:
            _put(fields, pin.field, value)
    if output is not None:
        for path in signature.outputs:
            _put(fields, path, output)
    return fields


def _optional_throughout(record: RecordOf) -> RecordOf:
    return RecordOf(record.attributes, frozenset(record.attributes))


class _Form:
    """The readers for one action's requests and outcomes."""

    def __init__(self, action: Entity, schema: Schema) -> None:
        declared = schema.actions[action]
        attributes = declared.context.attributes
        rest = {name: item for name, item in attributes.items() if name not in ("input", "sessionId")}
        output = attributes.get("output")
        self.action = action
        self.declared = declared
        self.has_input = "input" in attributes
        self.needs_input = self.has_input and "input" not in declared.context.optional
        self.has_session = "sessionId" in attributes
        self.needs_context = bool(rest.keys() - declared.context.optional)
        self.input = reader(attributes.get("input", RecordOf()), "input", schema)
        self.context = reader(RecordOf(rest, declared.context.optional), "context", schema)
        # The action has happened by then, so an output that leaves a field out is still worth recording.
        self.output = reader(
            _optional_throughout(output if isinstance(output, RecordOf) else RecordOf()), "output", schema
        )
        self.principal = _Party("principal", declared.principal, "self", schema)
        self.resource = _Party("resource", declared.resource, "unused", schema)


class _Party:
    """The principal or the resource. It may be left out where only one type of entity can play that part."""

    def __init__(self, where: str, expected: EntityOf, default_id: str, schema: Schema) -> None:
        self._missing = missing(where, expected)
        self._read = reader(expected, where, schema)
        problems: list[Mismatch] = []
        default = self._read(default_id, problems)
        self.default = default if isinstance(default, Entity) and not problems else None

    def read(self, data: object, problems: list[Mismatch]) -> Entity | None:
        if data is None:
            if self.default is None:
                problems.append(self._missing)
            return self.default
        entity = self._read(data, problems)
        return entity if isinstance(entity, Entity) else None


class EventBuilder:
    """Makes events under one schema. What does not fit is appended to `problems`, and kept as it was written."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._forms: dict[str, _Form] = {}
        self._named: dict[str, list[Entity]] = {}
        for action in schema.actions:
            self._named.setdefault(action.id, []).append(action)
        self._named |= {str(action): [action] for action in schema.actions}
        self._request_kind = next((kind for kind in schema.kinds if kind in schema.decision_kinds), "request")

    def action(self, name: str) -> Entity:
        """The action with this full name, or with this id if only one has it."""
        match self._named.get(name, []):
            case [action]:
                return action
            case []:
                hint = did_you_mean(name, self._named)
                raise InputError(f"the action `{shorten(name, 120)}` is not in the schema{hint}")
            case several:
                raise InputError(f"the action `{name}` is ambiguous; write {' or '.join(map(str, several))}")

    def _form(self, name: str) -> _Form:
        form = self._forms.get(name)
        if form is None:
            form = self._forms[name] = _Form(self.action(name), self.schema)
        return form

    def _signature(self, action: Entity, kind: str) -> Signature:
        signature = self.schema.signatures.get((action, kind))
        if signature is None:
            hint = did_you_mean(kind, self.schema.kinds)
            raise InputError(f"the kind `{shorten(kind, 80)}` is not in the event schema{hint}")
        return signature

    def request(self, request: Request, time: int, request_id: str | None, problems: list[Mismatch]) -> Event:
        form = self._form(request.action)
        kind, data, session = request.kind or self._request_kind, request.input, request.session
        context: Record = {}
        if request.context or form.needs_context:
            rest = dict(request.context or {})
            data = _one_of("input", data, rest.pop("input", None))
            session = _one_of("session", session, rest.pop("sessionId", None))
            if not isinstance(session, str | None):
                raise InputError("`context.sessionId` should be a string")
            context = cast(Record, form.context(rest, problems))
        if data or form.needs_input or (data is not None and form.has_input):
            context["input"] = cast(Value, form.input({} if data is None else data, problems))
        session = DEFAULT_SESSION if session is None else session
        if form.has_session:
            context["sessionId"] = session
        principal = form.principal.read(request.principal, problems)
        resource = form.resource.read(request.resource, problems)
        entities = NO_ENTITIES
        if request.entities:
            entities = read_entities(request.entities, self.schema)
            problems.extend(entity_data_mismatches(entities, self.schema))
        event = Event(time, form.action, kind, {}, context, principal, resource, entities, request_id, session)
        signature = self._signature(form.action, kind)
        event.fields = _logged(signature, event, None)
        for pin in signature.pins:
            value, expected = at_path(event.fields, pin.field), type_at(signature.fields, pin.field)
            if expected is not None and not problems:
                found = value_mismatches(value, expected, str(pin.source), self.schema) if value is not None else None
                problems.extend([missing(str(pin.source), expected)] if found is None else found)
        return event

    def outcome(self, request: Event, outcome: Outcome, time: int, problems: list[Mismatch]) -> Event:
        """The event that tells how `request` ended. It repeats the request's inputs."""
        if outcome.output is not None and outcome.error is not None:
            raise InputError("an outcome has an `output` or an `error`, not both")
        form = self._form(str(request.action))
        kind = outcome.kind or self._outcome_kind(request.action, failed=outcome.error is not None)
        signature = self._signature(request.action, kind)
        if kind in self.schema.decision_kinds:
            raise InputError(f"the kind `{kind}` needs a verdict, so it cannot be an outcome")
        output = None if outcome.output is None else form.output(outcome.output, problems)
        fields = _logged(signature, request, output)
        scope = request.principal, request.resource, NO_ENTITIES
        return Event(time, request.action, kind, fields, request.context, *scope, request.request_id, request.session)

    def _outcome_kind(self, action: Entity, failed: bool) -> str:
        usual = "error" if failed else "response"
        kinds = [kind for kind in self.schema.kinds if kind not in self.schema.decision_kinds]
        if usual in kinds:
            return usual
        fitting = [kind for kind in kinds if bool(self.schema.signatures[action, kind].outputs) != failed]
        if len(fitting) != 1:
            raise InputError(f"the event schema has no `{usual}` kind; say in `kind` which one this outcome is")
        return fitting[0]


def _one_of(name: str, direct: Any, in_context: Any) -> Any:
    if direct is not None and in_context is not None and direct != in_context:
        raise InputError(f"`{name}` is given twice, once in `context`, and the two differ")
    return in_context if direct is None else direct


def decode_error(error: Exception, mask: Callable[[str], str] = str) -> str:
    """Why some JSON is not a request or an outcome."""
    return "the JSON is nested too deeply" if isinstance(error, RecursionError) else shorten(mask(str(error)), 500)
