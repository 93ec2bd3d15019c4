"""A resolved schema as Cedar text again, with just some of its actions.

Cedar's validator tries each rule against every action of its schema. Given only the actions that matter to a few rules
at a time, it takes time linear in the size of the policy.
"""

from collections import defaultdict
from collections.abc import Iterable

from ingest.schema import EntityOf, EntityType, RecordOf, Scalar, Schema, SetOf, Type
from ingest.text import quote
from ingest.values import Entity


def type_text(declared: Type) -> str:
    match declared:
        case Scalar(name):
            return f"__cedar::{name}"
        case EntityOf(names):
            return names[0]
        case SetOf(item):
            return f"Set<{type_text(item)}>"
        case RecordOf(attributes, optional):
            parts = (f"{quote(n)}{'?' if n in optional else ''}: {type_text(item)}" for n, item in attributes.items())
            return "{" + ", ".join(parts) + "}"


def _entity(declared: EntityType) -> str:
    if declared.ids:
        return f"enum [{', '.join(map(quote, declared.ids))}]"
    tags = f" tags {type_text(declared.tags)}" if declared.tags else ""
    return f"in [{', '.join(sorted(declared.ancestors))}] {type_text(declared.attributes)}{tags}"


def schema_text(schema: Schema, actions: Iterable[Entity], more_types: dict[str, EntityType]) -> str:
    spaces: defaultdict[str, list[str]] = defaultdict(list)
    one_of_each_type = {action.type: action for action in schema.actions}
    for name, declared in (more_types | schema.entity_types).items():
        space, _, base = name.rpartition("::")
        if name not in one_of_each_type:
            spaces[space].append(f"entity {base} {_entity(declared)};")
    wanted = {action for action in (*actions, *one_of_each_type.values()) if action in schema.actions}
    for action in sorted(wanted.union(*(schema.actions[action].groups for action in wanted))):
        found = schema.actions[action]
        groups = f" in [{', '.join(map(str, sorted(found.groups)))}]" if found.groups else ""
        parties = f"principal: [{', '.join(found.principal.names)}], resource: [{', '.join(found.resource.names)}]"
        applies = f" appliesTo {{ {parties}, context: {type_text(found.context)} }}" if found.principal.names else ""
        spaces[action.type.rpartition("::")[0]].append(f"action {quote(action.id)}{groups}{applies};")
    blocks = ((space, "\n".join(lines)) for space, lines in spaces.items())
    return "\n".join(f"namespace {space} {{\n{block}\n}}" if space else block for space, block in blocks)
