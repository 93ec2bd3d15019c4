import hashlib
import shutil
import sqlite3
from contextlib import closing

import duckdb
import msgspec
import pytest

from ingest.errors import StateError
from ingest.log.drain import drain
from ingest.log.reader import history
from ingest.log.recorder import Recorder
from ingest.log.row import Row


def record(state, count):
    recorder = Recorder(state, print)
    for _ in range(count):
        recorder.append(Row(0, recorder.seq + 1, "s", "api", "Action", "é", "request", rules=["a"]))
    return recorder


def numbers(state):
    with history(state) as connection:
        return [seq for (seq,) in connection.execute("SELECT seq FROM log ORDER BY seq").fetchall()]


def contents(state):
    return {path.name: path.read_bytes() for path in state.iterdir() if path.suffix in (".duckdb", ".sqlite")}


def test_a_reader_sees_each_row_once_wherever_it_is(tmp_path):
    record(tmp_path, 3).close()
    assert numbers(tmp_path) == [1, 2, 3]
    assert drain(tmp_path, 0) == (3, False)
    recorder = record(tmp_path, 2)
    assert numbers(tmp_path) == [1, 2, 3, 4, 5]
    assert recorder.journal.trim(3, 100)
    assert numbers(tmp_path) == [1, 2, 3, 4, 5]


def test_a_drain_that_is_repeated_adds_nothing_twice(tmp_path):
    record(tmp_path, 3).close()
    assert [drain(tmp_path, 0), drain(tmp_path, 0), drain(tmp_path, 1)] == [(3, False)] * 3
    assert numbers(tmp_path) == [1, 2, 3]


def test_the_hash_chain_is_as_documented_and_spans_restarts(tmp_path):
    for _ in range(2):
        record(tmp_path, 2).close()
        drain(tmp_path, 0)
    with duckdb.connect(tmp_path / "events.duckdb", read_only=True) as connection:
        rows = connection.execute("FROM log ORDER BY seq").fetchall()
    previous = bytes(32)
    for *columns, stored in rows:
        previous = hashlib.sha256(previous + msgspec.msgpack.encode(columns)).digest()
        assert stored == previous
    assert len(rows) == 4


def test_the_log_is_in_the_storage_format_of_duckdb_1_4(tmp_path):
    record(tmp_path, 2).close()
    drain(tmp_path, 0)
    with duckdb.connect(tmp_path / "events.duckdb", read_only=True) as connection:
        query = "SELECT tags['storage_version'] FROM duckdb_databases() WHERE path IS NOT NULL"
        assert connection.execute(query).fetchall() == [("v1.4.0+",)]
        assert connection.execute("SELECT count(*) FROM events").fetchall() == [(2,)]


def in_journal(state, statement):
    with closing(sqlite3.connect(state / "journal.sqlite", isolation_level=None)) as connection:
        connection.execute(statement)


def in_log(state, statement):
    with duckdb.connect(state / "events.duckdb") as connection:
        connection.execute(statement)


def another_log(state):
    recorder = Recorder(state / "other", print)
    for _ in range(3):
        recorder.append(Row(0, 1, "other", "api", "Action", "a", "request"))
    recorder.close()
    drain(state / "other", 0)
    shutil.copy(state / "other" / "events.duckdb", state)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda state: (state / "events.duckdb").unlink(), "is missing"),
        (lambda state: (state / "events.duckdb").write_bytes(b"rubbish" * 5000), "is damaged"),
        (lambda state: (state / "events.duckdb").write_bytes(b""), "is damaged"),
        (lambda state: (state / "journal.sqlite").write_bytes(b"rubbish" * 5000), "is damaged"),
        (lambda state: in_journal(state, "DELETE FROM journal WHERE seq <= 4"), "events 4 to 4 are in neither"),
        (lambda state: in_journal(state, "UPDATE journal SET row = x'00' WHERE seq = 5"), "event 5 of journal.sqlite"),
        (another_log, "event 3 of journal.sqlite"),
        (lambda state: in_journal(state, "PRAGMA user_version = 9"), "has format 9"),
        (lambda state: in_log(state, "UPDATE format SET version = 9"), "has format 9"),
    ],
)
def test_damage_is_reported_and_nothing_is_touched(tmp_path, damage, words):
    record(tmp_path, 3).close()
    drain(tmp_path, 0)
    record(tmp_path, 2).close()
    damage(tmp_path)
    before = contents(tmp_path)
    for attempt in (lambda: Recorder(tmp_path, print), lambda: numbers(tmp_path)):
        with pytest.raises(StateError, match=words):
            attempt()
    assert contents(tmp_path) == before
