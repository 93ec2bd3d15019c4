"""Tokenises what an MCP server sends, and leaves the protocol's own words as they are."""

from collections.abc import Iterator
from typing import Any

from enforcer.tokenise import Unprotectable
from enforcer.tokenise.fields import Slot, members
from enforcer.tokenise.json_text import is_container
from enforcer.tokenise.tokeniser import Item, Tokeniser
from ingest.tools.loose_json import decode, encode

_ENVELOPES = {
    *("result", "error", "params", "content", "contents", "resource", "messages"),
    *("resources", "resourceTemplates", "prompts", "annotations"),
}
_PROTOCOL_KEYS = {
    *("jsonrpc", "id", "method", "type", "role", "mimeType", "resultType", "cacheScope", "level", "audience"),
    *("progressToken", "requestId", "protocolVersion", "supportedVersions", "capabilities", "serverInfo"),
}
_NUMERIC_KEYS = {"code", "progress", "total", "size", "priority", "ttlMs", "maxTokens", "temperature"}
_PROSE = frozenset(("description", "title", "enum", "const", "default", "examples"))


def _prose(schema: Any, are_names: bool = False) -> Iterator[Slot]:
    """In a list of tools, what may quote a record."""
    for parent, key in members(schema):
        if key in _PROSE and not are_names:
            if isinstance(parent[key], str | list):
                yield parent, key
        else:
            yield from _prose(parent[key], key in ("properties", "$defs", "definitions") and not are_names)


def _is_wrapped(key: object, value: Any) -> bool:
    """The official SDKs do this to a result that is not an object."""
    return key == "structuredContent" and type(value) is dict and value.keys() == {"result"}


def _payloads(envelope: Any) -> Iterator[Slot]:
    if type(envelope) is dict and ("blob" in envelope or envelope.get("type") in ("image", "audio")):
        raise Unprotectable("it has an image, a sound or a blob")
    for parent, key in members(envelope):
        value = parent[key]
        if (type(key) is int or key in _ENVELOPES) and isinstance(value, dict | list):
            yield from _payloads(value)
        elif key == "_meta" and type(value) is dict and all(name.startswith("io.modelcontext") for name in value):
            continue
        elif _is_wrapped(key, value) and type(value["result"]) is str and is_container(value["result"].encode()):
            yield value, "result"
        elif key not in _PROTOCOL_KEYS and not (key in _NUMERIC_KEYS and not isinstance(value, str | dict | list)):
            yield parent, key


def _taken(parent: Any, key: Any, tokeniser: Tokeniser) -> Item:
    """The value is taken out of the message, so that a large one is not in memory twice."""
    is_text, is_wrapped = type(parent[key]) is str, _is_wrapped(key, parent[key])
    data, parent[key] = parent[key].encode() if is_text else encode(parent[key]), None
    if (item := tokeniser.item(data) if is_text else tokeniser.json(data, is_wrapped)) is None:
        raise Unprotectable("its JSON cannot be read")
    return item


def tokenise(message: dict[str, Any], tokeniser: Tokeniser, lists_tools: bool) -> None:
    """In place. A path is followed in each JSON value of a result, and in each text that is JSON."""
    try:
        slots = [*(_prose(message["result"]) if lists_tools and "result" in message else _payloads(message))]
        slots = [(parent, key) for parent, key in slots if not isinstance(parent[key], bool | None)]
        are_texts = [type(parent[key]) is str for parent, key in slots]
        rewritten = tokeniser.rewrite([_taken(parent, key, tokeniser) for parent, key in slots])
        for (parent, key), is_text, data in zip(slots, are_texts, rewritten, strict=True):
            parent[key] = data.decode(errors="replace") if is_text else decode(data)
    except (RecursionError, ValueError):
        raise Unprotectable("its JSON is nested too deeply") from None
