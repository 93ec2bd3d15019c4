"""All of the broker's work that grows with a message. For a large or a protected one, a worker process does it."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from enforcer.decision import large
from enforcer.decision.masker import Masker
from enforcer.mcp import frames
from enforcer.mcp.catalog import MAX_BYTES as MAX_LIST_BYTES
from enforcer.mcp.frames import Message, params_of
from enforcer.tokenise import Unprotectable
from ingest.tools.call import Effect, Ending
from ingest.tools.loose_json import encode
from ingest.tools.results import mcp_ending, text_of

if TYPE_CHECKING:
    from enforcer.tokenise.guards import Guard

MAX_KINDS_OF_INPUT = 8


class Sending(Struct):
    """A client's message."""

    message: Message
    """If it is large, only what the broker looks at."""
    data: bytes
    """All of it, written anew."""
    effect: Effect | None = None
    """Its request, if that has been worked out."""


def small_from_client(message: Message) -> Sending:
    return Sending(message, encode(message))


def large_from_client(data: bytes, server: str, masker: Masker) -> Sending:
    sending = small_from_client(message := frames.from_client(data))
    if "method" not in message:
        return Sending({"id": message["id"]}, sending.data)
    effect = large.abridged_call(frames.effect_of(server, message["method"], params := params_of(message)), masker)
    kept = frames.judged_params(message["method"], params, has_arguments=not large.is_too_large(effect))
    return Sending(message | {"params": kept}, sending.data, effect)


class Received(Struct):
    """A server's message."""

    envelope: Message
    """Its id, its method, and the ids in its params."""
    size: int
    ambiguity: str | None
    is_list: bool = False
    """Whether it was read as a list of tools."""
    unprotectable: str | None = None
    tokenising: list[Effect] = []
    """What must be allowed before the client gets it."""
    tokenised: bytes | None = None
    ending: Ending = Ending()
    is_error: bool = False
    is_task: bool = False
    asked: list[str] = []
    """The methods of the input that it asks for. Past the limit, there is only one more."""
    page: dict[str, Any] = {}


def _envelope(message: Message) -> Message:
    params = params_of(message)
    ids = {name: params[name] for name in ("requestId", "progressToken") if frames.is_id(params.get(name))}
    return {name: message[name] for name in ("id", "method") if name in message} | {"params": ids}


def _note_result(received: Received, result: dict[str, Any]) -> None:
    received.ending, received.is_task = mcp_ending(result), result.get("resultType") == "task"
    if isinstance(asked := result.get("inputRequests"), dict):
        methods = {str(one.get("method") if isinstance(one, dict) else None)[:1024] for one in asked.values()}
        received.asked = sorted(methods)[: MAX_KINDS_OF_INPUT + 1]
    if received.is_list:
        tools = [] if received.size > MAX_LIST_BYTES else result.get("tools")  # It will be refused for its size.
        received.page = {"tools": tools, "nextCursor": result.get("nextCursor")}


def from_server(guard: "Guard | None", data: bytes, lists: set[str], is_large: bool) -> Received | None:
    """None for rubbish. `lists` has the ids of the requests for tools that are waiting.

    Everything that could be logged is taken from the message once it has been tokenised.
    """
    ambiguity = frames.ambiguity(data)  # First, so that the message is not in memory twice.
    if (message := frames.from_server(data)) is None:
        return None
    is_reply = "method" not in message
    received = Received(_envelope(message), len(data), ambiguity, is_reply and str(message.get("id")) in lists)
    received.is_error = "error" in message
    if ambiguity:
        return received
    if guard:
        try:
            received.tokenising = guard.from_server(message, received.is_list)
        except Unprotectable as error:
            received.unprotectable = str(error)
            return received
        received.tokenised = encode(frames.without_output_schemas(message))
    if received.is_error:
        received.ending = Ending("error", text_of(message["error"].get("message")))
    elif is_reply:
        _note_result(received, message["result"])
    if is_large:
        received.ending = large.packed(received.ending)
    return received


def to_server(guard: "Guard", data: bytes) -> tuple[bytes, list[Effect]]:
    return guard.to_server(data)
