import json

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from ingest.event import EntityData, Event
from ingest.extensions import LONG_MAX, LONG_MIN, Decimal, Duration, Ip, parse_datetime
from ingest.log.row import OWN_COLUMNS, SHARED_COLUMNS, pack, to_events, to_row, unpack
from ingest.requests import EventBuilder, Outcome, Request
from ingest.values import Entity, key, set_of
from tests.helpers.support import SCHEMA, program_of, read

longs = st.integers(LONG_MIN, LONG_MAX)
entities = st.builds(Entity, st.sampled_from(["User", "A::B"]), st.text())
edges = ["0000-01-01T00:00:00+2359", "0000-02-29", "9999-12-31T23:59:59.999-2359", "1969-12-31T23:59:59.001Z"]
scalars = st.one_of(
    st.booleans(),
    longs,
    st.text(),
    entities,
    st.builds(Decimal, longs),
    st.builds(Duration, longs),
    st.builds(Ip, st.integers(0, 2**32 - 1), st.integers(0, 32), st.just(32)),
    st.builds(Ip, st.one_of(st.integers(0, 2**128 - 1), st.just(0xFFFF01020304)), st.integers(0, 128), st.just(128)),
    st.one_of(st.sampled_from(edges), st.dates().map(str)).map(parse_datetime),
)
names = st.one_of(
    st.sampled_from(["input", "output", "requestId", "sessionId", "callerPrincipal", "__entity"]), st.text()
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3).map(set_of) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)
records = st.dictionaries(names, values, max_size=3)


def read_back(event):
    row = unpack(pack(to_row(event, "api")))
    shared = "\n".join(getattr(row, name) or "" for name in SHARED_COLUMNS)
    return next(to_events([(shared, *(getattr(row, name) for name in OWN_COLUMNS))]))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(records, records, entities, records)
def test_a_row_reads_back_as_exactly_its_event(fields, context, principal, attributes):
    data = {principal: EntityData(attributes, frozenset([Entity("Team", "t")]), {"tag": 1})}
    event = Event(5, Entity("Action", "a"), "request", fields, context, principal, principal, data, "id", "s")
    before = key(fields), key(context)
    found = read_back(event)
    assert (key(found.fields), key(found.context)) == before == (key(fields), key(context))
    assert key(found.entities[principal].attributes) == key(attributes)
    assert (found.principal, found.entities) == (principal, data)


def test_an_analyst_sees_plain_json():
    inputs = {"mode": Entity("Mode", "fast"), "cost": Decimal(15_000), "tags": set_of(["b", "a"])}
    row = to_row(
        Event(5, Entity("Action", "a"), "request", {"input": inputs}, {"input": inputs}, None, None, {}), "api"
    )
    assert json.loads(row.input) == {"mode": "fast", "cost": "1.5", "tags": ["a", "b"]}
    assert row.extra is None


def test_the_quick_way_to_a_row_gives_the_same_row():
    for schema, inputs in ((SCHEMA, {"path": "é", "size": 1}), (None, read("/a"))):
        builder = EventBuilder(program_of("", schema).schema)
        for more in ({}, {"tier": "low"}, {"note": "n", "cost": 1.5}) if schema else ({},):
            asked = Request("Read", inputs | more, 'Bot::"b"') if schema else Request("fs:read", inputs)
            request = builder.request(asked, 1, "id", [])
            outcomes = [
                Outcome("", {"ok": True} if schema else {"result": "completed"}),
                Outcome(""),
                Outcome("", error="e"),
            ]
            for event in (request, *(builder.outcome(request, outcome, 2, []) for outcome in outcomes)):
                assert event.usual
                assert to_row(event, "api") == to_row(structs.replace(event, usual=False), "api")
