"""Drafts a policy from a history, and replays that history under it to say what it would change."""

import os
import sys

from msgspec import structs

from compiler import Sources
from compiler.diagnostics import Source
from enforcer.cli.history import chosen_histories
from enforcer.cli.replay.options import ReplayOptions, plan_of
from enforcer.cli.replay.results import Result, replay
from enforcer.cli.stderr import note
from enforcer.decision.policy import read_source, runnable
from ingest.errors import InputError
from traces.histories import Opened
from traces.suggest import Suggestion

_NAME = "the suggestion"
_HEAD = "// Suggested from a recorded history. Read it: it permits whatever the agent did.\n"


def _note_changes(replayed: Result) -> None:
    again, allowed = replayed.total("denied_again"), replayed.total("now_allowed")
    newly_denied = replayed.total("denied") - again
    note(f"It replays {replayed.decisions:,} request(s), and newly denies {newly_denied or 'none'}.")
    if again or allowed:
        hint = "; `replay --against recorded` lists those" if allowed else ""
        note(f"Of those that were denied, it denies {again:,} and allows {allowed:,}{hint}.")


def print_suggestion(options: ReplayOptions, includes_denied: bool) -> None:
    plan = plan_of(options)
    empty = Sources(Source(_NAME, ""), read_source(options.policy_schema), read_source(options.event_schema))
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
        text = "\n".join([_HEAD, *rules])
        with open(os.devnull, "w") as nowhere:
            checked = structs.replace(plan, sources=structs.replace(empty, policy=Source(_NAME, text)))
            replayed = replay(checked, histories, options, nowhere)
    sys.stdout.buffer.write(text.encode())
    _note_changes(replayed)
