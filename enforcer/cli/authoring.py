"""The `test`, `suggest` and `import` commands."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from msgspec import structs

from compiler import Sources
from compiler.diagnostics import Source
from enforcer.base.types import PolicyError
from enforcer.cli.replay.options import ReplayOptions, plan_of
from enforcer.cli.replay.plan import chosen_histories, home_of
from enforcer.cli.replay.results import replay
from enforcer.config.packs import rules_in
from enforcer.decision.policy import PolicyFiles, compiled, read_source, runnable
from enforcer.decision.providers import BoundProviders
from ingest.errors import InputError
from ingest.text import printable
from rules.monitor import Engine, Monitor
from traces.histories import Opened
from traces.scenarios import SUFFIX, Suite, read_suite, suites_in
from traces.suggest import Suggestion
from traces.testing import Verdict, declare_tools, junit, run_suite

_SCHEMAS = ("policy_schema", "event_schema", "macros", "providers")


def _say(text: str, stream: IO[str] | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=stream or sys.stderr, flush=True)


def _files(path: Path, suite: Suite, given: dict[str, str | None]) -> PolicyFiles:
    named = {part: getattr(suite, part) for part in _SCHEMAS}
    named["policy"] = suite.policy or path.name.removesuffix(SUFFIX).removesuffix(".toml") + ".dw"
    beside = {part: os.path.normpath(path.parent / name) for part, name in named.items() if name}
    return PolicyFiles(**beside | {part: name for part, name in given.items() if name})


def run_tests(
    names: Sequence[str], given: dict[str, str | None], engine: Engine, report: str | None, strict: bool
) -> int:
    """Returns the exit status. If `strict`, a rule that no step exercises is a failure too."""
    results: list[tuple[str, list[Verdict]]] = []
    fired: dict[str, tuple[list[str], set[str]]] = {}
    for path in suites_in([*names] or ["."]):
        files = _files(path, suite := read_suite(path), given)
        result = compiled(sources := files.read())
        if errors := [error.render() for error in result.errors] or declare_tools(result, suite):
            raise PolicyError(errors)
        program = runnable(result)
        monitor = partial(
            Monitor, program, engine, BoundProviders(program, result.providers, files.provider_folder, {})
        )
        packed = rules_in(sources.packs.text) if sources.packs else []  # These have tests of their own.
        covered = fired.setdefault(files.policy, ([r.id for r in program.rules if r.id not in packed], set()))[1]
        try:
            results.append((str(path), [*run_suite(suite, result, monitor, covered)]))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        for verdict in results[-1][1]:
            print(printable(f"{'FAIL' if verdict.failure else 'ok':<4}  {path}: {verdict.scenario}"))
            for line in [verdict.failure, *verdict.detail.splitlines()] if verdict.failure else ():
                print(f"      {printable(line)}")
    missed = {policy: [id_ for id_ in ids if id_ not in covered] for policy, (ids, covered) in fired.items()}
    for policy, (ids, covered) in fired.items():
        rest = f"; not {', '.join(missed[policy])}" * bool(missed[policy])
        print(printable(f"{policy}: {len(covered & set(ids))} of {len(set(ids))} rule(s) determined a verdict{rest}"))
    verdicts = [verdict for _, found in results for verdict in found]
    failed = sum(bool(verdict.failure) for verdict in verdicts)
    print(f"{len(verdicts) - failed} scenario(s) passed, {failed} failed")
    if report:
        Path(report).write_bytes(junit(results))
    return int(bool(failed) or (strict and any(missed.values())))


def _with_schemas(policy: str, options: ReplayOptions) -> Sources:
    return Sources(
        Source("the suggestion", policy), read_source(options.policy_schema), read_source(options.event_schema)
    )


def suggest(options: ReplayOptions, includes_denied: bool) -> None:
    plan = structs.replace(plan_of(options), sources=(empty := _with_schemas("", options)))
    suggestion = Suggestion(includes_denied)
    with chosen_histories(options.traces, options.states, options.config, options.only) as histories:
        for history in histories:
            result, opened = plan.compile(empty), Opened(history, plan.home)
            kinds = runnable(result).schema.decision_kinds
            for event in opened.events(empty, result):
                if event.kind in kinds and plan.selection.has(event):
                    suggestion.add(event)
        if not (rules := [*suggestion.rules()]):
            raise InputError("there is no allowed request in this history, so there is nothing to permit")
        text = "\n".join(
            ["// Suggested from a recorded history. Read it: it permits whatever the agent did.\n", *rules]
        )
        with open(os.devnull, "w") as nowhere:
            checked = structs.replace(plan, sources=structs.replace(empty, policy=Source("the suggestion", text)))
            replayed = replay(checked, histories, options, nowhere)
    sys.stdout.buffer.write(text.encode())
    again, allowed = replayed.total("denied_again"), replayed.total("now_allowed")
    _say(
        f"It replays {replayed.decisions:,} request(s), and newly denies {replayed.total('denied') - again or 'none'}."
    )
    if again or allowed:
        hint = "; `replay --against recorded` lists those" * bool(allowed)
        _say(f"Of those that were denied, it denies {again:,} and allows {allowed:,}{hint}.")


def import_traces(state: Path, names: Sequence[str], options: ReplayOptions) -> int:
    from traces.importing import import_files

    runnable(compiled(schemas := _with_schemas("", options)))
    return (
        2 if import_files(state, names, schemas, home_of(options.home), partial(_say, stream=sys.stdout), _say) else 0
    )
