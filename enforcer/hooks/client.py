"""The hook itself: `python -IS client.py HARNESS STATE WORKSPACE`. Unless `serve` answers `allow`, it exits with 2.

It starts for every tool call, so it imports only modules that are built in, and nothing of enforcer's.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys
import time

SECONDS = 20
"""Of silence. While a call waits, `serve` sends a space each second."""
PULSE_SECONDS = 5
"""A `serve` that has touched its socket's file this recently is only busy."""
LONGEST = 3600
"""`serve` then gives a held call up. The harness's own limit, at which it would let the call run, is set above this."""
INSIDE, INSIDE_PORT = "/run/enforcer/hook", 43181
_NO_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)


def _is_busy(state: str) -> bool:
    try:
        return abs(time.time() - posix.stat(f"{state}/serve.sock").st_mtime) < PULSE_SECONDS
    except OSError:
        return False


def _connect(state: str) -> _socket.socket:
    if (port := posix.environ.get(b"ENFORCER_INSIDE")) or posix.access(INSIDE, posix.F_OK):
        connection = _socket.socket(_socket.AF_INET)
        connection.connect(("127.0.0.1", int(port or INSIDE_PORT)))
    else:
        connection = _socket.socket(_socket.AF_UNIX)
        posix.chdir(state)  # An address is short, and a state directory's path need not be.
        connection.connect("serve.sock")
    return connection


def _ask(harness: str, state: str, workspace: str) -> bytes:
    def time_out(*_: object) -> None:
        if time.monotonic() + SECONDS > deadline or not _is_busy(place):
            raise TimeoutError(f"there was no answer within {SECONDS} seconds")
        _signal.alarm(SECONDS)

    deadline, place = time.monotonic() + LONGEST, state if state.startswith("/") else "."
    _signal.signal(_signal.SIGALRM, time_out)
    _signal.alarm(SECONDS)
    payload = b"".join(iter(lambda: posix.read(0, 1 << 20), b""))
    names = [text.encode(errors="surrogateescape") for text in (harness, workspace)]
    connection, reply = _connect(state), b""
    connection.sendall(
        b"hook %b\n" % b"\0".join([*names, posix.environ.get(b"PATH", b""), payload]).replace(b"\n", b"\r")
    )
    while not reply.endswith(b"\n"):
        if not (chunk := connection.recv(65536)):
            raise ConnectionError("it closed the connection")
        reply = (reply + chunk).lstrip(b" ")
        _signal.alarm(SECONDS)
    return reply


def main(harness: str, state: str, workspace: str) -> int:
    try:
        reply = _ask(harness, state, workspace)
    except BaseException as error:
        problem = f"denied because there is no verdict: cannot ask `enforcer serve` in {state}: {error}\n"
        reply = problem.encode(errors="replace")
    if reply == b"allow\n":
        posix.write(1, b"{}\n")  # An "allow" would also skip the user's own prompt.
        return 0
    reason = reply.removeprefix(b"deny ")
    posix.write(2, reason)
    # Given only that, Claude Code would tell the model our whole command line before it.
    text = reason.rstrip(b"\n").replace(b"\\", b"\\\\").replace(b'"', b'\\"').translate(_NO_CONTROLS)
    posix.write(1, b'{"decision": "block", "reason": "%b"}\n' % text)
    return 2


if __name__ == "__main__":
    try:
        posix._exit(main(*sys.argv[1:]))
    finally:
        posix._exit(2)
