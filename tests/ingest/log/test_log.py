import errno
import hashlib
import os
import resource
import shutil
import subprocess
import sys

import duckdb
import msgspec
import pytest

from ingest.errors import StateError
from ingest.log import tokens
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
    return {path.name: path.read_bytes() for path in state.iterdir() if path.name.startswith(("events", "journal"))}


def test_a_reader_sees_each_row_once_wherever_it_is(tmp_path):
    record(tmp_path, 3).close()
    assert numbers(tmp_path) == [1, 2, 3]
    assert drain(tmp_path, 0) == (3, False)
    record(tmp_path, 2).close()
    assert numbers(tmp_path) == [1, 2, 3, 4, 5]
    assert drain(tmp_path, 3) == (5, False)
    assert [path.name for path in tmp_path.glob("journal.*")] == ["journal.0000000000000004"]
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
        repeats = "host, method, operation, program, server, tool, port, body_bytes, admitted"
        rows = connection.execute(f"SELECT * EXCLUDE ({repeats}) FROM log ORDER BY seq").fetchall()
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


def newest(state):
    return max(state.glob("journal.*"))


def patch(path, at, data):
    whole = bytearray(path.read_bytes())
    whole[at : at + len(data)] = data
    path.write_bytes(whole)


def lose_a_file(state):
    lost = newest(state)
    record(state, 1).close()
    lost.unlink()


@pytest.mark.parametrize(
    "cut", [lambda data: data[:-1], lambda data: data[:-70], lambda data: data[: len(data) // 2 + 11] + bytes(200)]
)
def test_a_record_that_was_never_finished_is_passed_over(tmp_path, cut):
    record(tmp_path, 2).close()
    newest(tmp_path).write_bytes(cut(newest(tmp_path).read_bytes()))
    assert numbers(tmp_path) == [1]
    record(tmp_path, 2).close()
    assert drain(tmp_path, 0) == (3, False)
    assert numbers(tmp_path) == [1, 2, 3]


def test_sectors_that_never_reached_the_disk_are_passed_over_with_a_warning(tmp_path, capsys):
    record(tmp_path, 30).close()
    patch(newest(tmp_path), 1024, bytes(newest(tmp_path).stat().st_size - 1024))
    kept = numbers(tmp_path)
    record(tmp_path, 1).close()
    assert 5 < len(kept) < 30 and numbers(tmp_path) == [*kept, len(kept) + 1]
    assert f"goes on from event {len(kept)}" in capsys.readouterr().out


def test_after_a_sync_has_failed_nothing_more_is_recorded(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    recorder = record(tmp_path, 1)
    with monkeypatch.context() as patched, pytest.raises(StateError, match="cannot sync"):
        patched.setattr(os, "fsync", fail)
        recorder.journal.sync()
    for attempt in (recorder.journal.sync, lambda: recorder.append(Row(0, 9, "s", "api", "Action", "a", "request"))):
        with pytest.raises(StateError, match="check the disk"):
            attempt()


def test_a_write_that_fails_half_way_leaves_a_journal_that_can_go_on(tmp_path):
    recorder = record(tmp_path, 1)
    row, limits = Row(0, 9, "s", "api", "Action", "a", "request"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (newest(tmp_path).stat().st_size + 10, 5):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(StateError, match="File too large"):
                recorder.append(row)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    recorder.append(row)
    assert numbers(tmp_path) == [1, 2]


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
        (lambda state: newest(state).write_bytes(b"rubbish" * 5000), "does not start as a journal"),
        (lambda state: patch(newest(state), 31, b"\xff"), "the record at byte 22 fails its checksum"),
        (lambda state: patch(newest(state), -3, b"!"), "fails its checksum"),
        (lose_a_file, "events 4 to 5 are in neither"),
        (lambda state: (state / "journal.0000000000000009").touch(), "events 6 to 8 are in neither"),
        (another_log, "event 3 of the journal"),
        (lambda state: patch(newest(state), 17, b"0009"), "has format 9"),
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


def test_a_new_log_is_not_made_beside_the_write_ahead_log_of_another(tmp_path):
    (tmp_path / "events.duckdb.wal").write_bytes(b"rows")
    with pytest.raises(StateError, match="is missing, but not"):
        Recorder(tmp_path, print)
    assert contents(tmp_path) == {"events.duckdb.wal": b"rows"}


def test_a_token_table_that_has_been_emptied_does_not_start_its_numbers_again(tmp_path):
    tokens.write(tmp_path, [], {"PHONE": 7})
    assert tokens.read(tmp_path) == ([], {"PHONE": 7})
    os.truncate(tmp_path / "tokens.sqlite", 0)
    with pytest.raises(StateError, match="is damaged"):
        tokens.read(tmp_path)
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [0]


def test_pruning_the_token_table_copies_no_value_out_of_the_state_directory(tmp_path):
    entries = (tokens.Entry(b"A_%d" % n, "A", b"k", (bytes(50_000),), False, frozenset(), n) for n in range(100))
    tokens.write(tmp_path, entries, {"A": 100})
    (elsewhere := tmp_path / "elsewhere").mkdir()
    os.utime(elsewhere, (0, 0))
    script = "import pathlib; from ingest.log.tokens import prune; assert prune(pathlib.Path(), 1) == 1"
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"SQLITE_TMPDIR": elsewhere}, check=True
    )
    assert elsewhere.stat().st_mtime == 0


def test_a_start_waits_for_a_lock_that_a_dead_writer_has_left_with_its_child(tmp_path):
    script = """import os, pathlib, time; from ingest.log.state import take_lock
take_lock(pathlib.Path())
os.fork() or time.sleep(0.5)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    record(tmp_path, 1).close()
    assert numbers(tmp_path) == [1]
