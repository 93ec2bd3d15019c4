"""What is found, and that nothing else is changed, however a body is encoded and cut."""

import gzip
import json
import random
import re
import zlib
from email import message_from_bytes
from itertools import product
from urllib.parse import parse_qs, quote, quote_plus
from xml.etree import ElementTree

import jsonpath_rfc9535
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from phonenumbers import COUNTRY_CODE_TO_REGION_CODE, PhoneNumberType, example_number_for_type, format_number

from enforcer.config.shape import read_config, read_egress
from enforcer.http.targets import Origin
from enforcer.tokenise import Unprotectable, bodies, json_text, vault
from enforcer.tokenise.bodies import TokenisedBody
from enforcer.tokenise.compression import Inflater
from enforcer.tokenise.fields import Field
from enforcer.tokenise.phones import Phones
from enforcer.tokenise.scopes import Scopes
from ingest.errors import InputError
from ingest.log import tokens

JSON, LINES, TEXT, EVENTS = "application/json", "application/x-ndjson", "text/plain", "text/event-stream"
PEM = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0B\nAQEFAASCBKcwggSjAgEAAoIB\n-----END PRIVATE KEY-----"


def tokenised(guard, type_, *pieces, coding=b"identity"):
    body, inflater, out = TokenisedBody(guard.tokeniser(), type_.encode()), Inflater([coding]), b""
    for index, piece in enumerate(pieces, 1):
        piece = piece.encode() if isinstance(piece, str) else piece
        out += b"".join(body.feed(part, False) for part in inflater.feed(piece, index == len(pieces)))
    return out + body.feed(b"", True)


def as_json(guard, data):
    return json.loads(tokenised(guard, JSON, json.dumps(data)))


FOUND = {
    "EMAIL": ["jane.doe+tag@mail.example.co.uk", "o'brien@example.org", "josé@bücher.example", "a@b.cc"],
    "PHONE": [
        *("+1 415 555 0132", "(415) 555-0132", "415.555.0132", "4155550132", "1-415-555-0132", "+14155550132"),
        *("+44 20 7946 0958", "+44 (0)20 7946 0958", "+1-555-0100", "555-123-4567", "+49 30/901820", "+15551234567"),
        "415\u2011555\u20110132",
    ],
    "CARD": ["4111111111111111", "4111 1111 1111 1111", "5500-0000-0000-0004", "3782 822463 10005"],
    "IBAN": ["GB82WEST12345698765432", "DE89 3704 0044 0532 0130 00", "BE68 5390 0754 7034"],
    "SSN": ["123-45-6789", "123 45 6789"],
    "API_KEY": ["sk-abcdefghij0123456789", "AKIAIOSFODNN7EXAMPLE", "ghp_" + "a1" * 18, PEM],
    "MRN": ["MRN-0012345"],
}


@pytest.mark.parametrize("kind", FOUND)
def test_each_detector_finds_its_values_in_any_surroundings(guards, kind):
    for value in FOUND[kind]:
        for around in ("{}", "see {}.", "('{}', EUR 12)", "<b>{}</b>", "a,{},7", "2026-12-26: {} AND MORE", "{} 9am"):
            assert tokenised(guards()[0], TEXT, around.format(value)).decode() == around.format(f"{kind}_001")


def test_what_only_resembles_a_value_is_left(guards):
    text = """2026-12-26 10:30:00 2026-12-26T10:30:00+00:00 1766739600 1766739600123 192.168.100.200 37.7749295012
        4111111111111112 0.4111111111111111 GB82WEST12345698765433 000-45-6789 666-45-6789 2026-000123 v1.22.333
        550e8400-e29b-41d4-a716-446655440000 @channel user@localhost risk-assessment-tool MRN-123
        100-2000 $1,234,567.89"""
    assert tokenised(guards()[0], TEXT, text).decode() == text


def test_spellings_of_one_value_share_a_token_and_neighbours_are_told_apart(guards):
    text = "(415) 555-0132 +1 415 555 0133 415-555-0132 415-555-0134 12 A@x.org a@X.org"
    assert tokenised(guards()[0], TEXT, text) == b"PHONE_001 PHONE_002 PHONE_001 PHONE_003 12 EMAIL_001 EMAIL_001"
    british = guards('[protect.p]\nfrom = ["source.example"]\ndetect = ["phone"]\nphone_region = "GB"')[0]
    assert tokenised(british, TEXT, "020 7946 0958 or +442079460958") == b"PHONE_001 or PHONE_001"


