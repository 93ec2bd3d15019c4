"""How the log is laid out and read, so that memory does not follow the size of its rows. `make bench` measures that."""

import json
import os
import shutil
import tempfile

import duckdb
import pyarrow.parquet
import pytest

from ingest.errors import InputError
from ingest.log import imports, journal, row_groups, store, streams, union
from ingest.log.drain import drain, is_due
from ingest.log.reader import history
from ingest.log.recorder import Recorder
from ingest.log.row import Row
from tests.helpers.support import run, sql
from traces import retention
from traces.export import to_parquet

LARGE = 10_000
LARGE_IN_A_GROUP = 10


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(row_groups, "MAX_LARGE_BYTES", LARGE * LARGE_IN_A_GROUP)


def row(size, time=1):
    return Row(0, time, "s", "api", "Action", "a", "response", output=json.dumps("x" * (size - 2)))


def record(state, sizes):
    recorder = Recorder(state, print)
    for size in sizes:
        recorder.append(row(size, recorder.seq + 1))
    recorder.close()


def drained(state, sizes):
    record(state, sizes)
    while drain(state, 0)[1]:
        pass


def sizes_in(state):
    with history(state) as connection:
        return [size for (size,) in streams.in_order(connection, "strlen(output)", 1, 10**6)]


def groups(path):
    """How many rows each row group has."""
    with duckdb.connect(path, read_only=True) as connection:
        query = "SELECT sum(count) FROM pragma_storage_info('log') WHERE column_path = '[1]' GROUP BY row_group_id"
        return [count for (count,) in connection.execute(f"{query} ORDER BY row_group_id").fetchall()]


def test_large_rows_get_small_row_groups_that_later_batches_do_not_merge(tmp_path):
    batches = [[LARGE] * 25, [5] * 100, [5, LARGE] * 8, [5]]
    for sizes in batches:
        drained(tmp_path, sizes)
    assert groups(tmp_path / "events.duckdb") == [10, 10, 5, 116, 1]
    assert sizes_in(tmp_path) == [size for sizes in batches for size in sizes]


def test_small_batches_are_merged_also_by_the_next_drain(tmp_path):
    for count in (600, 3, 3, 3, 400):
        drained(tmp_path, [5] * count)
        assert len(groups(tmp_path / "events.duckdb")) <= 2
    assert groups(tmp_path / "events.duckdb") == [1009]
    assert run("verify", "--state", tmp_path).stdout.startswith("1009:")


@pytest.mark.parametrize("comment", ["'mine'", """'{"last": 1, "groups": [[1, 0.0]]}'""", "NULL"])
def test_row_groups_that_the_drain_does_not_know_are_left_alone(tmp_path, comment):
    drained(tmp_path, [5] * 3)
    with duckdb.connect(tmp_path / "events.duckdb") as connection:
        connection.execute(f"COMMENT ON TABLE format IS {comment}")
    drained(tmp_path, [5] * 2)
    assert groups(tmp_path / "events.duckdb") == [3, 2]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_long_journal_is_read_from_a_temporary_file_or_else_from_memory(tmp_path, monkeypatch, has_room):
    drained(tmp_path / "state", [5])
    record(tmp_path / "state", [LARGE] * 25)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "missing"))
    with history(tmp_path / "state") as connection:
        query = "SELECT path IS NOT NULL FROM duckdb_databases() WHERE database_name = 'stored_tail'"
        assert connection.execute(query).fetchall() == [(has_room,)]
        assert os.listdir(tmp_path) == ["state"]
    assert sizes_in(tmp_path / "state") == [5] + [LARGE] * 25
    if has_room:
        assert sql(tmp_path / "state", "SELECT count(output) AS n FROM events") == [{"n": 26}]


def test_a_reader_starts_again_if_a_prune_replaces_the_log_under_it(tmp_path, monkeypatch):
    state, pruned = tmp_path / "state", tmp_path / "pruned"
    record(state, [5])
    record(state, [6])
    drained(shutil.copytree(state, pruned), [])
    entries = journal.entries

    def after_a_prune(*arguments):
        if (pruned / "events.duckdb").exists():
            os.replace(pruned / "events.duckdb", state / "events.duckdb")
            journal.trim(state, 2)
        return entries(*arguments)

    monkeypatch.setattr(journal, "entries", after_a_prune)
    assert sizes_in(state) == [5, 6]


