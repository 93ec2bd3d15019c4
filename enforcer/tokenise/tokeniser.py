"""Replaces the values in some texts and JSON documents.

Whatever is given together is searched twice: for new values, and then for all known ones. So a name is replaced in a
note even if the field that shows it to be a name comes after the note.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import chain, compress
from operator import attrgetter, ne, not_
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from enforcer.config.protect import LITERAL
from enforcer.tokenise import Unprotectable, json_text
from enforcer.tokenise.detectors import Detector, Spans
from enforcer.tokenise.escapes import SEPARATOR, Unescaped
from enforcer.tokenise.fields import Field, Slot, members
from enforcer.tokenise.json_text import JsonText
from enforcer.tokenise.vault import Vault
from ingest.log.tokens import Entry

Item: TypeAlias = bytes | JsonText
_Found: TypeAlias = dict[tuple[int, int], Entry]
"""By the start and the negated end, so that the longest comes first."""

_LAYERS_OF_ESCAPES = 3
_SLICE_BYTES, _MAX_PLACED = 16 << 10, 50_000
_NUMBERED = re.compile(rb"_[0-9]{3}")
_MAY_BE_JSON = re.compile(rb"\s*[\[{]")
_MEANT_AS_JSON = re.compile(rb'\s*(?:\[\s*)*\{\s*"')


class Search(Struct, frozen=True):
    """What to look for in the replies of one place."""

    fields: tuple[Field, ...]
    detectors: tuple[Detector, ...]
    sources: frozenset[str]
    """The tables that have this place in `from`."""
    tables: frozenset[str]
    """Those that a new value belongs to: the same, or else those that resolve something here."""


class Tokeniser:
    def __init__(self, vault: Vault, search: Search) -> None:
        self._vault, self._search = vault, search
        self._detectors = (*search.detectors, Detector(LITERAL, self._lookalikes))
        self._of_kind = {detector.kind: detector for detector in search.detectors}
        self._used: set[Entry] = set()
        self._placed = defaultdict[str, dict[str, tuple[Entry, msgspec.Raw]]](dict)
        self._known = vault.known
        """Another one means that the table has been pruned."""

    def take_counts(self) -> Counter[str]:
        """How many different values of each kind have been replaced since this was last asked."""
        used, self._used = self._used, set()
        return Counter(map(attrgetter("kind"), used))

    def _lookalikes(self, text: bytes) -> Spans:
        return map(re.Match.span, self._vault.token.finditer(text)) if _NUMBERED.search(text) else ()

    def _field_entry(self, kind: str, value: bytes, is_bare: bool) -> Entry:
        if (entry := self._vault.known.by_spelling.get(value)) and entry.kind == kind and value in entry.spellings:
            return entry
        inner = self._of_kind[kind].values(value) if kind in self._of_kind and len(value) < 256 else ()
        key = next((key for start, end, key in inner if end - start == len(value)), value)
        return self._vault.entry(kind, value, key, self._search.tables, is_bare)

    def _replace(self, kind: str, slots: Iterable[Slot]) -> None:
        placed, use = self._placed[kind], self._used.add
        for parent, key in slots:
            type_ = type(value := parent[key])
            if type_ is str and (found := placed.get(value)):
                use(found[0])
                parent[key] = found[1]
            elif type_ is dict or type_ is list:
                self._replace(kind, members(value))
            elif value is not None and value != "" and type_ is not msgspec.Raw:
                text = value.encode() if type_ is str else json_text.encode(value)
                use(entry := self._field_entry(kind, text, is_bare=type_ is not str))
                parent[key] = token = json_text.placed(entry.token)
                if type_ is str and len(placed) < _MAX_PLACED:
                    placed[value] = entry, token

    def _with_fields_replaced(self, data: bytes, is_wrapped: bool) -> bytes | None:
        documents: list[Any] | None = json_text.documents(data)
        if not (self._search.fields and documents):
            return None if documents is None else data
        if self._known is not self._vault.known:
            self._known = self._vault.known
            self._placed.clear()
        roots = documents
        if is_wrapped:
            inner = documents[0]["result"]
            roots = [*documents, inner, *(inner if type(inner) is list else ())]
        try:
            # All are found first, so that a path's filter sees real values.
            for kind, slots in [(field.kind, field.slots(roots)) for field in self._search.fields]:
                self._replace(kind, slots)
            encoded = json_text.encode_lines(documents)
        except RecursionError:
            raise Unprotectable("its JSON is nested too deeply") from None
        return encoded if data.endswith(b"\n") else encoded[:-1]

    def json(self, data: bytes, is_wrapped: bool = False) -> JsonText | None:
        """With its fields replaced, if it is one or more JSON values. Lines are parsed a few at a time.

        If it `is_wrapped`, it is one `{"result": x}`, and paths start also at `x` and at each of its items.
        """
        done, start = [], 0
        while start < len(data):
            end = data.find(b"\n", start + _SLICE_BYTES) + 1 or len(data)
            if (part := self._with_fields_replaced(data[start:end], is_wrapped)) is None and end < len(data):
                part, end = self._with_fields_replaced(data[start:], is_wrapped), len(data)
            if part is None:
                return None
            done.append(part)
            start = end
        return JsonText(b"".join(done))

    def text(self, data: bytes, follows_json: bool = False) -> bytes:
        """It has turned out not to be JSON."""
        if self._search.fields and (follows_json or _MEANT_AS_JSON.match(data)):
            raise Unprotectable("it starts as JSON and is not, so its fields cannot be found")
        return data

    def item(self, data: bytes) -> Item:
        return (self.json(data) or self.text(data)) if _MAY_BE_JSON.match(data) else data

    def rewrite(self, items: Sequence[Item]) -> list[bytes]:
        changes = self._changes([*chain(*(item.texts if isinstance(item, JsonText) else [item] for item in items))])
        self._vault.commit(self._used, self._search.sources)
        return [item.changed(changes) if isinstance(item, JsonText) else changes.get(item, item) for item in items]

    def _changes(self, texts: list[bytes]) -> dict[bytes, bytes]:
        """A text that is all one known value needs no search."""
        entries = [*map(self._vault.known.by_spelling.get, texts)]
        self._used.update(whole := [*filter(None, entries)])
        changes = dict(zip(compress(texts, entries), map(attrgetter("token"), whole), strict=True))
        others = [*compress(texts, map(not_, entries))]
        if found := self._found(block := SEPARATOR.join(others)):
            after = self._replaced(block, found).split(SEPARATOR)
            changes.update(compress(zip(others, after, strict=True), map(ne, others, after)))
        return changes

    def _detected(self, text: bytes, taken: Container[tuple[str, int]]) -> _Found:
        """Those of the kinds and ends in `taken` have been found, without an escape that stands before them."""
        vault, tables, found = self._vault, self._search.tables, _Found()
        by_spelling = vault.known.by_spelling
        for detector in self._detectors:
            for start, end in detector.candidates(text):
                if entry := by_spelling.get(candidate := text[start:end]):
                    found[start, -end] = entry
                    continue
                for first, last, key in detector.values(candidate):
                    if (detector.kind, start + last) not in taken:
                        value = candidate[first:last]
                        entry = by_spelling.get(value) or vault.entry(detector.kind, value, key, tables)
                        found[start + first, -start - last] = entry
        return found

    def _found(self, block: bytes) -> _Found:
        texts, views = [block], list[Unescaped]()
        while len(views) < _LAYERS_OF_ESCAPES and (view := Unescaped(texts[-1])).text:
            views.append(view)
            texts.append(view.text)
        # What is found with the escapes undone is the real value, so it is learnt first and it wins.
        layers, taken = [self._detected(texts[-1], ())], set[tuple[str, int]]()
        for text, view in reversed([*zip(texts, views, strict=False)]):
            taken.update((entry.kind, -span[1]) for span, entry in layers[-1].items())
            taken = {(kind, view.source(end)) for kind, end in taken}
            layers.append(self._detected(text, taken))
        known, found = self._vault.indexed(), _Found()
        for text, detected in zip(reversed(texts), layers, strict=True):
            found = detected | {(start, -end): entry for start, end, entry in known.find(text)} | found
            if views:
                source = views.pop().source
                found = {(source(start), -source(-end)): entry for (start, end), entry in found.items()}
        return found

    def _replaced(self, block: bytes, found: _Found) -> bytes:
        """A space sets a token apart from text with which it would read as another token."""
        pieces, done, prefixes = [], 0, self._vault.prefixes
        for span in sorted(found):
            if (end := -span[1]) > done:
                if not (entry := found[span]).token:
                    entry = self._vault.entry(entry.kind, entry.key, entry.key, entry.tables)
                self._used.add(entry)
                before = block[done : span[0]]
                if done and before[:1].isdigit():
                    pieces.append(b" ")
                if prefixes and before.endswith(prefixes.get(entry.kind, ())):
                    before += b" "
                pieces += before, entry.token
                done = end
        if block[done : done + 1].isdigit():
            pieces.append(b" ")
        return b"".join([*pieces, block[done:]])
