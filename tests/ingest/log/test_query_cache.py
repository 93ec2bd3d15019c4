import os
from contextlib import suppress

import duckdb
import pytest

from ingest.errors import StateError
from ingest.log import query_cache
from ingest.log.drain import drain
from ingest.log.recorder import Recorder, log_end
from ingest.log.row import Row
from ingest.log.state import LOG, QUERY_CACHE

RANDOM = "SELECT random(), ['a'], 'b'::BLOB, NULL"
"""Only the cache gives the same answer twice."""


def record(state):
    recorder = Recorder(state, print)
    recorder.append(Row(0, recorder.seq + 1, "s", "api", "Action", "a", "request"))
    recorder.close()


def saved(state, *others):
    """The answer to `RANDOM` that a writer has tried to save."""
    answers = []

    def ask(connection):
        log_end(connection)
        answers.extend(connection.execute(query).fetchall() for query in (RANDOM, *others))

    record(state)
    drain(state, 0)
    query_cache.save(state, ask)
    return answers[0] if answers else None


def at_the_next_start(state, *queries):
    recorder = Recorder(state, print)
    try:
        with recorder.cache.history() as connection:
            return [connection.execute(query).fetchall() for query in queries]
    finally:
        recorder.close()


def test_the_next_start_has_the_saved_answers_and_asks_the_log_the_rest(tmp_path):
    answer = saved(tmp_path)
    assert at_the_next_start(tmp_path, RANDOM, "SELECT seq FROM log") == [answer, [(1,)]]
    assert not (tmp_path / QUERY_CACHE).exists()


def test_a_setting_holds_for_a_later_query_that_is_a_miss(tmp_path):
    setting = "SET threads = 7"
    answer = saved(tmp_path, setting)
    assert at_the_next_start(tmp_path, setting, RANDOM, "SELECT current_setting('threads')") == [[], answer, [(7,)]]


def test_a_query_that_failed_is_asked_again(tmp_path):
    failing = "SELECT error('no')"

    def ask(connection):
        log_end(connection)
        with suppress(duckdb.Error):
            connection.execute(failing)

    record(tmp_path)
    query_cache.save(tmp_path, ask)
    assert (tmp_path / QUERY_CACHE).exists()
    with pytest.raises(StateError, match="no"):
        at_the_next_start(tmp_path, failing)


def test_answers_are_not_used_once_another_writer_has_added_a_row(tmp_path):
    answer, cache = saved(tmp_path), (tmp_path / QUERY_CACHE).read_bytes()
    record(tmp_path)
    (tmp_path / QUERY_CACHE).write_bytes(cache)
    assert at_the_next_start(tmp_path, RANDOM) != [answer]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.chmod(0o666),
        lambda path: path.unlink() or os.mkfifo(path),
        lambda path: path.unlink() or path.mkdir(),
    ],
    ids=["cut off", "writable by others", "a FIFO", "a directory"],
)
def test_a_damaged_cache_is_a_miss(tmp_path, damage):
    answer = saved(tmp_path)
    damage(tmp_path / QUERY_CACHE)
    assert at_the_next_start(tmp_path, RANDOM) != [answer]


def test_the_cache_does_not_hide_damage_to_the_log(tmp_path):
    saved(tmp_path)
    before = (tmp_path / LOG).stat()
    (tmp_path / LOG).write_bytes(bytes(before.st_size))
    os.utime(tmp_path / LOG, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(StateError, match="is damaged"):
        Recorder(tmp_path, print)


@pytest.mark.parametrize(
    "query",
    ["FROM range(20000)", "SELECT repeat('a', 9000000)", "SELECT DATE '2026-01-31'", "CREATE TEMP TABLE t AS SELECT 1"],
)
def test_what_is_large_or_would_not_come_back_alike_is_not_saved(tmp_path, query):
    saved(tmp_path, query)
    assert not (tmp_path / QUERY_CACHE).exists()
