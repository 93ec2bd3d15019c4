"""The requests for a file, a program and a URL, with the inputs that the sandbox and the gateway would give them."""

import ipaddress
import os
import re
import shlex
from typing import Any
from urllib.parse import urlsplit

from ingest.text import shorten
from ingest.tools.call import Effect, NotUnderstood
from ingest.tools.machine import Machine
from ingest.tools.programs import BUILTINS, Use
from ingest.tools.words import Word
from ingest.urls import canonical_path, is_address_in_disguise
from ingest.vocabulary import UTILITIES, command_inputs

_OPERATIONS = {
    "read": ("fs:read", "read_content"),
    "list": ("fs:read", "enumerate"),
    "write": ("fs:write", "write_content"),
    "mkdir": ("fs:write", "create_dir"),
    "chmod": ("fs:write", "set_permissions"),
    "delete": ("fs:delete", "remove_file"),
    "rmdir": ("fs:delete", "remove_dir"),
    "move": ("fs:move", "rename"),
}
_DEVICE = re.compile(r"/dev/(null|zero|u?random|tty|std(in|out|err)|fd/[0-9]+)")
_SYSTEM = ("/bin", "/usr/bin")


def on_file(use: Use, name: str, cwd: str | None, machine: Machine) -> list[Effect]:
    if _DEVICE.fullmatch(name):
        return []
    if "\0" in name or re.search(r"/proc/+(thread-)?self/|/dev/+fd/", name) or not (name.startswith("/") or cwd):
        raise NotUnderstood(f"Which file `{shorten(name, 200)}` is cannot be told. Give its absolute path")
    path = os.path.join(cwd or "/", name)
    folder, last = os.path.split(path)
    is_name = use in ("delete", "move") and last not in ("", ".", "..")  # These act on a link, and not through it.
    real = os.path.join(machine.real(folder), last) if is_name else machine.real(path)
    action, operation = _OPERATIONS[use]
    return [Effect(action, machine.located("path", real) | {"operation": operation}, shares_status="any")]


def on_program(words: list[Word], cwd: str | None, machine: Machine) -> Effect:
    typed, arguments = words[0].text, [word.text for word in words[1:]]
    if "/" in typed and not (typed.startswith("/") or cwd):
        raise NotUnderstood(f"Which program `{shorten(typed, 200)}` is cannot be told. Give its absolute path")
    found = os.path.join(cwd or "/", typed) if "/" in typed else None if typed in BUILTINS else machine.program(typed)
    real = found and machine.real(found)
    # The name that was typed, or else the file's own, so that a link does not disguise a utility.
    names = [os.path.basename(path) for path in (found, real) if path and os.path.dirname(real or "") in _SYSTEM]
    utility = next((name for name in names if name in UTILITIES), None)
    utility = utility or (typed if not found and (typed in UTILITIES or typed in BUILTINS) else None)
    inputs: dict[str, Any] = command_inputs(utility or typed, arguments, cwd or "")
    if not all(word.is_known for word in words):
        written = (shlex.quote(word.text) if word.is_known else word.text for word in words[1:])
        inputs |= {"unexpanded": True, "command": " ".join([shlex.quote(utility or typed), *written])}
    if real or not utility:
        inputs |= machine.located("program_path", real or typed)
    return Effect("shell:exec" if utility else "shell:spawn", inputs)


def on_host(host: str, port: int) -> Effect:
    host = host.lower().removesuffix(".")
    try:
        host = str(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[a-z0-9_.-]+", host) or is_address_in_disguise(host):
            raise NotUnderstood(
                f"`{shorten(host, 200)}` is not a host's name, or an address in its usual form"
            ) from None
    return Effect("net:connect", {"host": host, "port": port}, "never")


def on_url(method: str, url: str, body_bytes: int = 0) -> list[Effect]:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\\\s]", parts.netloc):
            raise ValueError
        connect = on_host(parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
        path = canonical_path((parts.path or "/").replace("\\", "/").encode(errors="replace"))
    except ValueError:
        raise NotUnderstood("This is not a plain http:// or https:// URL") from None
    inputs = {"method": method.upper(), "path": path, "body_bytes": body_bytes, "intercepted": parts.scheme == "https"}
    return [connect, Effect("http:request", connect.input | inputs, shares_status="any")]
