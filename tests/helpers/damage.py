"""Seeded settings for hypothesis, and damage to well-formed messages."""

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

from tests.helpers.seeds import ROUNDS, SEED


def seeded(examples):
    chosen = settings(max_examples=examples * ROUNDS, deadline=None, database=None, suppress_health_check=HealthCheck)
    return lambda test: seed(SEED)(chosen(test))


def _damage(data, edits):
    for at, length, insert in edits:
        at %= len(data) + 1
        data = data[:at] + insert + data[at + length :]
    return data


def damaged(samples, words):
    """One of the `samples`, with a few stretches replaced by `words` or by any bytes."""
    edit = st.tuples(st.integers(0, 255), st.integers(0, 3), st.sampled_from(words) | st.binary(max_size=2))
    return st.builds(_damage, st.sampled_from(samples), st.lists(edit, max_size=3))


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]
