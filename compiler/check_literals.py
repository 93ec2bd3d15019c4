"""Strings and patterns that no event from an enforcement point can match.

The errors are Strands Box's load rules. The rest are warnings, since a caller of the API may send any text.
"""

import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from compiler.diagnostics import Report
from compiler.spellings import Spelling
from ingest.paths import within
from ingest.patterns import lazy_pattern
from ingest.tools.programs import BUILTINS
from ingest.urls import canonical_path
from ingest.vocabulary import UTILITIES

_INERT = "policy compares an inert literal"
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT")
_NAMES = ("host", "method", "program", "server", "tool", "ip", "ip4", "ip6")
_PATHS = ("path", "workspace_path", "real_path", "program_path", "interpreter", "cwd")

_VARIABLE = lazy_pattern(r"\$\{\w+\}|(?<![^/*])(?:\$[A-Z_][A-Z0-9_]*|%[A-Z_]{3,}%)(?![^/*])")
_SHELL_PATTERN = lazy_pattern(r"\{[^{}/,]*,[^{}/]*\}|\[[!^]?(?:[a-zA-Z0-9]-[a-zA-Z0-9])+\]")
_NEEDLESS_PART = lazy_pattern(r"//|/\.\.?(?:/|\Z)")
_IPV6 = lazy_pattern(r"[0-9a-fA-F:.*]*")
_WITH_PORT = lazy_pattern(r"[^:]*:[0-9]+|[0-9.*]+\.[0-9*]+:.*")


class _Fault(NamedTuple):
    message: str
    help: str | None = None


def _text(spelling: Spelling) -> str:
    return "*".join(spelling.pieces)


def _unexpanded(text: str) -> _Fault | None:
    if variable := _VARIABLE.search(text):
        help = "write `~` for the home directory, or compare `workspace_path`"
        return _Fault(f"`{variable[0]}` is not expanded in a policy", help)
    if pattern := _SHELL_PATTERN.search(text):
        return _Fault(f"`{pattern[0]}` matches only itself, since `*` is the only wildcard", "write a test for each")
    return None


def _unresolved(text: str) -> _Fault | None:
    return _Fault("a path never has `.` or `..` as a part, or `//`") if _NEEDLESS_PART.search(text) else None


