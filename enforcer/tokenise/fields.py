"""JSON paths, as RFC 9535 defines them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeAlias

import jsonpath_rfc9535 as jsonpath
from jsonpath_rfc9535.segments import JSONPathChildSegment
from jsonpath_rfc9535.selectors import NameSelector, WildcardSelector

from enforcer.config.expressions import json_path
from enforcer.tokenise import Unprotectable

Slot: TypeAlias = tuple[Any, Any]
"""An object or an array, and a key in it."""


def members(value: Any) -> Iterator[Slot]:
    keys = value if type(value) is dict else range(len(value)) if type(value) is list else ()
    return ((value, key) for key in keys)


def _is_simple(segment: Any) -> bool:
    selectors = segment.selectors
    is_one = type(segment) is JSONPathChildSegment and len(selectors) == 1
    return is_one and type(selectors[0]) in (NameSelector, WildcardSelector)


class Field:
    def __init__(self, kind: str, text: str) -> None:
        self.kind, self._query = kind, json_path(text)
        segments = self._query.segments
        self._names: list[str | None] | None = None
        """If it has only names and `*`, which is None. To follow those directly is ten times as fast."""
        if all(map(_is_simple, segments)):
            self._names = [getattr(segment.selectors[0], "name", None) for segment in segments]

    def slots(self, documents: list[Any]) -> list[Slot]:
        if self._names is None:
            try:
                nodes = (node for document in documents for node in self._query.finditer(document))
                return [(node.parent.value, node.location[-1]) for node in nodes if node.parent]
            except jsonpath.JSONPathError:
                raise Unprotectable("it is nested too deeply for a path with `..`") from None
        *above, last = None, *self._names
        values: list[Any] = [documents]
        for name in above:
            if name is None:
                values = [*chain(*[v if type(v) is list else v.values() if type(v) is dict else () for v in values])]
            else:
                values = [value[name] for value in values if type(value) is dict and name in value]
        if last is None:
            return [slot for value in values for slot in members(value)]
        return [(value, last) for value in values if type(value) is dict and last in value]
