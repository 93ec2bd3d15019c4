"""Why a request was denied, in Strands Box's words, for the agent that will read them."""

from collections.abc import Sequence

from ingest.text import printable, shorten
from rules.monitor import Decision
from rules.program import Rule

FLOOR = "enforcement:reach-floor"
"""What stands for the rule when a sandbox refuses something whatever the policy says."""

_MAX_TARGET, _MAX_TEXT = 1024, 4096


def _sentence(text: str) -> str:
    return printable(text if text.endswith((".", "!", "?")) else text + ".")


def unevaluated(why: str) -> str:
    return _sentence(f" because the request could not be evaluated. {shorten(why, _MAX_TEXT)}")


def at_gate(gate: str, why: str) -> str:
    return _sentence(f" [{gate}]: {shorten(why, _MAX_TEXT)}")


def tail(decision: Decision, rules: Sequence[Rule]) -> str:
    """What follows the target."""
    if decision.cause == "no_match":
        return " [default-deny]: No permit policy matched this request."
    if decision.cause != "forbidden":
        return unevaluated("; ".join(decision.errors))
    forbids = (rules[index] for index in decision.rules)
    named = (f"[policy: {rule.id}]" + (f": {rule.description}" if rule.description else "") for rule in forbids)
    return _sentence(" " + "; ".join(named))


def denial(target: str, ending: str) -> str:
    if len(target) > _MAX_TARGET // 4 or not target.isprintable():
        target = shorten(printable(target[: _MAX_TARGET + 1]), _MAX_TARGET)
    text = f"policy denied this operation on '{target}'{ending}"
    return text if len(text) <= _MAX_TEXT // 4 else shorten(text, _MAX_TEXT)
