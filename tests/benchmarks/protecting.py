"""Tokenising JSON Lines against parsing them, and what `[protect]` costs a host that it does not name."""

import gc
import json
import statistics

import msgspec

from enforcer.base.worker import GC_THRESHOLD
from enforcer.config.shape import read_egress
from enforcer.http.targets import Origin
from enforcer.tokenise.bodies import TokenisedBody
from enforcer.tokenise.compression import PIECE_BYTES
from enforcer.tokenise.guards import Protection
from enforcer.tokenise.scopes import Scopes
from tests.benchmarks.measure import Result, in_turn, peak_with_workers, seconds
from tests.benchmarks.proxying import started, transfer
from tests.helpers.hosts import Host, say

TABLE = """[protect.patients]
from = ["{}"]
detect = ["email", "phone"]
fields = {{ PATIENT = "$.appointments[*].name" }}
patterns = {{ MRN = 'MRN-\\d{{7}}' }}
"""
_LINES = "application/x-ndjson"


def _line(number, people):
    who = number * 7919 % people
    name = "Patient " + "".join(chr(97 + int(digit)) for digit in f"{who:06}").title()
    appointment = {
        "name": name,
        "email": f"person{who}@example.org",
        "phone": f"+1 {(415, 212, 312, 206)[who % 4]} {200 + who // 40_000} {who // 4 % 10_000:04}",
        "record": f"MRN-{who:07}",
        "at": f"2026-{number % 12 + 1:02}-{number % 28 + 1:02}T{number % 24:02}:{number % 60:02}:00Z",
        "minutes": 15 + number % 4 * 15,
        "note": f"Visit {number}: {name} asked to move the follow-up to the morning.",
    }
    return json.dumps({"id": number, "status": "booked", "appointments": [appointment]}).encode() + b"\n"


def records(megabytes, people):
    return b"".join(_line(number, people) for number in range(megabytes * 1_000_000 // len(_line(99_999, 1))))


def _times(folder, body):
    pieces, decode = [body[at : at + PIECE_BYTES] for at in range(0, len(body), PIECE_BYTES)], msgspec.json.decode
    lines, states = body.splitlines(), iter(range(9))

    def tokenise():
        (state := folder / f"tokens-{len(body)}-{next(states)}").mkdir()
        (state / "box.toml").write_text(TABLE.format("a.example"))
        tables = read_egress(str(state / "box.toml")).protect
        guard = Protection(tables, state).guard(Scopes(tables).at(None, Origin("a.example", 443)))
        reader, tokens = TokenisedBody(tokeniser := guard.tokeniser(), _LINES.encode()), 0
        for piece in pieces:
            tokens += reader.feed(piece, piece is pieces[-1]).count(b"PATIENT_")
            guard.tokenise_effects(tokeniser)
        assert tokens == 2 * len(lines)

    def parse():
        for line in lines:
            decode(line)

    usual = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)  # As in the token worker.
    try:
        return in_turn(3, lambda: seconds(tokenise), lambda: seconds(parse))
    finally:
        gc.set_threshold(*usual)


def tokens(folder):
    body = records(100, 10_000)
    yield Result("Tokenising 100 MB of JSON Lines, against msgspec's parse", *_times(folder, body), "s", at_most=20)
    yield Result("Likewise 10 MB in which every value is new", *_times(folder, records(10, 10**6)), "s", at_most=60)
    site = Host(lambda handler: say(handler, body[: body.index(b"\n", int(handler.path[1:])) + 1], Content_Type=_LINES))
    with started(folder / "tokens", TABLE.format(site.authority)) as (stack, _, ours):
        stack.callback(site.close)
        peaks = []
        for size in (10**7, len(body) - 1):
            assert b"Patient" not in (reply := ours.fetch(site, f"/{size}")).body and reply.status == 200
            peaks.append(peak_with_workers(ours.server.process.pid))
        yield Result(
            "Peak memory of `serve` and its worker, tokenising 100 MB against 10 MB", *peaks[::-1], "MB", at_most=1.2
        )


def unprotected(folder):
    with started(folder / "with", TABLE.format("a.example")) as ours, started(folder / "without") as peer:
        links = [(proxy.tunnel(site), site) for _, site, proxy in (ours, peer)]
        small = (
            lambda to=to: 1e6 * statistics.median(seconds(lambda: transfer(*to)) for _ in range(500)) for to in links
        )
        yield Result(
            "A request to another host, with `[protect]` against without", *in_turn(10, *small), "µs", at_most=1.05
        )
        large = (lambda to=to: seconds(lambda: transfer(*to, down=200)) for to in links)
        yield Result("Likewise a 200 MB download", *in_turn(5, *large), "s", at_most=1.05)
