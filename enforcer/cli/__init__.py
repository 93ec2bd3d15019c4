"""The `enforcer` command.

Each subcommand is the module or package of its name, which declares it as `command`. The `group` loads it when it is
named. `--help` loads them all, so a declaration imports only click, and imports what does its work when it is run.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(args: list[str] | None = None, **settings: "Any") -> "Any":
    """As click's `main`. An agent's start waits for `run`, so its usual lines are read without loading click."""
    words = sys.argv[1:] if args is None else args
    if words[:1] == ["run"]:
        from enforcer.cli import run

        if options := run.plain_options(words[1:]):
            from enforcer.cli.guard import guarded

            guarded(lambda: run.start(options))
    from enforcer.cli import group

    return group.main(args, **settings)
