"""Findings in temporal formulas: names, types, windows, and parts that do not depend on time."""

from collections.abc import Iterator

from compiler import tree
from compiler.binding import spelling
from compiler.diagnostics import Report, Span, suggest
from compiler.scope import Setting, typed
from compiler.tree import Node, name_of, seconds_of
from ingest.extensions import parse_decimal
from ingest.schema import (
    BOOL,
    DECIMAL,
    LONG,
    STRING,
    EntityOf,
    RecordOf,
    Reference,
    Scalar,
    Schema,
    SetOf,
    Type,
    type_at,
)
from ingest.values import TYPE_NAMES, Entity, Path
from rules.printing import interval

TIMEPOINT = Scalar("Timepoint")

_BINDER_TYPES = {scalar.name: scalar for scalar in (LONG, STRING, BOOL, DECIMAL, TIMEPOINT)}
_UNMATCHABLE = (Scalar("datetime"), Scalar("duration"), Scalar("ipaddr"))

Variables = dict[str, Type | None]


def reads_verdict(pattern: tree.Pattern, path: Path, schema: Schema) -> bool:
    """Whether `path` is the verdict that the event got, and not a field of the schema's own."""
    signature = schema.signatures.get((pattern.action, pattern.kind))
    own = signature is not None and "verdict" in signature.fields.attributes
    return path == ("verdict",) and pattern.kind in schema.decision_kinds and not own


def compatible(one: Type, other: Type) -> bool:
    """Whether values of these types can be equal."""
    if isinstance(one, EntityOf) and isinstance(other, EntityOf):
        return not set(one.names).isdisjoint(other.names)
    if isinstance(one, SetOf) and isinstance(other, SetOf):
        return compatible(one.item, other.item)
    return one == other


def literal_type(value: bool | int | str | Entity) -> Type:
    return EntityOf((value.type,)) if isinstance(value, Entity) else Scalar(TYPE_NAMES[type(value)])


def _horizon(node: Node) -> int:
    own = seconds_of(node.window) if isinstance(node, tree.Past | tree.Since) else 0
    return own + max(map(_horizon, tree.children(node)), default=0)


def _leaves(record: RecordOf, group: str = "") -> Iterator[str]:
    for name, found in record.attributes.items():
        yield from _leaves(found, f"{group}{name}.") if isinstance(found, RecordOf) else [group + name]


def _present(condition: Node, truth: bool = True) -> set[Reference]:
    """The paths that must have a value if `condition` comes out as `truth`."""
    match condition:
        case tree.Has(_, base, path) if truth and (start := tree.reference_of(base)):
            return {Reference(start.root, start.path + path[: length + 1]) for length in range(len(path))}
        case tree.Operation(_, "!", (operand,)):
            return _present(operand, not truth)
        case tree.Chain(_, operator, operands) if operands:
            each = [_present(operand, truth) for operand in operands]
            return set.union(*each) if (operator == "&&") == truth else set.intersection(*each)
    return set()


def _guarded_leaves(node: Node, present: set[Reference]) -> Iterator[tuple[tree.Leaf, set[Reference]]]:
    match node:
        case tree.Leaf():
            yield node, present
        case tree.Chain(_, operator, operands):
            present = present | _present(node, operator == "&&")
            for operand in operands:
                yield from _guarded_leaves(operand, present)
        case tree.If(_, condition, then, otherwise):
            yield from _guarded_leaves(condition, present)
            yield from _guarded_leaves(then, present | _present(condition))
            yield from _guarded_leaves(otherwise, present | _present(condition, truth=False))
        case _:
            for child in tree.children(node):
                yield from _guarded_leaves(child, present)


def check_leaves(rule: tree.Rule, within: list[Setting], schema: Schema, report: Report) -> None:
    for leaf, present in _guarded_leaves(tree.Chain(rule.span, "&&", rule.conditions), set()):
        checker = _Checker(schema, within, present, report)
        checker.formula(leaf.formula, {})
        for pin in () if any(tree.find(leaf, tree.Pattern)) else schema.keys:
            checker.asked(pin.source, leaf.span, pinned=True)
        for conjunct in tree.conjuncts(leaf.formula):
            checker.require_varying(conjunct)
        if schema.max_horizon and (horizon := _horizon(leaf)) > schema.max_horizon:
            message = f"this looks back {interval(horizon)}, past the `max_horizon` of {interval(schema.max_horizon)}"
            report.error("window", message, leaf.span)