def test_a_value_is_replaced_wherever_and_however_it_appears_again(guards):
    source, sink = guards()
    record = {"note": "Zoë O'Neil called", "appointments": [{"name": "Zoë O'Neil"}, {"name": "Will"}, {"name": None}]}
    assert as_json(source, record) == {
        "note": "PATIENT_001 called",
        "appointments": [{"name": "PATIENT_001"}, {"name": "PATIENT_002"}, {"name": None}],
    }
    name = record["appointments"][0]["name"]
    forms = (
        name.upper(),
        quote(name),
        quote_plus(name),
        quote(quote(name)),
        "Zo&euml; O&#39;Neil",
        json.dumps(name)[1:-1],
        name.replace("'", "\u2019"),
    )
    for guard in (source, sink):
        assert {tokenised(guard, TEXT, f"[a] {form}!") for form in forms} == {b"[a] PATIENT_001!"}
        assert tokenised(guard, TEXT, "Will's will, Willow, WILL") == b"PATIENT_002's will, Willow, PATIENT_002"
    assert as_json(source, {name: json.dumps({"a": "\n" + name})}) == {"PATIENT_001": '{"a": "\\nPATIENT_001"}'}
    assert tokenised(source, TEXT, "?to=jane%2Edoe%40example.com&n=%28415%29+555-0132") == b"?to=EMAIL_001&n=PHONE_001"


def test_numbers_become_strings_and_the_rest_keeps_its_digits(guards):
    source, sink = guards()
    body = '{"age":42,"n":42,"card":4111111111111111,"x":1.10e+400,"big":123456789012345678901234567890,"s":"\\ud83d"}'
    expected = (
        body.replace(":42", ':"AGE_001"', 1).replace("4111111111111111", '"CARD_001"').replace("\\ud83d", "\ufffd")
    )
    assert tokenised(source, JSON, body).decode() == expected
    assert sink.resolver().json(b'{"AGE_001": ["AGE_001", "is AGE_001"]}') == b'{"42": [42, "is 42"]}'
    assert as_json(source, {"name": {"given": ["Al", "B"], "ok": True}})["name"] == {
        "given": ["PATIENT_001", "PATIENT_002"],
        "ok": "PATIENT_003",
    }


def test_text_that_looks_like_a_token_or_would_complete_one_fetches_nothing(guards):
    source, sink = guards()
    as_json(source, {"home": "212-555-0100", "other": [f"415-555-0{n:03}" for n in range(100, 300)]})
    tricks = ["PHONE_001", "xPHONE_001", "PHONE%5F001", "HOME_415-555-0100"]
    body = json.dumps({"a": tricks, "b": "PHONE_001"}).replace('"PHONE_001"}', '"PHONE\\u005f001"}')
    shown = json.loads(tokenised(source, JSON, body))
    assert shown == {"a": ["LITERAL_001", "xLITERAL_001", "LITERAL_001", "HOME_ PHONE_001"], "b": "LITERAL_001"}
    assert sink.resolver().text(b"LITERAL_001 HOME_PHONE_001 PHONE_999") == b"LITERAL_001 HOME_PHONE_001 PHONE_999"
    assert as_json(source, {"name": "Jane Doe", "a": "Jane Doe1"})["a"] == "PATIENT_001 1"
    assert sink.resolver().text(as_json(source, {"name": "PHONE_001"})["name"].encode()) == b"PHONE_001"


def test_one_tables_values_do_not_resolve_where_only_another_sends_its_own(guards):
    table = '[protect.{}]\nfrom = ["{}.example"]\ndetect = ["phone"]\n'
    source, sink = guards(table.format("a", "source") + table.format("b", "sink") + 'resolve.PHONE = ["sink.example"]')
    assert tokenised(source, TEXT, "415-555-0132") + tokenised(sink, TEXT, " 415-555-0133") == b"PHONE_001 PHONE_002"
    assert sink.resolver().text(b"PHONE_001 PHONE_002") == b"PHONE_001 415-555-0133"


NAMES = st.text('abéß李😀 "\\/&%<', min_size=1, max_size=6).map("Qu{}zz".format)
FILLER = st.text('gh ,.:"\\{}[]é😀\t', max_size=8)


