"""Clocks that step, reloads in a burst, clients that stall or vanish, and many runs at once."""

import json
import os
import random
import resource
import select
import signal
import socket
import struct
from urllib.parse import urlsplit

import psutil
import pytest

from tests.helpers.admin import waiting
from tests.helpers.box import PERMIT_ALL, forbid
from tests.helpers.load import HTTP, POLICY, ROUNDS, SEED, Load, audit, connected, line_for
from tests.helpers.support import eventually, post

pytestmark = pytest.mark.fresh

_CLOCK = """
import mmap, struct, time
with open({!r}, "r+b") as file:
    step, real = mmap.mmap(file.fileno(), 8), time.time_ns
time.time_ns = lambda: real() + struct.unpack("q", step[:])[0] * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


def test_stamps_only_rise_and_budgets_hold_while_the_clock_steps(serve, write, tmp_path):
    chance, step = random.Random(SEED), write("step", bytes(8))
    write("sitecustomize.py", _CLOCK.format(str(step)))
    stepped = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}}

    def set_clock(seconds):
        with open(step, "r+b") as file:
            file.write(struct.pack("q", seconds))

    server = serve(POLICY, **stepped)
    with Load(server.state) as load:
        for seconds in (0, -3600, 0, 3600, *(chance.randrange(-5000, 5000) + 50 * n for n in range(4 * ROUNDS))):
            set_clock(seconds)
            load.goes_on(40)
        set_clock(-86_400)
        eventually(lambda: "the clock is 1d" in server.said)
        server.kill()
        server = serve(POLICY, **stepped)
        load.goes_on()
    verdicts = [server.client().decide("http:request", post(path=f"/new{n}")).verdict for n in range(4)]
    set_clock(86_400)
    assert verdicts == ["allow"] * 3 + ["deny"] and server.client().decide("http:request", post(path="/later"))
    load.audit()


def test_a_reload_ends_however_many_are_asking_and_overspends_nothing(serve):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 1024), hard))
    server, poll, wanted, sent = serve(POLICY), select.poll(), 1, 0
    links = {link.fileno(): link for link in (connected(server.state) for _ in range(800))}
    heard, lines = dict.fromkeys(links, b""), [line_for(f"/{n}", n % 7) for n in range(100)]
    for number, link in links.items():
        poll.register(number, select.POLLIN)
        link.sendall(lines[0] * 12)
    while (loaded := server.said.count("is in force")) < 2 + ROUNDS // 8:
        if loaded == wanted:
            server.policy.write_text(POLICY + forbid(f"new{(wanted := wanted + 1)}", "fs:delete"))
            server.process.send_signal(signal.SIGHUP)
        for number, _ in poll.poll(60_000):
            heard[number] += (data := links[number].recv(65536))
            links[number].sendall(lines[sent // 500 % 100] * data.count(b"\n"))
            sent += data.count(b"\n")
        assert sent < 100_000 * wanted, "the reload never caught up"
    server.kill()
    for link in links.values():
        link.close()
    replies = (json.loads(line) for data in heard.values() for line in data.split(b"\n")[:-1])
    audit(server.state, [(reply["request_id"], reply["verdict"]) for reply in replies])


def test_clients_that_stall_or_vanish_hold_up_nobody_and_leave_nothing_behind(serve):
    server = serve(POLICY + "@ask " + forbid("ask", "http:request", "context.input.port == 99"), *HTTP)
    chance, process, token = (
        random.Random(SEED),
        psutil.Process(server.process.pid),
        (server.state / "token").read_text(),
    )
    body = json.dumps(json.loads(held := line_for("/held", 99))["decide"])
    http = (
        f"POST /v1/decide HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    said = {
        "serve.sock": (held, held * 3, line_for("/a") * 1500, b'{"type":"Attach"', b"hook codex\0/\0/bin\0{"),
        "desk.sock": (b'{"order": "status"}\n',),
        "handover.sock": (b"",),
        None: ((http + body).encode(), b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n" * 100),
    }

    def sockets():
        return len(process.net_connections("all"))

    with Load(server.state, 1) as load:
        load.goes_on(1)
        before = sockets()
        for _ in range(1 + ROUNDS // 4):
            links = []
            for name, texts in said.items():
                for text in (part for one in texts for part in (one, one[: chance.randrange(len(one) + 1)])):
                    address = "127.0.0.1", urlsplit(server.url).port
                    links.append(link := connected(server.state, name) if name else socket.create_connection(address))
                    link.setblocking(False)
                    link.send(text)
            eventually(lambda: len(waiting(server.state)) >= 3)
            load.goes_on()
            for link in links:
                if chance.random() < 0.5:
                    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                link.close()
            eventually(lambda: not waiting(server.state) and sockets() <= before)
    assert not load.unanswered and "internal error" not in server.said
    load.audit()


def test_eight_runs_share_one_budget(box):
    tries = 5 * ROUNDS
    counted = 'count_within(1h, Box::Action::"fs:read"::request{input.path like "*/ration", verdict: "allow"}) >= 11'
    box.policy(PERMIT_ALL + forbid("budget", "fs:read", 'context.input.path like "*/ration"', counted))
    box.write("ration", "got\n")
    runs = [box.start("bash", "-c", f"for n in {{1..{tries}}}; do cat ration; done; true") for _ in range(8)]
    said = [process.communicate(timeout=120 + 10 * ROUNDS) for process in runs]
    assert [process.returncode for process in runs] == [0] * 8, said
    assert sum(out.count("got") for out, _ in said) == 11
    query = """SELECT count(*), count(*) FILTER (verdict = 'allow'), count(DISTINCT session) FROM decisions
        WHERE action = 'fs:read' AND target LIKE '%/ration'"""
    assert box.rows(query) == [(8 * tries, 11, 8)]
    audit(box.state)
