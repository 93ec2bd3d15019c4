"""The pyDatalog evaluator remembers what it has derived, within a decision and from one to the next."""

import pytest

from tests.helpers.support import agreed, events_of, line, program_of


def holding(formula, lines):
    program = program_of(f"permit () when temporal {{ {formula} }};")
    return [verdict == "allow" for verdict, _, _ in agreed(program, events_of(lines))]


@pytest.mark.parametrize(
    ("total", "expected"),
    [
        ("count_within(2s, Read{})", [1, 3, 2, 0]),
        ("sum_within(n, 2s, Read{input.size: n})", [5, 17, 12, 0]),
        ("count_distinct_within(p, 2s, Read{input.path: p})", [1, 2, 2, 0]),
    ],
)
def test_a_total_at_an_earlier_position_is_what_it_was_then(total, expected):
    def read(at, path, size):
        return line(at, "Read", f'path: "{path}", size: {size}')

    def write(at, path):
        return line(at, "Write", f'path: "{path}", size: 0')

    history = [read(0, "a", 5), write(0, 0), read(0, "a", 5), read(2, "b", 7), write(2, 1), read(3, "a", 5)]
    history += [write(3, 2), write(6, 3)]
    asked = [line(9, "Push", f'path: "{number}", size: {size}') for number, size in enumerate(expected)]
    formula = f"formerly within 1h (Write{{input.path: context.input.path}} && {total} == context.input.size)"
    assert holding(formula, [*history, *asked, line(9, "Push", 'path: "0", size: 2')])[-5:] == [True] * 4 + [False]


def test_a_short_previous_does_not_hide_an_event_from_a_long_one():
    formula = "!previous within 1s Read{} && previous within 1h Read{}"
    assert holding(formula, [line(0, "Read"), line(1, "Read"), line(9, "Read")]) == [False, False, True]


def test_an_event_has_no_verdict_while_it_is_decided_and_has_one_later():
    formula = '!formerly within 1h Read{verdict: "allow"}'
    assert holding(formula, [line(0, "Read"), line(1, "Read")]) == [True, False]
