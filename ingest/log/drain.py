"""Moves the journal into the log. `serve` runs this as a process of its own, so that no decision waits for it.

It prints the log's last sequence number after a batch, or `!` and a problem. A line on standard input asks it to
finish. The end of standard input means that `serve` has died, and it stops at once: a batch is one transaction, and
the next drain starts from whatever the log then holds, so nothing is lost or doubled.
"""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from ingest.errors import StateError
from ingest.log import journal

_BATCH_BYTES = 16 << 20
_PAUSE_SECONDS = 0.5
_TIMEOUT_SECONDS = 2


def drain(state: Path, after: int) -> tuple[int, bool]:
    """Move a batch of the rows past `after`. Returns the log's last sequence number, and whether the batch was full."""
    entries = journal.snapshot(state, after, _BATCH_BYTES)
    if not entries:
        return after, False
    import duckdb
    import pyarrow  # noqa: F401  (Loaded before the file is taken, and not while it is held.)

    from ingest.log import store

    try:
        with store.connect(threads=1) as connection, store.attached(connection, state, True, _TIMEOUT_SECONDS):
            connection.execute("PRAGMA disable_checkpoint_on_shutdown")  # After an error, the file is left as it is.
            last, _, digest = store.head(connection)
            if new := store.continuation(entries, last, digest, state):
                store.insert(connection, "stored.log", new)
            connection.execute("CHECKPOINT stored")  # Rows leave the journal only once they are in the file itself.
    except duckdb.Error as error:
        raise store.failure(state, "write", error) from None
    last = new[-1][0] if new else last
    journal.trim(state, last)
    return last, sum(len(packed) for _, packed, _ in entries) >= _BATCH_BYTES


def main(state: Path, last: int) -> None:
    finishing = threading.Event()

    def watch() -> None:
        while os.read(0, 64):
            finishing.set()
        os._exit(0)

    # A terminal sends these to the whole process group, and it is for `serve` to say when to stop.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    os.umask(0o077)
    gc.set_threshold(1_000_000)  # A batch is many small objects and no cycles, so collecting during one is wasted.
    behind, pause = False, _PAUSE_SECONDS
    while True:
        final, before = finishing.wait(0 if behind else pause), last
        started = time.monotonic()
        try:
            last, behind = drain(state, last)
            report = f"{last}" if last != before else ""
        except StateError as error:
            behind, report = False, "!" + " ".join(str(error).split())
        if report:
            with suppress(BrokenPipeError):  # `serve` has died, as `watch` is about to find.
                os.write(1, f"{report}\n".encode(errors="replace"))
        # Under load, fewer and larger batches cost less.
        pause = _PAUSE_SECONDS * (2 if time.monotonic() - started > _PAUSE_SECONDS / 4 else 1)
        if final and not behind:
            os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
