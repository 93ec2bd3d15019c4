"""Buffers on real files: sealing, broken frames, and what a reader and the next writer make of an orphan."""

import os
import resource

import pytest

from ingest.errors import StateError
from ingest.log import buffers
from ingest.log.buffers import Buffer, Ending, Frame, Writer, pack_rows
from ingest.log.reader import history
from ingest.log.recorder import Recorder
from ingest.log.row import Row

ENDED = Ending("response", "{}", None, None)


def frame(number, ticket=0, endings=(ENDED,)):
    row = Row(0, 0, "s", "shell", "Box::Action", "fs:read", "request", target=f"/{number}", verdict="allow")
    return Frame(number, number, [f"{number:016}"], ticket, [] if endings else [{}], [*endings], pack_rows([row]))


def logged(state):
    with history(state) as connection:
        return connection.execute("SELECT seq, time_ns, request_id, kind, hash FROM log ORDER BY seq").fetchall()


def test_what_is_appended_after_the_seal_is_void_and_its_writer_knows(tmp_path):
    buffer = Buffer.create(tmp_path, 1)
    writer = Writer(buffer.path)
    assert writer.append(frame(1))
    buffer.seal()
    assert not writer.append(frame(2)) and not writer.append(frame(3))
    assert [found.time_ns for found in buffer.read()] == [1]
    assert buffer.read() == []


def test_a_writer_that_has_failed_once_writes_no_more(tmp_path):
    buffer = Buffer.create(tmp_path, 1)
    writer, limits = Writer(buffer.path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        has_appended = writer.append(frame(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not has_appended and not writer.append(frame(2)) and buffer.read() == []


def test_a_step_back_of_the_clock_does_not_reorder_two_buffers(tmp_path):
    both, later = [Buffer.create(tmp_path, number) for number in (1, 2)], frame(20)
    later.time_ns = 5
    assert Writer(both[1].path).append(frame(10)) and Writer(both[0].path).append(later)
    assert [row.target for row in buffers.rows_of(buffers.files(tmp_path), only_orphans=False)[::2]] == ["/10", "/20"]


def test_a_full_buffer_takes_no_more_and_gives_all_that_it_took(tmp_path):
    buffer = Buffer.create(tmp_path, 1)
    writer, taken = Writer(buffer.path), 0
    while writer.append(frame(taken)):
        taken += 1
    buffer.seal()
    assert [found.time_ns for found in buffer.read()] == [*range(taken)] and taken > 1000


def test_a_frame_that_was_cut_off_anywhere_is_not_completed_by_the_seal(tmp_path):
    buffer = Buffer.create(tmp_path, 1)
    Writer(buffer.path).append(frame(1))
    for length in reversed(range(buffer.path.stat().st_size)):
        os.truncate(buffer.path, length)
        buffer.seal()
        assert buffers.rows_of([buffer.path], only_orphans=False) == []


@pytest.mark.parametrize("taken", range(7))
def test_an_orphans_rows_come_once_and_in_order_however_many_the_journal_had(tmp_path, taken):
    recorder, both = Recorder(tmp_path, print), [Buffer.create(tmp_path, number) for number in (1, 2)]
    one, other = (Writer(buffer.path) for buffer in both)
    assert one.append(frame(10, ticket=-1, endings=())) and other.append(frame(20)) and one.append(frame(30))
    ending = frame(10, ticket=-1)
    ending.time_ns = ending.order = 40
    assert one.append(ending)
    with history(tmp_path) as connection:
        rows = buffers.unrecorded(buffers.rows_of(buffers.files(tmp_path), only_orphans=False), connection, "FROM log")
    for row in rows[:taken]:
        recorder.append(row)
    assert len(logged(tmp_path)) == taken  # A live writer's buffers are its own business.
    for held in (recorder, *both):
        held.close()

    as_read = logged(tmp_path)
    assert [found[:4] for found in as_read] == [
        (1, 10, "1-0000000000000010", "request"),
        (2, 20, "2-0000000000000020", "request"),
        (3, 21, "2-0000000000000020", "response"),
        (4, 30, "4-0000000000000030", "request"),
        (5, 31, "4-0000000000000030", "response"),
        (6, 40, "1-0000000000000010", "response"),
    ]
    Recorder(tmp_path, print).close()
    assert logged(tmp_path) == as_read and not buffers.files(tmp_path)
    assert not one.append(frame(50))


def test_a_buffer_of_a_later_format_is_refused_and_kept(tmp_path):
    Recorder(tmp_path, print).close()
    (tmp_path / "buffer.1").write_bytes(b"enforcer buffer 0002\n")
    with pytest.raises(StateError, match="has format 2"):
        Recorder(tmp_path, print)
    assert (tmp_path / "buffer.1").read_bytes().startswith(b"enforcer buffer 0002\n")
