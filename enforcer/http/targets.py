"""One spelling for each host and each path. That spelling is what is decided, matched and sent on."""

import ipaddress
import re
from functools import lru_cache
from typing import NamedTuple

from enforcer.http.refusals import Malformed
from ingest.patterns import lazy_pattern
from ingest.urls import canonical_path, is_address_in_disguise

_AUTHORITY = lazy_pattern(rb"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]{1,254}))(?::([0-9]{0,5}))?")
_NAME = lazy_pattern(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_URL = lazy_pattern(rb"(?i:(https?))://([^/?#]*)(.*)", re.DOTALL)
_PLAIN_PATH = lazy_pattern(rb"(?:/(?!\.)[A-Za-z0-9._~!$&'()*+,;=:@-]*)+")


class Origin(NamedTuple):
    host: str
    """A name in lower case with no final dot, or an address with no brackets."""
    port: int

    def host_and_port(self, default_port: int = 0) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == default_port else f"{host}:{self.port}"


@lru_cache(256)
def origin(authority: bytes, default_port: int = 0) -> Origin:
    match = _AUTHORITY.fullmatch(authority)
    if not match or not 0 < (port := int(match[3] or default_port)) < 65536:
        raise Malformed("it does not name one host and a port")
    try:
        if match[1]:
            return Origin(str(ipaddress.IPv6Address(match[1].decode())), port)
        host = match[2].decode().lower().removesuffix(".")
        if is_address_in_disguise(host):
            raise ValueError
    except ValueError:
        raise Malformed("its host is an address in an unusual spelling") from None
    if not _NAME.fullmatch(host):
        raise Malformed("its host is not a valid name")
    return Origin(host, port)


def split_url(target: bytes) -> tuple[Origin, bool, bytes] | None:
    """An absolute URL's origin, whether it is `https`, and the rest."""
    if not (match := _URL.fullmatch(target)):
        return None
    is_secure = len(match[1]) == len("https")
    return origin(match[2], 443 if is_secure else 80), is_secure, match[3] if match[3][:1] == b"/" else b"/" + match[3]


def canonical(target: bytes) -> tuple[str, bytes]:
    """The path, with needless escapes and dot segments gone, and the query as it came, with its `?`."""
    path, mark, query = target.partition(b"?")
    if b"#" in target or not (path.startswith(b"/") or target == b"*"):
        raise Malformed("its target is not a path")
    try:
        return path.decode() if target == b"*" or _PLAIN_PATH.fullmatch(path) else canonical_path(path), mark + query
    except ValueError as error:
        raise Malformed(str(error)) from None
