"""Cedar's operators and methods. Each checks its operands' types, and raises `EvaluationError` where Cedar does."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from ingest.event import Entities
from ingest.extensions import CONSTRUCTORS, DAY_MS, LONG_MAX, LONG_MIN, Datetime, Decimal, Duration, Ip, parse_ip
from ingest.schema import Action
from ingest.text import quote, shorten
from ingest.values import TYPE_NAMES, Entity, Path, Record, Value, key, unkey

T = TypeVar("T")

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class EvaluationError(Exception):
    pass


class World(Struct, gc=False):
    """What one decision knows about entities: the data that came with the event, and the schema's actions."""

    entities: Entities
    actions: dict[Entity, Action]


def expect(value: Value, expected: type[T]) -> T:
    if type(value) is not expected:
        raise EvaluationError(f"type error: expected {TYPE_NAMES[expected]}, got {TYPE_NAMES[type(value)]}")
    return value


def _brief(value: object) -> str:
    return shorten(quote(value) if isinstance(value, str) else str(value), 120)


def _attributes(value: Value, world: World) -> Record:
    if isinstance(value, Entity):
        data = world.entities.get(value)
        return data.attributes if data else {}
    if not isinstance(value, dict):
        raise EvaluationError(f"type error: expected record or entity, got {TYPE_NAMES[type(value)]}")
    return value


def attribute(value: Value, name: str, world: World) -> Value:
    found = _attributes(value, world).get(name)
    if found is None:
        owner = f"`{_brief(value)}`" if isinstance(value, Entity) else "the record"
        raise EvaluationError(f"{owner} does not have the attribute `{name}`")
    return found


def has(value: Value, path: Path, world: World) -> bool:
    for name in path:
        found = _attributes(value, world).get(name)
        if found is None:
            return False
        value = found
    return True


def like(text: str, pattern: tuple[str, ...]) -> bool:
    """Taking each piece at its first occurrence is enough, so there is no backtracking."""
    if len(pattern) == 1:
        return text == pattern[0]
    start, end = len(pattern[0]), len(text) - len(pattern[-1])
    if start > end or not text.startswith(pattern[0]) or not text.endswith(pattern[-1]):
        return False
    for piece in pattern[1:-1]:
        start = text.find(piece, start, end)
        if start < 0:
            return False
        start += len(piece)
    return True


def _in(value: Value, container: Value, world: World) -> bool:
    entity = expect(value, Entity)
    # Sorted, so that the same wrong member is reported every time.
    listed = sorted(map(unkey, container), key=lambda m: type(m).__name__) if isinstance(container, frozenset) else None
    wanted = {expect(member, Entity) for member in ([container] if listed is None else listed)}
    seen, pending = {entity}, [entity]
    while pending:
        current = pending.pop()
        data, action = world.entities.get(current), world.actions.get(current)
        parents = (action.groups if action else data.parents if data else frozenset()) - seen
        seen |= parents
        pending += parents
    return not wanted.isdisjoint(seen)


def _tag(value: Value, name: Value, world: World) -> "Value | None":
    data, tag = world.entities.get(expect(value, Entity)), expect(name, str)
    return data.tags.get(tag) if data else None


def _get_tag(value: Value, name: Value, world: World) -> Value:
    found = _tag(value, name, world)
    if found is None:
        raise EvaluationError(f"`{_brief(value)}` does not have the tag {_brief(name)}")
    return found


def _long(result: int) -> int:
    if not LONG_MIN <= result <= LONG_MAX:
        raise EvaluationError("integer overflow: the result does not fit in 64 bits")
    return result


def _ordering(test: Callable[[int, int], bool]) -> Callable[[Value, Value], bool]:
    def compare(left: Value, right: Value) -> bool:
        if isinstance(left, Datetime | Duration):
            return test(left.milliseconds, expect(right, type(left)).milliseconds)
        return test(expect(left, int), expect(right, int))

    return compare