@st.composite
def records(draw):
    """One, and the same with a mark in place of each value."""
    number = draw(st.integers(100, 199))
    values = {"PATIENT": draw(NAMES), "PHONE": f"(415) 555-0{number}", "EMAIL": f"u{number}@example.org"}
    values |= {"MRN": f"MRN-0000{number}", "CARD": "4111 1111 1111 1111"}
    note = [(draw(FILLER), kind) for kind in draw(st.lists(st.sampled_from([*values]), max_size=3))]
    other = draw(st.sampled_from([1.5, -7, None, True, [], {}]))
    return [
        {"note": "".join(f"{filler} {of[kind]}; " for filler, kind in note), "name": of["PATIENT"], "other": other}
        for of in (values, {kind: f"{kind}_#" for kind in values})
    ]


FORMATS = {
    LINES: lambda items, dump: "".join(f"{dump(item)}\r\n" for item in items),
    EVENTS: lambda items, dump: "".join(f"data: {dump(item)}\n\n" for item in items),
    JSON: lambda items, dump: dump({"appointments": items}, indent=1),
}
CODINGS = {b"identity": bytes, b"gzip": gzip.compress, b"deflate": zlib.compress}


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck])
@given(
    st.lists(records(), min_size=1, max_size=2), st.sampled_from([*FORMATS]), st.sampled_from([*CODINGS]), st.booleans()
)
def test_a_body_that_is_split_at_any_byte_leaks_nothing_and_loses_nothing(
    guards, monkeypatch, pairs, type_, coding, is_ascii
):
    monkeypatch.setattr(vault.tokens, "append", lambda *_: None)  # Only for speed.
    real, marked = map(list, zip(*pairs, strict=True))
    body = FORMATS[type_](real, lambda item, **more: json.dumps(item, ensure_ascii=is_ascii, **more)).encode()
    body, guard = CODINGS[coding](body), guards()[0]
    for pieces in [[body[:at], body[at:]] for at in range(len(body) + 1)] + [[bytes([byte]) for byte in body]]:
        guard.vault._load()  # Nothing is known beforehand.
        out = tokenised(guard, type_, *pieces, coding=coding).decode()

        def parsed(text):
            lines = (line.removeprefix("data: ") for line in text.split("\n") if line)
            return json.loads(text)["appointments"] if type_ == JSON else [*map(json.loads, lines)]

        def value(token):
            return json.dumps(guard.vault.by_token[token[0].encode()].spellings[0].decode())[1:-1]

        assert parsed(re.sub("_[0-9]{3}", "_#", out)) == marked
        assert parsed(re.sub("[A-Z]+_[0-9]{3}", value, out)) == real


@pytest.mark.parametrize("charset", ["utf-8", "utf-16", "iso-8859-1"])
def test_text_that_is_split_at_any_byte_does_neither(guards, charset):
    guard = guards()[0]
    as_json(guard, {"name": "Zoë Doe"})
    text = "to {}\r\n{}\nor {}, é {}"
    body = text.format("Zoë Doe", PEM, "+1 415 555 0132", "a@example.org").encode(charset)
    expected = text.format("PATIENT_001", "API_KEY_001", "PHONE_001", "EMAIL_001")
    for at in range(len(body)):
        assert tokenised(guard, f"{TEXT}; charset={charset}", body[:at], body[at:]).decode(charset) == expected


REFUSED = [
    ("image/png", b"a", b"identity", "its type is not"),
    (TEXT, b"\xff", b"identity", "not text in its charset"),
    (TEXT, "a@b.cc".encode("utf-16-le"), b"identity", "is not text"),
    ("", b"%PDF-1.4", b"identity", "is not text"),
    (f"{TEXT}; charset=utf-7", b"a", b"identity", "its charset"),
    (JSON, b'{"name": "Jane', b"identity", "not the JSON"),
    (TEXT, b'{"name": "Jane', b"identity", "starts as JSON"),
    (JSON, b"[" * 100_000, b"identity", "too deeply"),
    (TEXT, b"a", b"br", "compressed"),
    (TEXT, b"plain text", b"gzip", "compressed"),
    (TEXT, gzip.compress(b"text")[:-3], b"gzip", "cut off"),
    (TEXT, gzip.compress(b"a" * 3_000_000), b"gzip", "over the limit"),
]


