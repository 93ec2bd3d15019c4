"""What `check` and `compile` print."""

import sys

from compiler import Compiled
from compiler.diagnostics import Diagnostic
from ingest.log.row import json_text
from ingest.text import printable
from rules.program import Program

_COSTS = {
    None: ("stateless", "reads no history"),
    0: ("flat", "costs the same however many events its windows hold"),
    1: ("scan", "may read the events that one of its windows holds for a key"),
    2: ("nested scan", "may read a window once for each event of another"),
}


def _as_json(diagnostic: Diagnostic) -> dict[str, object]:
    span = diagnostic.span
    start, length = (len(text.encode(errors="replace")) for text in (span.source.text[: span.start], span.text))
    return {
        "severity": diagnostic.severity,
        "code": diagnostic.code,
        "message": diagnostic.message,
        **({"help": diagnostic.help} if diagnostic.help else {}),
        "file": printable(span.source.name),
        "line": span.line,
        "column": span.column,
        "spanned": True,
        "labels": [{"start": start, "len": length, "message": diagnostic.message}],
    }


def print_check(result: Compiled, as_json: bool) -> None:
    errors = result.errors
    warnings = [diagnostic for diagnostic in result.diagnostics if diagnostic.severity == "warning"]
    if as_json:
        report: dict[str, object] = {"passed": not errors, "passed_without_warnings": not result.diagnostics}
        report |= {"errors": list(map(_as_json, errors)), "warnings": list(map(_as_json, warnings))}
        # For a load error, the `dogwood` command prints that one diagnostic in place of a report.
        print(json_text(report | (_as_json(errors[0]) if result.program is None else {})))
        return
    for diagnostic in result.diagnostics:
        print(diagnostic.render(), end="\n\n", file=sys.stdout if result.program else sys.stderr)
    if errors:
        print(f"FAILED: {len(errors)} error(s), {len(warnings)} warning(s).")
    elif warnings:
        print(f"OK: validation passed ({len(warnings)} warning(s)).")
    else:
        print("OK: validation passed with no errors or warnings.")


def warn_of_findings(result: Compiled) -> None:
    for error in result.errors:
        print("warning" + error.render().removeprefix("error"), end="\n\n", file=sys.stderr)
    if result.errors:
        print(f"warning: `enforcer serve` would refuse this policy for {len(result.errors)} error(s)", file=sys.stderr)


def cost_table(program: Program) -> str:
    from rules.incremental import IncrementalEvaluator

    powers = [power and min(power, 2) for power in IncrementalEvaluator(program, ordered=True).costs]
    lines = [f"{'rule':>4}  {'cost':<11}  id"]
    for index, (rule, power) in enumerate(zip(program.rules, powers, strict=True)):
        lines.append(f"{index:>4}  {_COSTS[power][0]:<11}  {printable(rule.id)}")
    return "\n".join(
        [*lines, "", *(f"{name}: {meaning}" for power, (name, meaning) in _COSTS.items() if power in powers)]
    )