def _absolute_path(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    if fault := _unexpanded(text):
        return fault
    if spelling.field == "cwd" and text.startswith("~"):
        return _Fault("`cwd` is absolute, with no `~`", f'write `like "*{text[1:]}"`')
    if text and not re.match(r"[/*]|~(?:[/*]|\Z)", text):
        name = text.removeprefix("./")
        help = f'write `like "*/{name}"`' + (", or compare `workspace_path`" if spelling.field == "path" else "")
        return _Fault(f"`{spelling.field}` is never a relative path", help)
    return _unresolved(text)


def _workspace_path(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    if fault := _unexpanded(text):
        return fault
    if re.match(r"/|~(?:/|\Z)", text):
        return _Fault("`workspace_path` is relative to the workspace", "leave out the start, or compare `path`")
    if text.startswith("./"):
        return _Fault("`workspace_path` never starts with `./`", f"write `{text[2:] or '.'}`")
    if text.endswith("/"):
        return _Fault("a path never ends in `/`", f'write `{text.rstrip("/")}`, or `like "{text}*"` for what is in it')
    return None if text == "." else _unresolved(f"/{text}")


def _url_path(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    if "?" in text or "#" in text:
        return _Fault("the `path` of a request has no query or fragment", f"write `{re.split('[?#]', text)[0]}`")
    if not text.startswith(("/", "*")):
        help = "compare the host in `host`" if "://" in text else f"write `/{text}`"
        return _Fault("the `path` of a request starts with `/`", help)
    lead = "" if text.startswith("/") else "/"
    with suppress(ValueError):  # A `%` before a wildcard may start an escape.
        if (canonical := canonical_path((lead + text).encode()).removeprefix(lead)) != text:
            return _Fault("this is not how events spell the `path` of a request", f"write `{canonical}`")
    return None


def _path(spelling: Spelling) -> _Fault | None:
    """A rule on several actions is at fault only if it can match none."""
    faults = [_absolute_path(spelling)] if _is_on_files(spelling) else []
    faults += [_url_path(spelling)] if "http:request" in spelling.actions else []
    return faults[0] if faults and all(faults) else None


def _host(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    if "://" in text:
        return _Fault("a host has no scheme", f"write `{re.split('[/:]', text.partition('://')[2])[0]}`")
    if "/" in text:
        return _Fault("a host has no path", f"write `{text.partition('/')[0]}`, and compare `path` on `http:request`")
    if "[" in text:
        return _Fault("an IPv6 address in `host` has no brackets and no port")
    if ":" in text and (_WITH_PORT.fullmatch(text) or not _IPV6.fullmatch(text)):
        return _Fault("a host has no port", f"write `{text.partition(':')[0]}`, and compare `port`")
    if text != text.lower().rstrip("."):
        return _Fault("a host is in lower case, with no final dot", f"write `{text.lower().rstrip('.')}`")
    if text.startswith("."):
        return _Fault("a host never starts with a dot", f'write `like "*{text}"` for its subdomains')
    if not text.isascii():
        return _Fault("a host is in ASCII", "write its `xn--` form")
    if other := re.search(r"[^\w.:*-]", text):
        return _Fault(f"a host never has `{other[0]}` in it")
    return None


def _canonical_address(text: str) -> str | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return str(getattr(address, "ipv4_mapped", None) or address)


def _address(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    canonical = _canonical_address(text) if len(spelling.pieces) == 1 or "/" in text else text.lower()
    help = f"write `{canonical}`" if canonical else 'match a range with `like`, as in `like "10.*"`'
    return None if canonical == text else _Fault("this is not how events spell an address", help)


def _method(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    is_http = "http:request" in spelling.actions and ("mcp:call" not in spelling.actions or text.upper() in _METHODS)
    if is_http and text != text.upper():
        return _Fault("an HTTP method is in upper case", f"write `{text.upper()}`")
    if "http:request" not in spelling.actions and text in _METHODS:
        return _Fault("the `method` of an `mcp:call` is MCP's, such as `tools/call`")
    return None


def _program(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    if "/" in text:
        help = "compare `program_path`, on `shell:spawn`, to name a file"
        return _Fault("`program` is the word as it was typed, so a path in it is easy to avoid", help)
    if " " in text:
        return _Fault("`program` is one word", "compare its arguments in `arg1`, `args` or `command`")
    if "shell:spawn" not in spelling.actions and "*" not in text and not (text in UTILITIES or text in BUILTINS):
        help = f"`{text}` is started by a `shell:spawn`"
        return _Fault("`shell:exec` is only for the system's shells and standard utilities", help)
    return None


def _tool(spelling: Spelling) -> _Fault | None:
    if spelling.actions == ["mcp:call"] and _text(spelling).startswith("mcp__"):
        return _Fault("`tool` is the server's own name for the tool", "compare the server's name in `server`")
    return None


_CHECKS: dict[str, Callable[[Spelling], _Fault | None]] = {
    **dict.fromkeys(("real_path", "program_path", "cwd"), _absolute_path),
    **dict.fromkeys(("ip", "ip4", "ip6"), _address),
    "path": _path,
    "workspace_path": _workspace_path,
    "host": _host,
    "method": _method,
    "program": _program,
    "tool": _tool,
}


def _is_on_files(spelling: Spelling) -> bool:
    return any(action.startswith("fs:") for action in spelling.actions)


def _is_under(text: str, home: str) -> bool:
    return bool(home) and within(text, home)


def _refusal(spelling: Spelling, home: str) -> _Fault | None:
    text = _text(spelling)
    if spelling.field == "program_path" or (spelling.field == "path" and _is_on_files(spelling)):
        if _is_under(spelling.pieces[0], home):
            return _Fault(f"{_INERT}: events spell the home directory `~`", f"write `~{text.removeprefix(home)}`")
        if spelling.pieces[-1].endswith("/") and text != "/" and "http:request" not in spelling.actions:
            help = f'write `{text.rstrip("/")}`, or `like "{text}*"` for what is in it'
            return _Fault(f"{_INERT}: a path never ends in `/`", help)
    return None


def _spelt_home(spelling: Spelling, home: str) -> _Fault | None:
    field, (first, *others) = spelling.field, spelling.pieces
    if field == "cwd" and _is_under(first, home):
        return _Fault("later versions of Box spell this directory from `~`, and refuse this literal")
    is_spelt = field in ("program_path", "real_path", "interpreter") or (field == "path" and _is_on_files(spelling))
    is_inside = bool(home) and any(home + "/" in piece or piece.endswith(home) for piece in others)
    if is_spelt and (is_inside or _is_under(first, home)):
        return _Fault("events spell the home directory `~`, so this may never match")
    return None


def _star(spelling: Spelling) -> _Fault | None:
    text = _text(spelling)
    is_whole_server = text == "*" and spelling.field == "path" and "http:request" in spelling.actions  # `OPTIONS *`
    if "*" in text and not spelling.is_like and spelling.field in (*_NAMES, *_PATHS) and not is_whole_server:
        return _Fault("`*` is a wildcard only after `like`", f'write `like "{text}"`')
    return None


def check_literal(spelling: Spelling, home: str, report: Report) -> None:
    """`home` has no final `/`."""
    check = _CHECKS.get(spelling.field)
    if refusal := _refusal(spelling, home):
        report.error("inert-literal", refusal.message, spelling.span, refusal.help)
    elif fault := _spelt_home(spelling, home) or _star(spelling) or (check and check(spelling)):
        report.warn("inert-literal", fault.message, spelling.span, fault.help)