class _Checker:
    def __init__(self, schema: Schema, within: list[Setting], present: set[Reference], report: Report) -> None:
        self._schema = schema
        self._within = within
        self._present = present
        self._report = report
        self._listed: frozenset[str] = frozenset()
        """The variables of the enclosing aggregates, which do not make a condition depend on an event."""

    def _mistyped(self, message: str, span: Span, help: str | None = None) -> None:
        self._report.error("type", message, span, help)

    def require_varying(self, scope: Node) -> None:
        for node in tree.walk(scope):
            if isinstance(node, tree.Pattern | tree.Timepoint | tree.Aggregate):
                return
            if isinstance(node, tree.Name) and node.name not in self._listed:
                return
        help = "move it to the rule's Cedar part, in `when { }`"
        self._report.error("constant", "this condition does not depend on any event", scope.span, help)

    def formula(self, node: Node, variables: Variables) -> None:
        match node:
            case tree.Pattern():
                self._pattern(node, variables)
            case tree.Both() | tree.Not():
                for part in tree.children(node):
                    self.formula(part, variables)
            case tree.Past(window=window) | tree.Since(window=window):
                self._window(window)
                for part in (node.body,) if isinstance(node, tree.Past) else (node.left, node.anchor):
                    self.formula(part, variables)
                    self.require_varying(part)
            case tree.Exists(_, binder, body):
                outer, self._listed = self._listed, self._listed - {name_of(binder.variable)}
                self.formula(body, variables | self._declared((binder,)))
                self.require_varying(body)
                self._listed = outer
            case tree.Timepoint(_, variable):
                self._require(variable, TIMEPOINT, "`tp` takes", variables)
            case tree.Like(_, subject):
                self._require(subject, STRING, "`like` takes", variables)
            case tree.Comparison(span, operator, left, right):
                self._comparison(span, operator, left, right, variables)

    def _window(self, window: Node) -> None:
        if seconds_of(window) <= 0:
            self._report.error("window", "a window must be positive", window.span)
        elif seconds_of(window) > self._schema.max_window:
            message = f"this window is longer than the `max_window` of {interval(self._schema.max_window)}"
            self._report.error("window", message, window.span, "raise `max_window` in the event schema")

    def _declared(self, binders: tuple[tree.Binder, ...]) -> Variables:
        declared: Variables = {}
        for binder in binders:
            name = name_of(binder.variable)
            if name in declared:
                self._mistyped(f"`{spelling(name)}` is listed twice", binder.variable.span)
            entity = EntityOf((binder.type,)) if binder.type in self._schema.entity_types else None
            declared[name] = _BINDER_TYPES.get(binder.type, entity)
            if declared[name] is None:
                help = suggest(binder.type, [*_BINDER_TYPES, *self._schema.entity_types])
                self._mistyped(f"a variable cannot have the type `{binder.type}`", binder.type_span, help)
        return declared

    def _types(self, term: Node, variables: Variables) -> list[Type]:
        """Each type that `term` has in some setting; none if it is unknown."""
        match term:
            case tree.Literal(_, value):
                return [literal_type(value)]
            case tree.Name(_, name) if found := variables[name]:
                return [found]
            case tree.DecimalLiteral(span, text):
                try:
                    parse_decimal(text)
                except ValueError as error:
                    self._mistyped(f"this is not a decimal: {error}", span)
                return [DECIMAL]
            case tree.Asked(span, reference):
                return self.asked(reference, span)
            case tree.Aggregate(_, summed, binders, body):
                declared = self._declared(binders)
                outer, self._listed = self._listed, self._listed | frozenset(declared)
                self.formula(body, variables | declared)
                self.require_varying(body)
                self._listed = outer
                if summed:
                    self._require(summed, LONG, "`sum` adds", declared)
                return [LONG]
        return []

    def asked(self, reference: Reference, span: Span, pinned: bool = False) -> list[Type]:
        with self._report.catching():
            found = typed(reference, span, self._within, self._schema)
            for prefix in found.optional:
                if pinned:
                    self._report.error("optional", f"a pin on this event reads `{prefix}`, which is optional", span)
                elif prefix.root == "context" and prefix not in self._present:
                    help = (
                        f"guard it with `when {{ {Reference(prefix.root, prefix.path[:-1])} has {prefix.path[-1]} }}`"
                    )
                    self._report.error("optional", f"`{prefix}` is optional", span, help)
            return found.types
        return []

    def _require(self, term: Node, expected: Type, context: str, variables: Variables) -> None:
        if isinstance(term, tree.Wildcard):
            self._mistyped("a wildcard has no value to compare", term.span)
        for found in self._types(term, variables):
            if found != expected:
                self._mistyped(f"{context} a {expected}, and this is a {found}", term.span)

    def _matchable(self, found: Type, span: Span) -> bool:
        if found in _UNMATCHABLE:
            self._mistyped(f"a formula cannot compare {found} values", span, "compare them in the rule's Cedar part")
        return found not in _UNMATCHABLE

    def _comparison(self, span: Span, operator: str, left: Node, right: Node, variables: Variables) -> None:
        if operator not in ("==", "!=") or isinstance(left, tree.Wildcard) or isinstance(right, tree.Wildcard):
            for operand in (left, right):
                if operator not in ("==", "!=") or isinstance(operand, tree.Wildcard):
                    self._require(operand, LONG, f"`{operator}` takes", variables)
            return
        lefts, rights = self._types(left, variables), self._types(right, variables)
        pairs = [(one, other) for one in lefts for other in rights]
        if pairs and isinstance(left, tree.Asked) and isinstance(right, tree.Asked):
            each = (
                [typed(side.reference, span, [one], self._schema).types for side in (left, right)]
                for one in self._within
            )
            pairs = [(one, other) for ones, others in each for one in ones for other in others]
        for one, other in pairs:
            if self._matchable(one, span) and not compatible(one, other):
                self._mistyped(f"`{operator}` compares a {one} with a {other}", span)

    def _pattern(self, pattern: tree.Pattern, variables: Variables) -> None:
        if pattern.kind not in self._schema.kinds:
            help = suggest(pattern.kind, self._schema.kinds)
            self._report.error("unknown-kind", f"there is no kind of event `{pattern.kind}`", pattern.kind_span, help)
        signature = self._schema.signatures.get((pattern.action, pattern.kind))
        if signature is None:
            return
        for pin in signature.pins if self._schema.actions[pattern.action].principal.names else ():
            expected, found = (
                type_at(signature.fields, pin.field),
                self.asked(pin.source, pattern.kind_span, pinned=True),
            )
            # An action's principal may be of a type that another's cannot be, so for entities one fit is enough.
            fits = any if isinstance(expected, EntityOf) else all
            if (
                expected
                and found
                and self._matchable(expected, pattern.kind_span)
                and not fits(compatible(one, expected) for one in found)
            ):
                message = f"`{'.'.join(pin.field)}` is a {expected}, and is pinned to `{pin.source}`, a {found[0]}"
                self._mistyped(message, pattern.kind_span)
        for constraint in pattern.constraints:
            name, verdict = ".".join(constraint.path), reads_verdict(pattern, constraint.path, self._schema)
            expected = STRING if verdict else type_at(signature.fields, constraint.path)
            if expected is None:
                message = f"`{pattern.action}::{pattern.kind}` has no field `{name}`"
                self._report.error("unknown-field", message, constraint.path_span, _field_help(name, signature.fields))
            elif isinstance(expected, RecordOf):
                help = suggest(name, _leaves(expected, f"{name}."))
                self._mistyped(f"`{name}` is a group, and a pattern names its fields", constraint.path_span, help)
            else:
                self._constraint(constraint, expected, variables)
            match constraint.term:
                case tree.Literal(span, str(text)) if verdict and text not in ("allow", "deny"):
                    self._mistyped('a verdict is "allow" or "deny"', span)

    def _constraint(self, constraint: tree.Constraint, expected: Type, variables: Variables) -> None:
        name, term = ".".join(constraint.path), constraint.term
        if constraint.pattern and expected != STRING:
            self._mistyped(f"`like` takes a String, and `{name}` is a {expected}", constraint.span)
        if isinstance(term, tree.Wildcard) or not self._matchable(expected, constraint.span):
            return
        for found in self._types(term, variables):
            if not compatible(found, expected):
                help = None
                if isinstance(expected, EntityOf) and isinstance(term, tree.Literal) and isinstance(term.value, str):
                    help = f"write `{Entity(expected.names[0], term.value)}`" if expected.names else None
                self._mistyped(f"`{name}` is a {expected}, and this is a {found}", term.span, help)
            elif isinstance(term, tree.Name) and found != expected:
                self._mistyped(f"`{name}` is a {expected}, and this variable holds only a {found}", term.span)


def _field_help(name: str, fields: RecordOf) -> str | None:
    if name == "verdict":
        return "only a request has a verdict; an outcome means that its request was allowed"
    if name.startswith("output.") and "output" not in fields.attributes:
        return "outputs are on the `response`"
    return suggest(name, _leaves(fields))