def _decimal_ordering(test: Callable[[int, int], bool]) -> Callable[[Value, Value], bool]:
    return lambda left, right: test(expect(left, Decimal).ten_thousandths, expect(right, Decimal).ten_thousandths)


def _constructor(name: str) -> Callable[[Value], Value]:
    def construct(text: Value) -> Value:
        try:
            return CONSTRUCTORS[name](expect(text, str))
        except ValueError as error:
            raise EvaluationError(f"`{name}` cannot read {_brief(text)}: {error}") from None

    return construct


def _in_any_range(*ranges: str) -> Callable[[Value], bool]:
    return lambda value: any(expect(value, Ip).within(parse_ip(text)) for text in ranges)


def _in_units(size: int) -> Callable[[Value], int]:
    def convert(value: Value) -> int:
        total = expect(value, Duration).milliseconds
        return total // size if total >= 0 else -(-total // size)

    return convert


def _instant(value: Value) -> int:
    return expect(value, Datetime).milliseconds


_NULLARY_METHODS: dict[str, Callable[[Value], Value]] = {
    "isEmpty": lambda items: not expect(items, frozenset),
    "isIpv4": lambda address: expect(address, Ip).bits == 32,
    "isIpv6": lambda address: expect(address, Ip).bits == 128,
    "isLoopback": _in_any_range("127.0.0.0/8", "::1"),
    "isMulticast": _in_any_range("224.0.0.0/4", "ff00::/8"),
    "toDate": lambda at: Datetime(_long(_instant(at) // DAY_MS * DAY_MS)),
    "toTime": lambda at: Duration(_instant(at) % DAY_MS),
    "toMilliseconds": _in_units(1),
    "toSeconds": _in_units(1000),
    "toMinutes": _in_units(60_000),
    "toHours": _in_units(3_600_000),
    "toDays": _in_units(DAY_MS),
}
_UNARY_METHODS: dict[str, Callable[..., Value]] = {
    "contains": lambda items, item: key(item) in expect(items, frozenset),
    "containsAll": lambda items, others: expect(items, frozenset) >= expect(others, frozenset),
    "containsAny": lambda items, others: not expect(items, frozenset).isdisjoint(expect(others, frozenset)),
    "hasTag": lambda entity, name, world: _tag(entity, name, world) is not None,
    "getTag": _get_tag,
    "lessThan": _decimal_ordering(operator.lt),
    "lessThanOrEqual": _decimal_ordering(operator.le),
    "greaterThan": _decimal_ordering(operator.gt),
    "greaterThanOrEqual": _decimal_ordering(operator.ge),
    "isInRange": lambda address, network: expect(address, Ip).within(expect(network, Ip)),
    "offset": lambda at, by: Datetime(_long(_instant(at) + expect(by, Duration).milliseconds)),
    "durationSince": lambda at, earlier: Duration(_long(_instant(at) - _instant(earlier))),
}

METHODS = dict.fromkeys(_NULLARY_METHODS, 0) | dict.fromkeys(_UNARY_METHODS, 1)
"""How many arguments each method takes, its receiver aside."""

TAKES_WORLD = frozenset(("in", "hasTag", "getTag"))

BUILTINS: dict[str, Callable[..., Any]] = {
    "!": lambda operand: not expect(operand, bool),
    "neg": lambda operand: _long(-expect(operand, int)),
    "+": lambda left, right: _long(expect(left, int) + expect(right, int)),
    "-": lambda left, right: _long(expect(left, int) - expect(right, int)),
    "*": lambda left, right: _long(expect(left, int) * expect(right, int)),
    "==": lambda left, right: key(left) == key(right),
    "!=": lambda left, right: key(left) != key(right),
    "in": _in,
    **{name: _ordering(test) for name, test in ORDERINGS.items()},
    **{name: _constructor(name) for name in CONSTRUCTORS},
    **_NULLARY_METHODS,
    **_UNARY_METHODS,
}
