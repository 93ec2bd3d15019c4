"""Commands for a policy's author."""

from typing import Any

import click

from enforcer.cli import options


@click.command()
@click.argument("policy")
@options.schemas
@options.output_format("human", "json")
@click.option("--portable", is_flag=True, help="Also refuse what other Dogwood engines cannot run.")
def check(policy: str, format_: str, portable: bool, **schemas: Any) -> None:
    """Check a policy for errors and common mistakes.

    POLICY is a file, or - for standard input. `validate` is another name for this command.
    """
    from enforcer.cli.check.diagnostics import print_check
    from enforcer.decision.policy import PolicyFiles, compiled

    result = compiled(PolicyFiles(policy, **schemas).read(), portable, stage=False)
    print_check(result, as_json=format_ == "json")
    raise click.exceptions.Exit(2 if result.errors else 0)


@click.command("compile")
@click.argument("policy")
@options.schemas
@click.option("--cost", is_flag=True, help="Say instead how each rule's cost grows with the history.")
def compile_(policy: str, cost: bool, **schemas: Any) -> None:
    """Print the Datalog program of a policy."""
    from enforcer.cli.check.diagnostics import cost_table, warn_of_findings
    from enforcer.decision.policy import PolicyFiles, compiled, runnable
    from rules.printing import program_text

    result = compiled(PolicyFiles(policy, **schemas).read())
    program = runnable(result)
    warn_of_findings(result)
    click.echo(cost_table(program) if cost else program_text(program))


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
def packs(names: tuple[str, ...]) -> None:
    """List the packs of rules that ship with enforcer, or print some.

    A config takes them with `packs = ["git", "env"]`, and leaves a rule out with `disabled_rules = ["git/history"]`.
    """
    from enforcer.config import packs

    for name in names:
        if name not in packs.names():
            raise click.BadParameter(f"there is no pack {name!r}; there are {', '.join(packs.names())}")
    click.echo(packs.joined(names) or packs.listing(), nl=False)


_counterfactual = click.option(
    "--counterfactual", is_flag=True, help="Drop the outcomes of denied requests, in a trace with no verdicts too."
)
_per_session = click.option("--per-session", is_flag=True, help="Give each session a history of its own.")


@click.command()
@click.argument("policy", required=False)
@options.schemas
@options.histories
@click.option("--against", metavar="recorded|FILE", help="List only the verdicts that differ from these, and why.")
@click.option("--fail-on-change", is_flag=True, help="Exit with 1 if a verdict differs.")
@options.selection
@options.engine
@options.output_format("human", "json")
@click.option(
    "--on-error",
    type=click.Choice(["deny", "skip"]),
    default="deny",
    show_default=True,
    help="What a forbid does when it raises an error.",
)
@click.option("--strict", is_flag=True, help="Reject events that do not fit the schema, as Dogwood 1.2 does.")
@_counterfactual
@click.option(
    "--recorded-policy", is_flag=True, help="Use the policies that the log says were in force, in place of POLICY."
)
@_per_session
@click.option("--jobs", "-j", metavar="N", type=click.IntRange(1, 256), default=1, help="Use this many processes.")
@click.option("--scheduler", metavar="ADDRESS", help="Use the workers of this Dask scheduler.")
@click.option(
    "--shared", metavar="DIR", help="A directory that those workers share with you.  [default: a temporary one]"
)
def replay(**named: Any) -> None:
    """Decide a recorded history under a policy.

    The history is the trace, or else the state directory's log and each of its imports.
    """
    from enforcer.cli.replay.options import ReplayOptions
    from enforcer.cli.replay.results import run_replay

    raise click.exceptions.Exit(run_replay(ReplayOptions(**named)))


@click.command()
@click.argument("request")
@click.option("--policy", metavar="FILE", help="Replay under this policy.  [default: the one that was in force]")
@options.schemas
@options.histories
@options.source
@_counterfactual
@_per_session
@options.output_format("human", "json")
def explain(request: str, **named: Any) -> None:
    """Show why a request got its verdict.

    REQUEST is its id; its number in the log, or in a trace's replay; or `last`, for the latest denial.
    """
    from enforcer.cli.explain.proof import run_explain
    from enforcer.cli.replay.options import ReplayOptions

    run_explain(request, ReplayOptions(**named))


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--policy", metavar="FILE", help="The policy to test.  [default: the one that each file names]")
@options.schemas
@options.engine
@click.option("--junit", metavar="FILE", help="Also write the results here, as JUnit XML.")
@click.option("--cover-all", is_flag=True, help="Fail if some rule determines no verdict.")
def test(paths: tuple[str, ...], engine: Any, junit: str | None, cover_all: bool, **files: Any) -> None:
    """Run a policy's scenarios.

    A PATH is a scenario file, or a folder to search for *.test.toml; by default the current one.
    """
    from enforcer.cli.authoring import run_tests

    raise click.exceptions.Exit(run_tests(paths, files, engine, junit, cover_all))


@click.command()
@options.action_schemas
@options.histories
@options.selection
@click.option("--include-denied", is_flag=True, help="Also permit what was denied at the time.")
def suggest(include_denied: bool, **named: Any) -> None:
    """Print a least-privilege policy for a recorded history."""
    from enforcer.cli import authoring
    from enforcer.cli.replay.options import ReplayOptions

    authoring.suggest(ReplayOptions(**named), include_denied)


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.state
@options.home
@options.action_schemas
def import_(files: tuple[str, ...], state: str | None, config: str | None, **named: Any) -> None:
    """Store transcripts and traces, for `sql` and `replay`.

    A FILE may be a folder. The format is detected: Claude Code, Codex, OpenTelemetry GenAI spans, OpenAI-style
    messages, Box records, Dogwood traces, or enforcer's JSON Lines. Live rules never see an import.
    """
    from enforcer.cli import authoring
    from enforcer.cli.replay.options import ReplayOptions
    from enforcer.config.location import locate

    given = ReplayOptions(**named)
    raise click.exceptions.Exit(authoring.import_traces(locate(state, config)[0], files, given))
