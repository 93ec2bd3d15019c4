"""What a worker and an alias send is bounded, and whatever is malformed is refused."""

import errno
import socket
import threading
from contextlib import suppress

import pytest

from enforcer.sandbox.brokered.conversation import Conversation
from enforcer.sandbox.brokered.files import Files
from enforcer.sandbox.brokered.interpreters import messages as m
from enforcer.sandbox.plan.layout import Layout
from tests.helpers.box import PYTHON


@pytest.fixture
def worker():
    """Its end of a conversation in which no command has been allowed."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, Conversation(theirs, Files(None, Layout([]), None), None, None, None, None, None)


REFUSED = {
    errno.EBADF: [m.Read(1, "/etc/passwd"), m.Write(1, b"x"), m.End(1, 0), m.Launch(1, {}), m.Close(0)],
    errno.EINVAL: [
        *(
            [],
            ["Other"],
            m.Read("1", "/"),
            m.Begin(0, [], "/", ""),
            m.End(1, 256),
            m.Change(1, "touch", "/", "", 1 << 63),
        ),
        b"\x93" + m.encode(m.Close(1))[1:] + b"\x91" * 1_000_000 + b"\xc0",  # A field too many, nested deeply.
    ],
    errno.E2BIG: [m.Begin(0, [""] * 250_001, "/", ""), m.Begin(0, ["a"], "/", ":" * 200_000)],
}


@pytest.mark.parametrize("error", REFUSED, ids=errno.errorcode.get)
def test_a_request_that_is_not_allowed_or_not_well_formed_is_refused(worker, error):
    channel, conversation = worker
    for request in REFUSED[error]:
        data = request if isinstance(request, bytes) else m.encode(request)
        threading.Thread(target=m.send, args=(channel, data)).start()
        assert conversation.answer(False) and m.decode_reply(m.receive(channel, [])) == m.Reply(None, error)


@pytest.mark.parametrize(
    "sent", [b"\0\0\0\1\xc1", b"\0\0\0\0", b"\xff" * 4, b"\0\0", b"\0\0\0\x09\x93\xa4Stat\xa1\xff\xc2"]
)
def test_a_worker_that_sends_no_message_is_hung_up_on(worker, sent):
    worker[0].sendall(sent)
    assert not worker[1].answer(False)


def test_so_is_one_that_sends_a_byte_at_a_time(worker):
    (channel, conversation), over, sent = worker, threading.Event(), []
    conversation.channel.settimeout(0.1)
    channel.sendall((1000).to_bytes(4))

    def drip():
        with suppress(OSError):
            while len(sent) < 1000 and not over.wait(0.02):
                sent.append(channel.send(b"\0"))

    threading.Thread(target=drip).start()
    assert not conversation.answer(False) and len(sent) < 1000
    over.set()


CALLER = r"""
import os, socket, subprocess
for data, streams in [(b"/\0" b"1\0bash", 2), (b"", 3), (b"/\0x\0bash", 3), (b"/\0" b"0", 3), (b"/\0" b"9\0bash", 3)]:
    with socket.socket(socket.AF_UNIX) as worker:
        worker.connect(os.path.dirname(os.environ["SHELL"]) + "/.socket")
        socket.send_fds(worker, [len(data).to_bytes(4) + data], range(streams))
        print(worker.recv(2), flush=True)
for line in ["env =x git version", "ln -s $(seq -s/ 2000) a", "PATH=$(seq -s: 50000) /usr/bin/git",
             "touch " + "d/" * 300, "mkdir -p $(seq -s/ 1000)"]:
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    print(done.returncode, done.stderr.rpartition(": ")[2].strip())
"""


def test_bad_calls_and_those_beyond_the_limits_fail_with_a_reason(brokered):
    brokered.outside("mkdir", "-p", "d/" * 300)
    done = brokered.run(PYTHON, "-c", CALLER)
    assert done.stdout.splitlines() == [
        *["b''"] * 5,
        "126 illegal environment variable name",
        "1 File name too long",
        "126 Argument list too long",
        "1 File name too long",
        "1 File name too long",
    ]
    assert "Traceback" not in done.stderr
    assert brokered.rows("SELECT status FROM commands WHERE program = 'git'") == [(126,)]