@pytest.mark.parametrize("is_arrow", [False, True])
def test_a_stream_that_runs_out_of_memory_goes_on_from_where_it_was(is_arrow):
    limit = "current_setting('memory_limit')"
    failing = f"if(range = 30000 AND {limit} = '16.0 MiB', error('Out of Memory Error'), repeat('x', 200))"
    query = f"SELECT range, {limit} AS given, {failing} AS text FROM range(30001)"
    with store.connect(threads=1) as connection:
        before = connection.execute(f"SELECT {limit}").fetchall()
        if is_arrow:
            batches = streams.record_batches(connection, query, [], 1000)
            found = [(*row.values(),) for batch in batches for row in batch.to_pylist()]
        else:
            found = [*streams.rows(connection, query)]
        assert connection.execute(f"SELECT {limit}").fetchall() == before
    assert [row[0] for row in found] == [*range(30001)]
    assert (found[0][1], found[-1][1]) == ("16.0 MiB", "48.0 MiB")


def test_rows_that_are_stored_out_of_order_are_read_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_BITS_IN_A_QUERY", 16)
    drained(tmp_path, range(11, 31))
    with duckdb.connect(tmp_path / "events.duckdb") as connection:
        connection.execute("CREATE OR REPLACE TABLE log AS FROM log ORDER BY seq = 9, seq")
    assert sizes_in(tmp_path) == [*range(11, 31)]
    with history(tmp_path) as connection:
        found = streams.with_numbers(connection, "strlen(output)", [2, 8, 9, 10, 19])
        assert [*found] == [(2, 12), (8, 18), (9, 19), (10, 20), (19, 29)]


def test_a_prune_and_an_export_write_small_row_groups_too(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_MAX_ARROW_BYTES", LARGE)
    state = tmp_path / "state"
    drained(state, [LARGE] * 50)
    with duckdb.connect(state / "events.duckdb") as connection:  # As DuckDB would lay it out by itself.
        connection.execute("CREATE OR REPLACE TABLE log AS FROM log")
    assert groups(state / "events.duckdb") == [50]
    with (tmp_path / "log.parquet").open("wb") as out:
        to_parquet([state], "true", [], out)
    assert pyarrow.parquet.read_metadata(tmp_path / "log.parquet").num_row_groups == 4
    assert run("verify", "--state", tmp_path / "log.parquet").stdout.startswith("50:")
    retention.carry_out(state, retention.planned(state, 3, force=True))
    assert groups(state / "events.duckdb") == [16, 16, 16] and sizes_in(state) == [LARGE] * 48


def imported(state):
    with union.opened([state]) as connection:
        return connection.execute("SELECT source, count(*) FROM logs GROUP BY 1").fetchall()


def add(state, rows):
    with imports.writing(state, print) as connection:
        return imports.Import(connection, "trace", "jsonl", "file").add(rows, None, list)


def test_an_import_of_large_rows_is_there_whole_and_once_or_not_at_all(tmp_path):
    def cut_off():
        yield from (row(LARGE, time) for time in range(25))
        raise InputError("as if it were killed")

    with pytest.raises(InputError):
        add(tmp_path, cut_off())
    assert groups(tmp_path / "imports.duckdb") == [10, 10] and imported(tmp_path) == []
    assert [add(tmp_path, (row(LARGE, time) for time in range(count))) for count in (25, 25, 32)] == [25, 0, 7]
    assert groups(tmp_path / "imports.duckdb") == [10, 10, 10, 2] and imported(tmp_path) == [("trace", 32)]
    assert run("verify", "--state", tmp_path).stdout.startswith("32:")


@pytest.mark.parametrize(
    ("waited", "waiting_bytes", "recent_bytes", "expected"),
    [
        pytest.param(0.25, 500, 500, False, id="too soon"),
        pytest.param(0.5, 500, 500, True, id="a trickle"),
        pytest.param(1.5, 10**7, 10**6, False, id="during a burst"),
        pytest.param(1.5, 10**7, 0, True, id="after a burst"),
        pytest.param(2, 10**7, 10**6, True, id="a burst that goes on"),
        pytest.param(0.5, 10**8, 10**6, True, id="a long journal"),
    ],
)
def test_the_drain_gives_way_to_a_burst_but_only_so_far(waited, waiting_bytes, recent_bytes, expected):
    assert is_due(waited, waiting_bytes, recent_bytes) is expected
