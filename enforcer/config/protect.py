"""A `[protect]` table. Its paths and patterns are compiled here, so that a bad one stops the load."""

import re
from collections.abc import Callable

from enforcer.config.routes import Places, Protect, destination
from enforcer.config.table import Table
from ingest.errors import did_you_mean
from ingest.text import quote, shorten

DETECTORS = ("email", "phone", "card", "iban", "ssn", "api_key")
LITERAL = "LITERAL"
"""The kind of text in a reply that only looks like a token."""

_KIND = r"(?=.{1,32}$)[A-Z][A-Z0-9]*(_[A-Z][A-Z0-9]*)*"
_SERVER = "mcp:"


def _places(table: Table, key: str) -> Places:
    if not (texts := table.strings(key)):
        raise table.error(key, "must list at least one destination or `mcp:NAME`")
    hosts = (destination(table, key, text) for text in texts if not text.startswith(_SERVER))
    servers = tuple(text.removeprefix(_SERVER) for text in texts if text.startswith(_SERVER))
    if not all(re.fullmatch(r"[A-Za-z0-9._-]{1,32}", server) for server in servers):
        raise table.error(key, "must have a server's name, and nothing else, after `mcp:`")
    return Places(tuple(hosts), servers)


def _by_kind(table: Table, compile_: Callable[[str], object]) -> tuple[tuple[str, str], ...]:
    found = []
    for kind in table:
        if not re.fullmatch(_KIND, kind) or kind == LITERAL:
            raise table.error(kind, f"must be named in up to 32 capitals, such as `HOME_ADDRESS`, and not `{LITERAL}`")
        for text in (table.strings(kind) or ("",)) if type(table.raw(kind)) is list else (table.need(kind, str),):
            try:
                compile_(text)
            except ValueError as error:
                raise table.error(kind, f"has {quote(shorten(text, 200))}, which {error}") from None
            found.append((kind, text))
    return tuple(found)


def _phone_region(table: Table) -> str:
    if (region := table.get("phone_region", str)) is None:
        return "US"
    from phonenumbers import SUPPORTED_REGIONS

    if region not in SUPPORTED_REGIONS:
        raise table.error("phone_region", "must be a country's two capitals, such as `US` or `GB`")
    return region


def protect(name: str, table: Table) -> Protect:
    from enforcer.config.expressions import json_path, line_pattern  # Their libraries are slow to load.

    table.only("from", "detect", "fields", "patterns", "resolve", "phone_region")
    sources, detect = _places(table, "from"), table.strings("detect")
    for detector in detect:
        if detector not in DETECTORS:
            hint = did_you_mean(detector.lower(), DETECTORS) or f"; they are {', '.join(DETECTORS)}"
            raise table.error("detect", f"has {quote(shorten(detector, 80))}, which is not a detector{hint}")
    fields = _by_kind(table.table("fields"), json_path)
    patterns = _by_kind(table.table("patterns"), line_pattern)
    if not (kinds := [*map(str.upper, detect), *dict(fields), *dict(patterns)]):
        raise table.error("detect", "is missing, and so are `fields` and `patterns`, so nothing would be protected")
    resolve = table.table("resolve").only(*dict.fromkeys(kinds), LITERAL)
    places = {kind: _places(resolve, kind) for kind in resolve}
    return Protect(name, sources, detect, fields, patterns, places, _phone_region(table))
