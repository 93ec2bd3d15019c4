"""A `deny` entry may name a file that is yet to be made, so a misspelt one is no error, and protects nothing."""

import os
from pathlib import PurePath

from enforcer.sandbox.plan import places
from enforcer.sandbox.plan.planner import Plan
from ingest.errors import near_miss
from ingest.paths import spelt, within
from ingest.text import printable

_DENY_LIST = ".filesystem.deny`"
"""The reason of an entry has this if it comes from a `deny` list."""
_LEAST_LIKENESS = 0.75
"""Two swapped letters in four have this much. `.netrc` and `.npmrc` have less."""


def _nearest(folder: str, name: str, is_usual: bool) -> str | None:
    """A name that `is_usual` for a secret is no typo, although `.venv` is nearly `.env`. Only its case can be wrong."""
    try:
        return near_miss(name, os.listdir(folder), likeness=1 if is_usual else _LEAST_LIKENESS)
    except OSError:
        return None


def _meant(path: str, home: str) -> str | None:
    """The file that exists, if each part of `path` that does not is a near miss."""
    here, stores = "/", places.credential_stores(home)
    for name in PurePath(path).parts[1:]:
        named = os.path.join(here, name)
        if os.path.lexists(named):
            here = named
        elif found := _nearest(here, name, is_usual=name == ".env" or named in stores):
            here = os.path.join(here, found)
        else:
            return None
    return here


def misspelt_denials(plan: Plan) -> list[str]:
    warnings = []
    for entries in (plan.agent.entries, plan.spawn, *(tool.entries for tool in plan.tools)):
        hidden = [entry for entry in entries if entry.kind == "hidden"]
        for path in (entry.path for entry in hidden if _DENY_LIST in entry.why and not os.path.lexists(entry.path)):
            meant = _meant(path, plan.home)
            if meant and not any(within(os.path.realpath(meant), entry.path) for entry in hidden):
                named, existing = spelt(path, plan.home), spelt(meant, plan.home)
                warnings.append(
                    printable(f"warning: `deny` has {named}, which does not exist; did you mean {existing}?")
                )
    return [*dict.fromkeys(warnings)]
