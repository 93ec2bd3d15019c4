"""How the rules that match a request combine into its decision. These are pure functions.

In order: a `forbid` that matches denies. So does a `forbid` that could not be evaluated. With no `permit`, the default
denies. A `forbid` under `@ask` or `@delay` holds the request. Otherwise it is allowed.

A rule under `@observe` is left out of that. If it would have denied, the request is allowed with a shadow denial.
"""

from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from ingest.event import Cause, Verdict
from ingest.values import Record
from rules.interpret import Failure, Results
from rules.program import Program

ReplayCause: TypeAlias = Literal["refused", "superseded"]
"""Only a replay gives these, to a recorded request that it does not decide. They are never stored."""


class Decision(Struct, frozen=True, eq=False):
    verdict: Verdict
    cause: Cause | ReplayCause
    rules: tuple[int, ...] = ()
    """The positions of the rules that determined the verdict."""
    errors: tuple[str, ...] = ()
    provided: Record | None = None
    admitted: bool = False
    """Whether an earlier verdict has admitted the request: it needs no `permit`, but a `forbid` applies."""
    approved_rules: frozenset[str] = frozenset()
    """The ids of the `@ask` rules that a person has approved for it."""
    results: Results | None = None
    """What the rules came to, if they could be evaluated."""
    shadow_denial: "Decision | None" = None
    """If the request was only observed, the denial that it would have had."""


def observed(denial: Decision) -> Decision:
    return structs.replace(denial, verdict="allow", cause=Cause.OBSERVED, shadow_denial=denial)


def combine(
    program: Program,
    results: Results,
    provided: Record | None = None,
    *,
    admitted: bool = False,
    approved_rules: frozenset[str] = frozenset(),
    skip_errors: bool = False,
) -> Decision:
    """With `skip_errors`, a `forbid` that could not be evaluated is ignored, as in Cedar."""
    rules = program.rules
    matched = sorted(result for result in results if isinstance(result, int))
    failures = sorted((result for result in results if isinstance(result, Failure)), key=lambda found: found.rule)
    errors = tuple(f"error while evaluating policy `{rules[found.rule].id}`: {found.message}" for found in failures)
    approved = {index for index in matched if rules[index].mode == "ask" and rules[index].id in approved_rules}
    permits = [index for index in matched if rules[index].effect == "permit"]
    forbids = [index for index in matched if rules[index].effect == "forbid" and index not in approved]
    broken = [found.rule for found in failures if rules[found.rule].effect == "forbid" and not skip_errors]

    def decision(verdict: Verdict, cause: Cause, determining: Iterable[int]) -> Decision:
        return Decision(verdict, cause, tuple(determining), errors, provided, admitted, approved_rules, results)

    def denial(counts: Callable[[int], bool]) -> Decision | None:
        forbidding, faulty = [*filter(counts, forbids)], [*filter(counts, broken)]
        if any(rules[index].mode not in ("ask", "delay") for index in forbidding):
            return decision("deny", Cause.FORBIDDEN, forbidding)
        if faulty:
            return decision("deny", Cause.INTERNAL_FAULT, faulty)
        if not (permits or admitted):
            return decision("deny", Cause.NO_MATCH, ())
        return decision("deny", Cause.HELD, forbidding) if forbidding else None

    if not program.observes and (enforced := denial(lambda index: rules[index].mode != "observe")):
        return enforced
    if shadow_denial := denial(lambda _: True):
        return observed(shadow_denial)
    return decision("allow", Cause.PERMITTED if permits else Cause.ADMITTED, permits)
