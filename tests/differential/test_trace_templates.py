"""Lines that are read through a template, against the same lines parsed from scratch."""

import random
import re

import pytest
from msgspec import structs

from ingest.errors import InputError
from ingest.values import key
from tests.helpers.formulas import trace
from tests.helpers.seeds import seeds
from traces.dogwood_line import LineParser
from traces.dogwood_log import read_events

BUSY = (
    '@1 scope(principal: U2::"a", resource: "r") entities(U::"a": {n: 1} in [G::"g"], U::"b": {}) '
    'request_context(d: 1.5, at: datetime("2026-01-01"), s: [1, "a", {b: true}]) '
    'A::"go"::request(m: {"k 1": decimal("1.0"), x2: null}, bare: a-1 , n: -3, requestId: "r")'
)
STRINGS = ["", "a", "b", "1.5", "2026-02-30", "1.23456", "é)", r"\"", r"\n\\", "go", '"']
NUMBERS = ["0", "7", "007", "-", "1-1", "99999999999999999999", "9223372036854775807", "12345", ""]


def changed(rng, line):
    spans = [match.span() for match in re.finditer(r'"[^"]*"|[0-9]+', line)]
    for start, end in sorted(rng.sample(spans, rng.choice([0, 1, 1, 2])), reverse=True):
        new = f'"{rng.choice(STRINGS)}"' if line[start] == '"' else rng.choice(NUMBERS)
        line = line[:start] + new + line[end:]
    return line


def comparable(event):
    entities = {uid: (key(data.attributes), data.parents) for uid, data in event.entities.items()}
    return structs.replace(event, fields=key(event.fields), context=key(event.context), entities=entities, form=None)


@pytest.mark.parametrize("seed", seeds(2))
def test_a_template_reads_exactly_what_the_parser_does(seed):
    rng = random.Random(seed)
    originals, good, bad = [BUSY, BUSY, *trace(rng, 3)], [], []
    for line in (changed(rng, rng.choice(originals)) for _ in range(3000)):
        try:
            good.append((line, comparable(LineParser(line).event())))
        except InputError:
            bad.append(line)
    events = list(read_events(enumerate(line for line, _ in good), "t"))
    assert list(map(comparable, events)) == [event for _, event in good]
    assert sum(event.form is not None for event in events) > len(events) / 2
    for line in [BUSY.replace('U::"b"', 'U::"a"'), *rng.sample(bad, 40)]:
        with pytest.raises(InputError, match=r"^t:30:"):
            list(read_events(enumerate([*[BUSY] * 30, line]), "t"))
