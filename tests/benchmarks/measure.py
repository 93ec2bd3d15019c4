import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.helpers.serving import workers_of


class Result(NamedTuple):
    work: str
    ours: float
    peer: float
    unit: str
    faster: float | None = None
    """The target, if it is that the peer takes at least this many times as long."""
    at_most: float | None = None
    """The target, if it is that we take at most this many times as much."""

    @property
    def met(self):
        if self.faster:
            return self.peer / self.ours >= self.faster
        return self.at_most is None or self.ours / self.peer <= self.at_most

    def __str__(self):
        if self.faster:
            ratio, target = f"{self.peer / self.ours:.1f}x faster", f"at least {self.faster:g}x"
        else:
            ratio, target = f"{self.ours / self.peer:.2f}x", f"at most {self.at_most:g}x" if self.at_most else "none"
        figures = f"{self.ours:>9.4g} {self.peer:>9.4g} {self.unit:<3}"
        return f"{self.work:<80} {figures} {ratio:>14}  {target}{'' if self.met else '  MISSED'}"


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turn(rounds, *measures):
    """The least value of each measure. They take turns, so that a busy moment cannot favour one."""
    return [min(column) for column in zip(*([measure() for measure in measures] for _ in range(rounds)), strict=True)]


def process_seconds(command, output):
    with open(output, "w") as out:
        return seconds(
            lambda: subprocess.run(list(map(str, command)), stdout=out, stderr=subprocess.DEVNULL, check=True)
        )


def resident_peak(pid):
    """Of a running process, in megabytes."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def peak_with_workers(pid):
    """The sum of those of a `serve` and its worker processes."""
    return sum(map(resident_peak, [pid, *workers_of(pid)]))


def peak_megabytes(command):
    """A child's peak counts its parent's at the time of the fork, so a small process starts it."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, *map(str, command)]))
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
