"""A tool call, the requests that it raises, and how it ended."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_EFFECTS = 1000


class NotUnderstood(Exception):
    """What the call would do cannot be told, so it must not be made. The text is for the agent."""


class ToolCall(Struct, forbid_unknown_fields=True, omit_defaults=True):
    tool: str
    arguments: Any = None
    session: str | None = None
    input_schema: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    harness: str | None = None
    """The name of the harness whose own tool this may be."""
    cwd: Annotated[str, Meta(pattern="^/[^\0]*$")] | None = None

    def __post_init__(self) -> None:
        from ingest.harnesses import HARNESSES  # Their descriptors are made of this module's types.

        if self.harness is not None and self.harness not in HARNESSES:
            raise ValueError(f"`harness` must be one of {', '.join(HARNESSES)}")


class Ending(Struct, frozen=True):
    reply: str = "indeterminate"
    """`result`, `error`, `input_required`, or this if nobody said."""
    text: str | None = None
    structured: Any = None
    status: int | None = None
    """A shell line's exit status, or a fetch's."""
    packed: bytes | None = None
    """In place of a large `text` and `structured`: the pair of them, pickled by one worker process for another."""


class ToolOutcome(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An `Ending` as a caller reports it."""

    request_id: str
    text: str | None = None
    structured: Any = None
    is_error: bool = False
    status: Annotated[int, Meta(gt=-1000, lt=1000)] | None = None

    @property
    def ending(self) -> Ending:
        return Ending("error" if self.is_error else "result", self.text, self.structured, self.status)


class Effect(Struct, frozen=True):
    """One request of a tool call."""

    action: str
    input: dict[str, Any]
    ends: Literal["with the call", "at once", "never"] = "with the call"
    shares_status: Literal["any", "zero", "none"] = "none"
    """Which status of the whole call is also its own."""
    is_admitted: bool = False
    """Whether it needs no `permit`. A `forbid` still applies."""

    def outcome(self, ending: Ending) -> tuple[dict[str, Any] | None, str | None]:
        """Its output, or its error."""
        family, status = self.action.partition(":")[0], ending.status
        if family in ("mcp", "tool"):
            return {"reply": ending.reply}, None
        if family == "fs" and self.ends == "at once":
            return {"result": "descriptor_issued" if self.action == "fs:read" else "completed"}, None
        if family == "fs" and ending.reply == "error" and self.shares_status == "any":
            return None, "the tool failed"
        if family == "fs":
            return {"result": "completed" if ending.reply == "result" else "indeterminate"}, None
        is_own = status is not None and self.shares_status in ("any", "zero" if status == 0 else "any")
        return {"status": status} if is_own and (status or family == "shell") else None, None
