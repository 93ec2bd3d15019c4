"""What a replay is to do, in a form that can be sent to another process."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct, structs

from compiler import Compiled, Sources, compile_policy
from enforcer.config.location import locate
from enforcer.decision.policy import STANDARD_INPUT, runnable
from enforcer.decision.providers import BoundProviders
from ingest.errors import InputError
from ingest.event import Event
from ingest.text import printable
from ingest.times import moment
from rules.monitor import Engine, Monitor
from traces.histories import History, histories
from traces.verdicts import Style


class Selection(Struct, frozen=True):
    """The requests to report. The others still count as history."""

    sessions: tuple[str, ...] = ()
    since: int | None = None
    until: int | None = None

    @classmethod
    def of(cls, sessions: Sequence[str], since: str | None, until: str | None) -> "Selection":
        times = (
            None if text is None else moment(flag, text, time.time_ns())
            for flag, text in (("--since", since), ("--until", until))
        )
        return cls(tuple(sessions), *times)

    def __bool__(self) -> bool:
        return self != Selection()

    def has(self, event: Event) -> bool:
        is_in_time = (self.since is None or event.time >= self.since) and (
            self.until is None or event.time < self.until
        )
        return is_in_time and (not self.sessions or event.session in self.sessions)

    def sql(self) -> tuple[str, list[object]]:
        tests = {
            "list_contains(?, session)": [*self.sessions] or None,
            "time_ns >= ?": self.since,
            "time_ns < ?": self.until,
        }
        given: dict[str, object] = {test: value for test, value in tests.items() if value is not None}
        return " AND ".join(given) or "true", [*given.values()]


class Plan(Struct, frozen=True):
    sources: Sources | None
    """None for the policies that a log says were in force."""
    folder: Path | None = None
    """Where its providers are."""
    against: Sources | None = None
    compares: bool = False
    """With no policy to compare `against`, it is with the recorded verdicts."""
    style: Style = "json"
    selection: Selection = Selection()
    engine: Engine = "incremental"
    skip_errors: bool = False
    strict: bool = False
    counterfactual: bool = False
    per_session: bool = False
    home: str = ""
    names_sources: bool = False

    def compile(self, sources: Sources) -> Compiled:
        result = compile_policy(sources, self.home, stage=True, per_session=self.per_session)
        runnable(result)
        return result

    def monitor(self, compiled: Compiled, history: History, ordered: bool = True) -> Monitor:
        program = runnable(compiled)
        if (
            self.sources is None
        ):  # The providers' results are in the log, and reading one must not run code that it names.
            return Monitor(program, self.engine, skip_errors=self.skip_errors)
        # A log has the results of the calls that were made live, so a provider is needed there only for a new call.
        provide = BoundProviders(program, compiled.providers, self.folder, {}, lazily=history.state is not None)
        return Monitor(program, self.engine, provide, skip_errors=self.skip_errors, ordered=ordered)


def warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)


def home_of(given: str | None) -> str:
    return (given or os.path.expanduser("~")).rstrip("/") or "/"


def places_of(states: Sequence[str], config: str | None) -> list[Path]:
    return [locate(state, config)[0] for state in states] or [locate(None, config)[0]]


@contextmanager
def chosen_histories(
    traces: Sequence[str], states: Sequence[str], config: str | None, only: Sequence[str]
) -> Iterator[list[History]]:
    """A trace may be read more than once, which a pipe cannot be, so that is copied."""
    if traces and (states or config):
        raise InputError("give --trace or a state directory, not both")
    with ExitStack() as stack:
        names = {}
        for trace in traces:
            if trace == STANDARD_INPUT or Path(trace).is_fifo():
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="enforcer-trace-"))
                with open(os.dup(0) if trace == STANDARD_INPUT else trace, "rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
                copy.flush()
                names[copy.name] = "<stdin>" if trace == STANDARD_INPUT else trace
            else:
                names[trace] = trace
        found = histories([] if traces else places_of(states, config), [*names], only, warn)
        yield [structs.replace(history, source=names.get(history.source, history.source)) for history in found]
