"""How the cost of each rule grows with the history."""

from ingest.text import printable
from rules.incremental import IncrementalEvaluator
from rules.program import Program

_COSTS = {
    None: ("stateless", "reads no history"),
    0: ("flat", "costs the same however many events its windows hold"),
    1: ("scan", "may read the events that one of its windows holds for a key"),
    2: ("nested scan", "may read a window once for each event of another"),
}
"""By the power of a window's size that the cost grows with."""


def cost_table(program: Program) -> str:
    powers = [power and min(power, 2) for power in IncrementalEvaluator(program, ordered=True).costs]
    lines = [f"{'rule':>4}  {'cost':<11}  id"]
    for index, (rule, power) in enumerate(zip(program.rules, powers, strict=True)):
        lines.append(f"{index:>4}  {_COSTS[power][0]:<11}  {printable(rule.id)}")
    return "\n".join(
        [*lines, "", *(f"{name}: {meaning}" for power, (name, meaning) in _COSTS.items() if power in powers)]
    )
