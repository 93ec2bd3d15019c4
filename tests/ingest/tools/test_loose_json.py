import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ingest.depth import TooDeep
from ingest.tools.loose_json import decode, decode_shallow

PIECES = [r"\ud83d", r"\uDE00", r"\uDBFF", r"\\", "ud83d", r"\u0041", r"\"", "é"]


@given(st.lists(st.sampled_from(PIECES)))
def test_only_half_a_surrogate_pair_becomes_a_question_mark(pieces):
    text = '"' + "".join(pieces) + '"'
    assert decode(text.encode()) == json.loads(text).encode(errors="replace").decode()


def test_a_number_keeps_its_digits_beside_half_a_pair():
    assert decode(rb'["\ud83d", 0.12345678901234567890123]') == ["?", Decimal("0.12345678901234567890123")]


@pytest.mark.parametrize("text", [rb'["\ud83d", NaN]', rb'"\ud8zz"', rb'"\Ud800"', rb"[\ud800]"])
def test_what_is_not_json_is_not_mended(text):
    with pytest.raises(ValueError, match=r"JSON|truncated"):
        decode(text)


def test_brackets_in_a_string_are_no_levels():
    assert decode_shallow(b"[" * 128 + rb'"\"[[{"' + b"]" * 128)
    with pytest.raises(TooDeep, match="128 levels"):
        decode_shallow(b"[" * 129 + b'"]]"' + b"]" * 129)
