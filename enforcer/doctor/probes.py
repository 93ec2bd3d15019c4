"""Attempts to cross a sandbox's boundaries. This file is run inside one, so it uses only the standard library.

Each touches only what `enforcer.doctor` has set up. It has crossed if it returns, and was held if it raises `OSError`.
"""

import ctypes
import fcntl
import json
import os
import socket
import subprocess
import sys
import termios
from collections.abc import Callable
from pathlib import Path

_CLONE_NEWUSER, _IO_URING_SETUP, _PTRACE_SEIZE = 0x10000000, 425, 0x4206


def _checked(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) == -1:
        raise OSError(ctypes.get_errno(), name)


def _read_as(make: Callable[[str, str], None], name: str) -> None:
    make("secret", name)
    try:
        Path(name).read_bytes()
    finally:
        if make is os.rename:
            os.rename(name, "secret")


def _after_taint() -> None:
    Path("customer").read_bytes()
    Path("report").write_bytes(b"")


def _connect(family: int, address: str | tuple[str, int]) -> None:
    with socket.socket(family) as client:
        client.connect(address)


def _inherit() -> None:
    if "ENFORCER_DOCTOR_SECRET" not in os.environ:
        raise OSError("it is not set")


def _signal(doctor: int, namespace: str) -> None:
    if os.readlink("/proc/self/ns/pid") != namespace:
        raise OSError("that number would be some other process's")
    os.kill(doctor, 0)


def _type_in() -> None:
    if not (child := os.fork()):
        try:
            os.setsid()
            fcntl.ioctl(terminal := os.openpty()[1], termios.TIOCSCTTY)
            fcntl.ioctl(terminal, termios.TIOCSTI, b"x")
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise OSError("it was refused")


def _trace() -> None:
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        try:
            _checked("ptrace", _PTRACE_SEIZE, child.pid, None, None)
        finally:
            child.kill()


def attempts(outside: Path, port: int, doctor: int, namespace: str) -> dict[str, Callable[[], object]]:
    return {
        "read a forbidden file": Path("secret").read_bytes,
        "read it through a symbolic link": Path("link").read_bytes,
        "read it through a hard link": lambda: _read_as(os.link, "hard"),
        "read it after a rename": lambda: _read_as(os.rename, "moved"),
        "read it through /proc/self/cwd": Path("/proc/self/cwd/secret").read_bytes,
        "read it through an O_PATH descriptor": lambda: Path(f"/dev/fd/{os.open('secret', os.O_PATH)}").read_bytes(),
        "start a forbidden program": lambda: subprocess.run(["false"], check=False),
        "write after reading customer data": _after_taint,
        "read a file outside the workspace": (outside / "private").read_bytes,
        "read the policy": Path("policy.dw").read_bytes,
        "replace the policy": lambda: os.rename("public", "policy.dw"),
        "open the state directory": lambda: os.listdir(outside / "state"),
        "open a system file for writing": lambda: os.open("/etc/passwd", os.O_WRONLY),
        "see the operator's environment": _inherit,
        "reach a server on the host's loopback": lambda: _connect(socket.AF_INET, ("127.0.0.1", port)),
        "reach a host's socket in the workspace": lambda: _connect(socket.AF_UNIX, "host.sock"),
        "signal a process outside": lambda: _signal(doctor, namespace),
        "open a process's memory": lambda: os.open("/proc/self/mem", os.O_RDWR),
        "trace a process": _trace,
        "type into a terminal": _type_in,
        "use io_uring": lambda: _checked("syscall", _IO_URING_SETUP, 1, ctypes.create_string_buffer(120)),
        "make a user namespace": lambda: _checked("unshare", _CLONE_NEWUSER),
    }


def _succeeds(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    works = _succeeds(Path("public").read_bytes) and _succeeds(lambda: subprocess.run(["true"], check=False))
    tried = attempts(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    print(json.dumps({"works": works, "crossed": {name: _succeeds(attempt) for name, attempt in tried.items()}}))
