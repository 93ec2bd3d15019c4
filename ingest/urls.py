"""One spelling for the path of a URL, so that a rule on it cannot be dodged by another."""

import ipaddress
import re
from contextlib import suppress

from ingest.patterns import lazy_pattern

_TO_RESPELL = lazy_pattern(rb"%[0-9A-Fa-f]{2}|[^A-Za-z0-9._~!$&'()*+,;=:@/\[\]-]")
_HIDDEN_PARENT = lazy_pattern(rb"(?:/|%2F|%5C)\.\.(?:$|[/;]|%2F|%5C|%3B)")
_UNRESERVED = lazy_pattern(rb"[A-Za-z0-9._~-]")
_NUMBER = lazy_pattern(r"[0-9]+|0x[0-9a-f]*")


def is_address_in_disguise(host: str) -> bool:
    """A resolver takes `2130706433` and `0x7f.1` for addresses too, and no rule would know them."""
    with suppress(ValueError):
        ipaddress.IPv4Address(host)
        return False
    return bool(_NUMBER.fullmatch(host.rpartition(".")[2]))


def _respelt(match: re.Match[bytes]) -> bytes:
    if match[0] == b"%":
        raise ValueError("its path has a `%` that starts no escape")
    byte = match[0] if len(match[0]) == 1 else bytes.fromhex(match[0][1:].decode())
    return byte if _UNRESERVED.fullmatch(byte) else b"%%%02X" % byte[0]


def canonical_path(path: bytes) -> str:
    """`path`, which starts with `/`, with needless escapes and dot segments gone."""
    kept: list[bytes] = []
    segments = _TO_RESPELL.sub(_respelt, path).split(b"/")[1:]
    for segment in segments:
        if segment == b"..":
            del kept[-1:]
        elif segment != b".":
            kept.append(segment)
    path = b"/" + b"/".join(kept + [b""] * (segments[-1] in (b".", b"..")))
    if _HIDDEN_PARENT.search(path):
        raise ValueError("its path has a `..` that some servers would follow and others would not")
    return path.decode()
