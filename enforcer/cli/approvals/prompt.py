"""Shows waiting requests to a person. What an agent wrote is shown whole, and only as text."""

import json
import re
import select
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from enforcer.base.logging import say
from enforcer.cli.approvals.answers import answer
from enforcer.ipc import admin_requests
from enforcer.ipc.admin_client import NotServing, send
from ingest.errors import InputError
from ingest.text import printable, shorten
from ingest.times import duration_text

_POLL_SECONDS = 0.5


def _lines(request: admin_requests.WaitingRequest) -> Iterator[str]:
    number, left = request.request_id.partition("-")[0], duration_text(request.seconds_left)
    waits = "a person" if request.waits_for == "person" else "its rule to lapse"
    yield f"request {number}: {request.action} waits for {waits}, and is denied in {left}"
    yield f"  session  {request.session} ({request.channel})"
    for rule in request.rules:
        description = f": {rule['description']}" if rule["description"] else ""
        yield f"  rule     {rule['id']}{description}"
    parts = dict(request.request)
    for name, value in (parts.pop("input", {}) | {f"({name})": part for name, part in parts.items()}).items():
        yield f"  | {name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
    yield from (f"  > {line}" for line in request.detail.rstrip("\n").split("\n") if request.detail)


def _show(request: admin_requests.WaitingRequest) -> None:
    print("\n".join(map(printable, _lines(request))), flush=True)


def _waiting(state: Path) -> list[admin_requests.WaitingRequest]:
    with suppress(NotServing):
        return send(state, admin_requests.Approvals(), admin_requests.Listing).waiting
    return []


def _prompted(state: Path, request: admin_requests.WaitingRequest) -> str | None:
    """What the person typed, or None if the request has gone meanwhile. Nothing typed before it was shown counts."""
    _show(request)
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print("allow it? [y]es, [n]o and why, or [s]kip: ", end="", flush=True)
    while not select.select([sys.stdin], [], [], 2 * _POLL_SECONDS)[0]:
        if request.request_id not in (other.request_id for other in _waiting(state)):
            print("\nit is no longer waiting\n", flush=True)
            time.sleep(2 * _POLL_SECONDS)  # An answer that was on its way must not meet the next request.
            return None
    if not (line := sys.stdin.readline()):
        raise EOFError
    return line.strip()


def _ask_forever(state: Path, approver: str) -> None:
    say(f"answering as {approver}; requests are shown as they come, until Ctrl-C")
    skipped = set[str]()
    while True:
        due = (one for one in _waiting(state) if one.waits_for == "person" and one.request_id not in skipped)
        if (request := next(due, None)) is None:
            time.sleep(_POLL_SECONDS)
        elif typed := _prompted(state, request):
            try:
                if typed.lower() in ("s", "skip"):
                    skipped.add(request.request_id)
                elif typed.lower() in ("y", "yes"):
                    answer(state, admin_requests.Approve(request.request_id, approver))
                elif no := re.fullmatch(r"(?i:no?)\b[\s,.:;!-]*(.*)", typed.encode(errors="replace").decode()):
                    answer(state, admin_requests.Deny(request.request_id, approver, shorten(no[1], 990)))
                else:
                    say("that was not understood; a yes is `y` or `yes` alone")
            except (InputError, NotServing) as error:
                say(str(error))
            print()


def attend(state: Path, approver: str) -> None:
    """Asks about each request as it comes, until the person leaves."""
    with suppress(KeyboardInterrupt, EOFError):
        _ask_forever(state, approver)
    print()


def print_waiting(state: Path, *, as_json: bool) -> None:
    waiting = _waiting(state)
    if as_json:
        print(json.dumps(msgspec.to_builtins(waiting)))
        return
    for request in waiting:
        _show(request)
        print()
    if not waiting:
        say("no request is waiting")
