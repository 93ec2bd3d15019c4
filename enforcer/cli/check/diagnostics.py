"""Prints the compiler's errors and warnings."""

import sys

from compiler import Compiled
from compiler.diagnostics import Diagnostic
from enforcer.cli.stderr import warn, warn_of_error
from ingest.log.row import json_text
from ingest.text import printable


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
        warn_of_error(error.render())
    if result.errors:
        warn(f"`enforcer serve` would refuse this policy for {len(result.errors)} error(s)")
