"""The `sql`, `log`, `export`, `verify` and `report` commands."""

import fnmatch
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, get_args

from enforcer.base.paths import state_root
from enforcer.cli.replay.options import ReplayOptions, plan_of
from enforcer.cli.replay.plan import Selection, chosen_histories, places_of
from ingest.errors import InputError, did_you_mean
from ingest.event import CAUSES, Channel
from ingest.log.state import LIVE
from ingest.text import printable, read_text
from traces.histories import History, histories

_CHOICES = {"cause": CAUSES, "channel": get_args(Channel)}


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def sql(query: str | None, places: list[Path], format_: str) -> int:
    from traces.sql import run_query
    from traces.tables import WRITERS

    def run(text: str) -> None:
        with run_query(places, text, _note) as result:
            WRITERS[format_](result, sys.stdout.buffer)

    if query is None:
        from traces.prompt import prompt

        return prompt(run, state_root() / "sql_history")
    run(read_text(None, "<stdin>") if query == "-" else query)
    return 0


def _one(options: ReplayOptions) -> History:
    """The live log, unless another source is named or there is no other."""
    found = histories(places_of(options.states, options.config), [], options.only, _note)
    if len(chosen := [history for history in found if history.source == LIVE] or found) > 1:
        raise InputError(f"there are {len(chosen)} histories here, such as {chosen[0].source}; pick one with --source")
    return chosen[0]


def _selected(options: ReplayOptions) -> tuple[str, list[Any]]:
    return Selection.of(options.sessions, options.since, options.until).sql()


def log(options: ReplayOptions, filters: dict[str, Sequence[str]], limit: int | None, follow: bool) -> None:
    """`filters` has, for some columns, the patterns of which each must fit one."""
    from traces import tail

    (where, parameters), show = _selected(options), tail.as_json if options.format_ == "json" else tail.as_text
    for column, patterns in filters.items():
        known = _CHOICES.get(column, ())
        for unknown in (pattern for pattern in patterns if known and not fnmatch.filter(known, pattern)):
            hint = did_you_mean(unknown, known) or f"; they are {', '.join(known)}"
            raise InputError(f"there is no {column} `{unknown}`{hint}")
        where += f" AND ({' OR '.join([f'{column} GLOB ?'] * len(patterns))})" * bool(patterns)
        parameters += patterns
    for batch in tail.latest(_one(options), where, parameters, limit, follow):
        lines = (
            json.dumps(json.loads(show(row))) if sys.stdout.isatty() and options.format_ == "json" else show(row)
            for row in batch
        )
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.flush()


@contextmanager
def _output(name: str | None, is_binary: bool = False) -> Iterator[IO[bytes]]:
    """A file is replaced only once all has been written. Like the log, it is for its owner alone."""
    if name is None and is_binary and sys.stdout.isatty():
        raise InputError("this is not for a terminal; give --output FILE")
    if name is None or (os.path.exists(name) and not os.path.isfile(name)):
        with open(name or sys.stdout.fileno(), "wb", closefd=name is not None) as stream:
            yield stream
        return
    path = Path(name).resolve()
    if not path.parent.is_dir():
        raise InputError(f"cannot write {name}: there is no directory {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with open(os.open(draft := Path(folder, "new"), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            yield file
        draft.replace(path)


_SUFFIXES = {".parquet": "parquet", ".log": "dogwood"}


def export(options: ReplayOptions, format_: str | None, name: str | None) -> None:
    from traces import export

    format_, (where, parameters) = format_ or _SUFFIXES.get(Path(name or "").suffix, "jsonl"), _selected(options)
    with _output(name, format_ == "parquet") as out:
        if format_ == "parquet":
            places = places_of(options.states, options.config)
            only = [history.source for history in histories(places, [], options.only, _note)]
            # A replay needs the schemas, which are in the control events.
            export.to_parquet(
                places, f"(({where}) OR kind = 'control') AND list_contains(?, source)", [*parameters, only], out
            )
        elif format_ == "otlp":
            out.writelines(export.as_box_records(_one(options), where, parameters))
        else:
            out.writelines(
                export.as_lines(
                    _one(options), format_, Selection.of(options.sessions, options.since, options.until).has
                )
            )


def verify(options: ReplayOptions, head: str | None) -> None:
    from traces.verify import parse_head, verify

    kept = None if head is None else parse_head(read_text(Path(head), head) if os.path.isfile(head) else head)
    first = _one(options) if kept else None
    found = histories(places_of(options.states, options.config), [], options.only, _note)
    heads = [verify(history, kept if history == first else None, _note) for history in found]
    _note(f"{len(found)} chain(s) verified" + ", and the head" * bool(kept))
    if found[0].source == LIVE or len(found) == 1:
        print(heads[0])


def report(options: ReplayOptions, name: str | None) -> None:
    from enforcer.cli.explain.proof import as_recorded
    from enforcer.cli.replay.results import coverage_lines, replay
    from traces.histories import Opened
    from traces.report import Differences, gather, render

    plan, places, differences = plan_of(options), places_of(options.states, options.config), None
    with chosen_histories((), options.states, options.config, options.only) as found:
        where, parameters = plan.selection.sql()
        facts = gather(places, f"{where} AND list_contains(?, source)", [*parameters, [h.source for h in found]])
        for history in (history for history in found if history.format == LIVE):
            denials = [d for d in facts.denials if (d.state, d.source) == (history.state, LIVE) and d.is_the_policys]
            ordered = sorted(denials, key=lambda denial: denial.seq)
            explained = as_recorded(Opened(history, plan.home), [denial.seq for denial in ordered])
            for denial, explanation in zip(ordered, explained, strict=True):
                denial.explanation = explanation
        if plan.sources:
            with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as lines:
                result = replay(plan, found, options, lines)
                lines.seek(0)
                about = plan.sources.policy.name, options.against or "", result.decisions, result.total("changed")
                differences = Differences.of(*about, [*coverage_lines(result)], lines)
    with _output(name, is_binary=True) as out:
        out.write(render(facts, differences).encode(errors="replace"))
    if name:
        _note(f"wrote {name}")
