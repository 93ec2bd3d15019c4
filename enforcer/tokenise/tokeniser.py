"""Replaces the values in some texts and JSON documents.

Whatever is given together is searched twice: for new values, and then for all known ones. So a name is replaced in a
note even if the field that shows it to be a name comes after the note.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, filterfalse, groupby, islice
from operator import add, attrgetter, ne, not_
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from enforcer.config.protect import LITERAL
from enforcer.tokenise import Unprotectable, json_text
from enforcer.tokenise.detectors import Detector, Spans
from enforcer.tokenise.escapes import SEPARATOR, Unescaped
from enforcer.tokenise.fields import Field, Slot, members
from enforcer.tokenise.json_text import JsonText, Piece
from enforcer.tokenise.vault import Vault
from ingest.log.tokens import Entry

Item: TypeAlias = bytes | JsonText
_Found: TypeAlias = dict[tuple[int, int], Entry]
"""By the start and the negated end, so that the longest comes first."""
_Detected: TypeAlias = list[tuple[list[tuple[int, int]], list[Entry]]]
"""Some spans at a time, with the entry of each."""

_LAYERS_OF_ESCAPES = 3
_SLICE_BYTES, _MAX_PLACED, _BATCH_VALUES = 16 << 10, 50_000, 4096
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


class _Layer(Struct):
    """A block of texts, or those of them that have escapes, with one more level of these undone."""

    text: bytes
    view: Unescaped | None
    """The way back to the level above."""
    detected: _Detected


def _pairs(detected: _Detected) -> Iterator[tuple[tuple[int, int], Entry]]:
    return chain(*(zip(spans, entries, strict=True) for spans, entries in detected))


def _parts(item: Item) -> Iterator[bytes | Piece]:
    return (Piece(piece, item.has_escapes) for piece in item.pieces) if isinstance(item, JsonText) else iter([item])


def _texts(part: bytes | Piece) -> list[bytes]:
    return part.texts if isinstance(part, Piece) else [part]


class Tokeniser:
    def __init__(self, vault: Vault, search: Search) -> None:
        self._vault, self._search = vault, search
        self._detectors = (*search.detectors, Detector(LITERAL, self._lookalikes))
        self._of_kind = {detector.kind: detector for detector in search.detectors}
        self._used, self._committed = set[Entry](), set[Entry]()
        self._placed = defaultdict[str, dict[str, tuple[Entry, msgspec.Raw]]](dict)
        self._known = vault.known
        """Another one means that the table has been pruned."""

    def take_counts(self) -> Counter[str]:
        """How many different values of each kind have been replaced since this was last asked."""
        used, self._committed = self._committed, set()
        return Counter(map(attrgetter("kind"), used))

    def _lookalikes(self, text: bytes) -> Spans:
        return map(re.Match.span, self._vault.token.finditer(text)) if _NUMBERED.search(text) else ()

    def _field_entries(self, kind: str, values: list[bytes], is_bare: bool) -> list[Entry]:
        detector, by_spelling = self._of_kind.get(kind), self._vault.known.by_spelling

        def key_of(value: bytes) -> bytes:
            if (entry := by_spelling.get(value)) and entry.kind == kind and value in entry.spellings:
                return entry.key
            inner = detector.values(value) if detector and len(value) < 256 else ()
            return next((key for start, end, key in inner if end - start == len(value)), value)

        is_own_key = not detector and by_spelling.keys().isdisjoint(values)
        keys = values if is_own_key else [*map(key_of, values)]
        return self._vault.entries(kind, zip(values, keys, strict=True), self._search.tables, is_bare)

    def _unplaced(self, kind: str, slots: Iterable[Slot], found: list[Slot]) -> list[Slot]:
        """Replaces the values that have been placed before, and adds the others to `found`."""
        placed, use = self._placed[kind], self._used.add
        for slot in slots:
            parent, key = slot
            type_ = type(value := parent[key])
            if type_ is str and (known := placed.get(value)):
                use(known[0])
                parent[key] = known[1]
            elif type_ is dict or type_ is list:
                self._unplaced(kind, members(value), found)
            elif value is not None and value != "" and type_ is not msgspec.Raw:
                found.append(slot)
        return found

    def _replace(self, kind: str, slots: Iterable[Slot]) -> None:
        placed = self._placed[kind]
        pending = [(parent, key, parent[key]) for parent, key in self._unplaced(kind, slots, [])]
        for type_, alike in groupby(pending, key=lambda slot: type(slot[2])):
            while batch := [*islice(alike, _BATCH_VALUES)]:
                texts = [value.encode() if type_ is str else json_text.encode(value) for _, _, value in batch]
                self._used.update(entries := self._field_entries(kind, texts, is_bare=type_ is not str))
                has_room = type_ is str and len(placed) < _MAX_PLACED
                for (parent, key, value), entry in zip(batch, entries, strict=True):
                    parent[key] = token = json_text.placed(entry.token)
                    if has_room:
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
        if all(len(item.pieces) == 1 for item in items if isinstance(item, JsonText)):
            return self._rewritten([next(_parts(item)) for item in items])
        for part in chain(*map(_parts, items)):  # A new value may also stand in an earlier piece.
            self._detect(SEPARATOR.join(filterfalse(self._vault.known.by_spelling.__contains__, _texts(part))))
            self._vault.commit(())
        return [b"".join([self._rewritten([part])[0] for part in _parts(item)]) for item in items]

    def _rewritten(self, parts: list[bytes | Piece]) -> list[bytes]:
        changes = self._changes([*chain(*map(_texts, parts))])
        self._vault.commit(self._used, self._search.sources)
        self._committed |= self._used
        self._used = set()
        return [part.changed(changes) if isinstance(part, Piece) else changes.get(part, part) for part in parts]

    def _take_whole(self, texts: list[bytes], changes: dict[bytes, bytes]) -> list[bytes]:
        """A text that is all one known value needs no search. Returns the others."""
        entries = [*map(self._vault.known.by_spelling.get, texts)]
        self._used.update(whole := [*filter(None, entries)])
        changes.update(zip(compress(texts, entries), map(attrgetter("token"), whole), strict=True))
        return [*compress(texts, map(not_, entries))]

    def _changes(self, texts: list[bytes]) -> dict[bytes, bytes]:
        changes, had = dict[bytes, bytes](), self._vault.spellings
        others = self._take_whole(texts, changes)
        layers = self._detect(block := SEPARATOR.join(others))
        if self._vault.spellings != had and len(layers) == 1 and self._are_whole_and_known(others, layers[0].detected):
            others = self._take_whole(others, changes)
            layers = [_Layer(block := SEPARATOR.join(others), None, [])]
        if found := self._found(layers):
            after = self._replaced(block, found).split(SEPARATOR)
            changes.update(compress(zip(others, after, strict=True), map(ne, others, after)))
        return changes

    def _are_whole_and_known(self, texts: list[bytes], detected: _Detected) -> bool:
        """As the new values in records mostly are. To replace such texts by their places would take far longer."""
        sizes = [*map(len, texts)]
        starts = [0, *accumulate(map(len(SEPARATOR).__add__, sizes))]
        is_known = map(self._vault.known.by_spelling.__contains__, texts)
        whole = set(compress(zip(starts, map(add, starts, sizes), strict=False), is_known))
        return all(whole.issuperset(spans) for spans, _ in detected)

    def _detected(self, text: bytes, taken: Container[tuple[str, int]]) -> _Detected:
        """Those of the kinds and ends in `taken` have been found, without an escape that stands before them."""
        vault, found = self._vault, _Detected()
        for detector in self._detectors:
            known, kind, values_in = vault.known.by_spelling.get, detector.kind, detector.values
            known_spans, known_entries = list[tuple[int, int]](), list[Entry]()
            new_spans, new_values = list[tuple[int, int]](), list[tuple[bytes, bytes]]()
            for span in detector.candidates(text):
                start, end = span
                if entry := known(candidate := text[start:end]):
                    known_spans.append(span)
                    known_entries.append(entry)
                    continue
                for first, last, key in values_in(candidate):
                    if taken and (kind, start + last) in taken:
                        continue
                    if (value := candidate[first:last]) is not candidate and (entry := known(value)):
                        known_spans.append((start + first, start + last))
                        known_entries.append(entry)
                    else:
                        new_spans.append((start + first, start + last))
                        new_values.append((value, value if key == value else key))
            found.append((known_spans, known_entries))
            for at in range(0, len(new_values), _BATCH_VALUES):
                batch = slice(at, at + _BATCH_VALUES)
                found.append((new_spans[batch], vault.entries(kind, new_values[batch], self._search.tables)))
        return found

    def _detect(self, block: bytes) -> list[_Layer]:
        """What is found with the escapes undone is the real value, so it is learnt first, and comes first."""
        layers, taken = [_Layer(block, None, [])], set[tuple[str, int]]()
        while len(layers) <= _LAYERS_OF_ESCAPES and (view := Unescaped(layers[0].text)).text:
            layers.insert(0, _Layer(view.text, view, []))
        for layer in layers:
            layer.detected = self._detected(layer.text, taken)
            if layer.view:
                taken.update((entry.kind, end) for (_, end), entry in _pairs(layer.detected))
                taken = {(kind, layer.view.source(end)) for kind, end in taken}
        return layers

    def _found(self, layers: list[_Layer]) -> _Found:
        known, found = self._vault.indexed(), _Found()
        for layer in layers:
            here = {(start, -end): entry for (start, end), entry in _pairs(layer.detected)}
            found = here | {(start, -end): entry for start, end, entry in known.find(layer.text)} | found
            if layer.view:
                source = layer.view.source
                found = {(source(start), -source(-end)): entry for (start, end), entry in found.items()}
        return found

    def _replaced(self, block: bytes, found: _Found) -> bytes:
        """A space sets a token apart from text with which it would read as another token."""
        pieces, done, prefixes = [], 0, self._vault.prefixes
        for span in sorted(found):
            if (end := -span[1]) > done:
                if not (entry := found[span]).token:
                    (entry,) = self._vault.entries(entry.kind, [(entry.key, entry.key)], entry.tables)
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
