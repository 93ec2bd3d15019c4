"""A disk that is full, and files that are damaged, removed or held while `serve` runs."""

import random
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import duckdb
import pytest

from ingest.errors import StateError
from ingest.log.drain import drain
from ingest.log.reader import history, last_seq
from ingest.log.recorder import Recorder
from ingest.log.row import Row
from tests.helpers.load import HTTP, POLICY, ROUNDS, SEED, Load, drainer
from tests.helpers.support import ROOT, Server, eventually, post, run

pytestmark = pytest.mark.fresh

_SMALL_DISK = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=$1 none "$0" && shift && "$@"',
]


def health(server):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/healthz").status
    except urllib.error.HTTPError as error:
        return error.status


def fill(disk, spare=0):
    with open(disk / "filler", "wb", buffering=0) as filler:
        with suppress(OSError):
            while filler.write(bytes(1 << 20)):
                pass
        filler.truncate(max(0, filler.tell() - spare))


def a_log_is_made_whole_or_not_at_all(disk):
    made = set()
    for spare in (0, 4096, 16_384, 65_536, 200_000, 300_000, 1 << 20):
        fill(disk, spare)
        try:
            Recorder(disk / str(spare), print).close()
        except StateError as error:
            assert "No space left" in str(error) and "damaged" not in str(error), error
        made.add((disk / str(spare) / "events.duckdb").exists())
        (disk / "filler").unlink()
        Recorder(disk / str(spare), print).close()
    assert made == {True, False}


def serve_denies_while_the_disk_is_full_and_then_goes_on(disk):
    chance, policy = random.Random(SEED), disk.with_name("policy.dw")
    policy.write_text(POLICY)
    server, load = Server(policy, disk / "state", *HTTP).ready(), Load(disk / "state")
    try:
        for turn in range(1 + ROUNDS // 4):
            with load:
                load.goes_on()
                fill(disk, chance.choice((4096, 50_000, 300_000)) * bool(turn))
                eventually(lambda: any("No space left" in reason for reason in [*load.unanswered]))
                eventually(lambda: "events are kept in the journal" in server.said)  # noqa: B023
            assert "requests are denied" in server.said and "damaged" not in server.said
            if turn % 2:
                server.kill()
            (disk / "filler").unlink()
            server = Server(policy, server.state, *HTTP).ready() if turn % 2 else server
            assert health(server) == 200  # With no request to show it, since a load balancer would send none.
        with load:
            load.goes_on()
        server.stop()
    finally:
        server.kill()
    load.audit()


@pytest.mark.skipif(sys.platform != "linux", reason="it mounts a tmpfs in a namespace of its own")
@pytest.mark.parametrize(
    "case", [a_log_is_made_whole_or_not_at_all, serve_denies_while_the_disk_is_full_and_then_goes_on]
)
def test_on_a_small_disk(case, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = [
        *_SMALL_DISK,
        disk,
        f"{16 + ROUNDS}m",
        sys.executable,
        "-m",
        "tests.faults.test_disks",
        case.__name__,
        disk,
    ]
    subprocess.run(command, cwd=ROOT, check=True)


def test_a_notebook_or_a_killed_drain_holds_up_no_decision_and_the_log_catches_up(serve):
    server = serve(POLICY)

    def notebook(read_only):
        with suppress(duckdb.IOException):
            return duckdb.connect(server.state / "events.duckdb", read_only=read_only)

    with Load(server.state) as load:
        with eventually(lambda: notebook(False)) as held:
            before, until = last_seq(held), time.monotonic() + 2 * ROUNDS
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: "close it there; events are kept in the journal" in server.said)
            while time.monotonic() < until:
                load.goes_on()
            assert last_seq(held) == before and not load.unanswered
            drainer(server).kill()
            eventually(lambda: "is being started again" in server.said)
        eventually(lambda: "the log is current" in server.said)
    with eventually(lambda: notebook(True)) as held:
        assert last_seq(held) > before
        load.answers.append(server.client().decide("http:request", post()))
        server.stop()
    load.audit()


def test_a_journal_or_a_lock_that_is_removed_under_serve_loses_nothing_silently(serve):
    server = serve(POLICY, "--sync", *HTTP)
    (server.state / "serve.lock").unlink()
    assert "already using" in run("serve", "--policy", server.policy, "--state", server.state, status=1).stderr
    assert server.client().decide("http:request", post())
    (path,) = server.state.glob("journal.*")
    path.unlink()
    assert all(f"{path} has been removed" in server.client().decide("http:request", post()).reason for _ in range(2))
    assert health(server) == 503
    eventually(lambda: "has been removed" in server.said)


def test_damage_anywhere_is_reported_or_harmless_and_is_left_as_it_is(tmp_path):
    def rows():
        with history(tmp_path) as connection:
            return connection.execute("FROM log ORDER BY seq").fetchall()

    recorder, chance, reported = Recorder(tmp_path, print), random.Random(SEED), set()
    for number in range(1, 201):
        recorder.append(Row(0, number, f"s{number}", "api", "Action", "a", "request"))
        if number == 100:
            recorder.journal.end_file()
            drain(tmp_path, 0)
    recorder.close()
    files, whole = {path: path.read_bytes() for path in sorted(tmp_path.glob("[ej]*"))}, rows()
    for path, data in [*files.items()] * 4 * ROUNDS:
        at = chance.randrange(len(data))
        changed = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
        path.write_bytes(changed := data[:at] if path.suffix == ".duckdb" and chance.random() < 0.3 else changed)
        try:
            Recorder(tmp_path, print).close()
            assert rows() == whole
        except StateError as error:
            assert f"{path} is damaged" in str(error) or "has format" in str(error)
            reported.add(path)
        assert {other: other.read_bytes() for other in tmp_path.glob("[ej]*")} == files | {path: changed}
        path.write_bytes(data)
    assert reported == files.keys()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
