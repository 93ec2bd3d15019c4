"""What enforcer knows of each harness: the program, such as Claude Code, that gives a model its tools.

A harness is one module here, which makes a `descriptor.Harness`, and one line of the list below. It is plain data and
pure functions, so that every package can use it: the importers take its tools, `serve` its hooks' protocol, and `init`
its command, credentials and settings.
"""

from ingest.harnesses import claude_code, codex, cursor, mini_swe_agent, opencode, pi, strands
from ingest.harnesses.descriptor import Harness

HARNESSES: dict[str, Harness] = {
    harness.name: harness
    for harness in (
        claude_code.HARNESS,
        codex.HARNESS,
        pi.HARNESS,
        opencode.HARNESS,
        mini_swe_agent.HARNESS,
        strands.HARNESS,
        cursor.HARNESS,
    )
}
