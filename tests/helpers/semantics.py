"""Verdicts on a short trace, a letter for each, on which both evaluators agree."""

from tests.helpers.support import agreed, events_of, program_of

BOB = 'User::"bob"'


def verdicts(policy, lines, events=None, **options):
    return "".join(
        verdict[0] for verdict, _, _ in agreed(program_of(policy, events=events), events_of(lines), **options)
    )


def holds(formula, lines, events=None, **options):
    """`a` for each request at which the formula holds, and `d` for the others."""
    return verdicts(f"permit (principal, action, resource) when temporal {{ {formula} }};", lines, events, **options)