def test_what_cannot_be_inspected_is_refused_with_the_cause(guards, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_RECORD_BYTES", 1 << 20)
    monkeypatch.setattr(vault, "MAX_VALUES", 2)
    guard = guards()[0]
    for type_, body, coding, why in [*REFUSED, (TEXT, b"a@x.cc b@x.cc c@x.cc", b"identity", "table is at its limit")]:
        with pytest.raises(Unprotectable, match=why):
            tokenised(guard, type_, body, coding=coding)
    raw = zlib.compress(b"a@x.cc\n" * 99_999, wbits=-15)
    assert tokenised(guard, TEXT, raw, coding=b"deflate") == b"EMAIL_001\n" * 99_999
    assert tokenised(guard, TEXT, gzip.compress(b"a@x") + gzip.compress(b".cc"), coding=b"gzip") == b"EMAIL_001"


def test_a_value_is_escaped_for_where_it_stands(guards):
    source, sink = guards()
    name = 'é", "admin": true & <a href=\'x\'>]]> ,=%+/?#\\\n'
    as_json(source, {"appointments": [{"name": name}, {"name": ".."}]})

    def sent(type_, body):
        return sink.resolver().body(body.encode(), type_.encode()).decode()

    nested = json.dumps({"a": "PATIENT_001"})
    for type_ in (JSON, "application/x-www-form-urlencoded", ""):
        assert json.loads(sent(type_, '{"a": "to PATIENT_001", "b": "MRN_001"}')) == {"a": f"to {name}", "b": "MRN_001"}
    assert json.loads(json.loads(sent(JSON, json.dumps([nested])))[0]) == {"a": name}
    form = parse_qs(sent("application/x-www-form-urlencoded", f"a=to+PATIENT_001&b={quote_plus(nested)}"))
    assert form == {"a": [f"to {name}"], "b": [json.dumps({"a": name}, ensure_ascii=False)]}
    tree = ElementTree.fromstring(sent("text/xml", "<a b='PATIENT_001'>PATIENT_001<![CDATA[PATIENT_001]]></a>"))
    assert (tree.text, tree.attrib) == (name * 2, {"b": name.replace("\n", " ")})
    assert sent("text/csv", "a,PATIENT_001\r\n") == 'a,"{}"\r\n'.format(name.replace('"', '""'))
    assert sink.resolver().url(b"/a/PATIENT_001?b=PATIENT_001").decode() == "/a/{0}?b={0}".format(quote(name, safe=""))
    assert sent("application/sql", "MRN_001") == "MRN_001"
    for attempt in (
        lambda: sent("application/sql", "'PATIENT_001'"),
        lambda: sent(JSON, "{PATIENT_001}"),
        lambda: sink.resolver().header(b"PATIENT_001"),
        lambda: sink.resolver().url(b"/a/PATIENT_002/b"),
    ):
        with pytest.raises(Unprotectable):
            attempt()


def test_no_guess_at_a_value_can_be_tested_with_a_boundary(guards):
    source, sink = guards()
    as_json(source, {"name": "Jane Doe"})
    for guess in ("Jane", "John"):
        body = f'--{guess}\r\nContent-Disposition: form-data; name="a"\r\n\r\n.\r\n--PATIENT_001\r\n--{guess}--\r\n'
        body = (resolver := sink.resolver()).body(body.encode(), f"multipart/form-data; boundary={guess}".encode())
        (part,) = message_from_bytes(b"Content-Type: %b\r\n\r\n%b" % (resolver.content_type, body)).get_payload()
        assert part.get_payload() == ".\r\n--Jane Doe"


def test_a_token_stays_where_its_value_would_not_be_known_in_an_echo(guards):
    source, sink = guards()
    as_json(source, {"name": "Will", "phone": "4155550132"})
    joined = b"/xPATIENT_001?a=9PHONE_001&b=PHONE_001%39&c=%PHONE_001&d=%41PATIENT_001&e=PHONE_001PATIENT_001"
    assert sink.resolver().url(joined) == joined
    assert sink.resolver().json(b'["\\u0041PATIENT_001", "\\nPATIENT_001"]') == b'["APATIENT_001", "\\nWill"]'
    assert sink.resolver().url(b"/_PATIENT_001?a=to%20PHONE_001%2C") == b"/_Will?a=to%204155550132%2C"


def test_a_line_of_a_value_is_hidden_and_does_not_resolve_to_the_whole(guards):
    source, sink = guards()
    as_json(source, {"name": "Jane Doe\nSpringfield"})
    assert tokenised(source, TEXT, "in Springfield") == b"in PATIENT_002"
    assert as_json(source, {"name": "Jane Doe"}) == {"name": "PATIENT_003"}
    assert sink.resolver().text(b"PATIENT_002, PATIENT_003") == b"Springfield, Jane Doe"


def test_an_escape_before_a_value_is_no_part_of_it(guards):
    source = guards()[0]
    text = r"a\n{0} %22{0}%22 \u003c{0} %2522{0}"
    assert tokenised(source, TEXT, text.format("jane@x.com")).decode() == text.format("EMAIL_001")
    assert [*source.vault.by_token] == [b"EMAIL_001"]


def test_a_boolean_is_replaced_only_in_its_field(guards):
    assert as_json(guards()[0], {"age": True, "note": "true"}) == {"age": "AGE_001", "note": "true"}


def test_fields_are_found_in_a_result_that_an_sdk_has_wrapped(guards):
    for wrap in (dict, lambda record: [record], json.dumps):
        message = {"result": {"structuredContent": {"result": wrap({"age": 42})}}}
        guards()[0].from_server(message, False)
        assert "AGE_001" in str(message) and "42" not in str(message)


def test_lines_of_json_that_turn_into_text_are_refused_however_they_are_cut(guards):
    body, guard = '{"name": "Al"}\nhello\n{"name": "Jane Doe"}\n', guards()[0]
    for at in range(len(body)):
        with pytest.raises(Unprotectable, match="starts as JSON"):
            tokenised(guard, TEXT, body[:at], body[at:])


def test_a_stream_that_outlives_a_prune_gets_tokens_that_resolve(guards, tmp_path):
    source, sink = guards()
    body, line = TokenisedBody(source.tokeniser(), LINES.encode()), b'{"name":"Jane Doe"}\n'
    body.feed(line, False)
    assert source.vault.prune(tmp_path / "state0", 2**62) == 1
    assert sink.resolver().json(body.feed(line, True)) == line


@pytest.mark.parametrize("path", ["$.a[*].b", "$.*.*", "$['a'][*]", "$.a.b", "$..b", "$.a[?@.n > 1.2].b", "$.a[-1]"])
def test_a_path_selects_what_the_library_says(guards, path):
    document = {"a": [{"b": "x", "n": 1.5}, {"b": "y", "n": 1}, {"b": {"b": "z"}}, "b", ["b"]], "c": {"b": "w"}}
    assert [parent[key] for parent, key in Field("", path).slots([document])] == jsonpath_rfc9535.find(
        path, document
    ).values()
    shown = as_json(guards(f'[protect.p]\nfrom = ["source.example"]\nfields.X = "{path}"')[0], document)
    assert ("X_001" in str(shown)) == (path != "$.a.b")


FAULTS = {
    'fields.A = "$.a["': "`protect.p.fields.A` has .* not a JSON path",
    'fields.A = "name"': "`protect.p.fields.A` has .* not a JSON path",
    'fields.name = "$.a"': "`protect.p.fields.name` must be named in",
    "fields.A = []": "`protect.p.fields.A`",
    "patterns.A = '(a'": "`protect.p.patterns.A` has .* RE2",
    "patterns.A = '(?<=a)b'": "`protect.p.patterns.A` has .* RE2",
    "patterns.A = 'a*'": "`protect.p.patterns.A` has .* no text",
    "patterns.A = '\\Aa'": "`protect.p.patterns.A` has .* one line",
    'detect = ["emial"]': "`protect.p.detect` has .* `email`",
    "": "nothing would be protected",
    'detect = ["phone"]\nresolve.PHONES = ["a.b"]': "`protect.p.resolve.PHONES` is not a known key.*`PHONE`",
    'detect = ["phone"]\nresolve.PHONE = ["https://a.b"]': "`protect.p.resolve.PHONE` has .* not a destination",
    'detect = ["phone"]\nphone_region = "UK"': "`protect.p.phone_region`",
}


def test_a_fault_in_a_table_is_a_load_error_that_names_its_key(write):
    for keys, error in FAULTS.items():
        with pytest.raises(InputError, match=error):
            read_egress(str(write("box.toml", f'[protect.p]\nfrom = ["a.example"]\n{keys}')))
    with pytest.raises(InputError, match="`mcp:crm`, which has no"):
        read_config(
            str(write("box.toml", 'name = "a"\nbox_dir = "/a"\n[protect.p]\nfrom = ["mcp:crm"]\ndetect = ["ssn"]'))
        )


def test_a_remote_server_gets_values_in_the_clear_only_if_its_port_is_listed(write):
    table = '[protect.p]\nfrom = ["mcp:a"]\ndetect = ["ssn"]\nresolve.SSN = ["mcp:a"]\n[mcp.a]\ntype = "http"\n'
    for place, is_listed in (("a.example", False), ("a.example:80", True)):
        egress = read_egress(str(write("box.toml", f'{table}destinations = ["{place}"]')))
        listed = egress.servers[0].route.destinations
        assert Scopes(egress.protect).at("a", Origin("a.example", 80), "/", listed).names_port == is_listed


def test_each_countrys_example_numbers_are_found_as_they_are_written_there():
    missed = []
    for region in (
        "US",
        "CA",
        "GB",
        "FR",
        "DE",
        "IN",
        "JP",
        "BR",
        "RU",
        "AU",
        "NL",
        "SE",
        "ES",
        "IT",
        "CN",
        "MX",
        "DK",
    ):
        phones = Phones(region)
        for type_, form in product((PhoneNumberType.MOBILE, PhoneNumberType.FIXED_LINE), range(3)):
            text = format_number(example_number_for_type(region, type_), form).encode()
            found = [
                text[start:end][a:b] for start, end in phones.runs(text) for a, b, _ in phones.within(text[start:end])
            ]
            missed += [text] * (found != [text])
    assert missed == []


def test_an_international_number_gets_the_same_key_whether_or_not_it_is_parsed():
    phones, pick, found = Phones("US"), random.Random(0), 0
    for code, length in product([*COUNTRY_CODE_TO_REGION_CODE, 999], range(5, 15)):
        digits = "".join(pick.choice("0011889234567") + pick.choice(["", "", "", " ", "-", "."]) for _ in range(length))
        run = f"+{code}{pick.choice(['', ' ', ' ('])}{digits}".rstrip(" -.").encode()
        parsed = [*phones.parsed_within(run)]
        assert parsed == [*phones.within(run)], run
        found += bool(parsed)
    assert found > 500


@pytest.mark.parametrize("size", [1, 2, 3, 7, 40])
def test_json_that_is_searched_in_pieces_comes_out_as_if_whole(guards, monkeypatch, size):
    record = {"note": 'ask "Jane Doe", on a\\', "n": [4111111111111111, 1.5], "to": "a@b.cc", "name": "Jane Doe"}
    whole = as_json(guards()[0], record)
    monkeypatch.setattr(json_text, "PIECE_BYTES", size)
    assert as_json(guards()[0], record) == whole
    assert whole == {
        "note": 'ask "PATIENT_001", on a\\',
        "n": ["CARD_001", 1.5],
        "to": "EMAIL_001",
        "name": "PATIENT_001",
    }


def test_a_new_value_is_found_in_a_text_beside_one_that_is_nothing_else(guards):
    assert as_json(guards()[0], ["a@b.cc", "to c@d.ee"]) == ["EMAIL_001", "to EMAIL_002"]
    assert as_json(guards()[0], ["a@b.cc", "EMAIL_001"]) == ["EMAIL_001", "LITERAL_001"]


def test_values_stay_known_while_their_indexes_are_merged(guards):
    source, names = guards()[0], [f"Ann {letter}son" for letter in "ABCDEFGHIJKL"]
    for count, name in enumerate(names, 1):
        as_json(source, {"name": name})
        shown = tokenised(source, TEXT, ", ".join(names[:count]) + " " * 1000).decode().rstrip()
        assert shown == ", ".join(f"PATIENT_{number:03}" for number in range(1, count + 1))


def test_values_that_were_only_appended_are_read_back_with_their_later_spellings_and_pruned(guards, tmp_path):
    source, state = guards()[0], tmp_path / "state0"
    for text in ("a@b.cc", "A@b.cc c@d.ee"):
        tokenised(source, TEXT, text)
    entries, issued = tokens.read(state)
    assert ([entry.spellings for entry in entries], issued) == ([(b"a@b.cc", b"A@b.cc"), (b"c@d.ee",)], {"EMAIL": 2})
    tokenised(source, TEXT, "e@f.gg")
    assert tokens.prune(state, 2**62) == 3
    assert b"e@f.gg" not in (state / "tokens.sqlite").read_bytes()
