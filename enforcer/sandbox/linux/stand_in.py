"""The process that called `execve` on a tool, while the tool runs in a sandbox of its own.

Its parent is waiting for it, so it must live as long as the tool, pass signals on, and end with the tool's status. It
is stopped before its first instruction, so a few are put in that place: first to sleep, and in the end to exit.
"""

import ctypes
import os
import struct
from contextlib import suppress

from enforcer.sandbox.linux.kernel import syscall
from enforcer.sandbox.linux.machine import HERE

_POKE_TEXT, _SIGNAL_INFO, _INTERRUPT, _SYSCALL_INFO = 4, 0x4202, 0x4207, 0x420E
FROM_TERMINAL = 0x80
"""The `si_code` of a signal that the kernel sent, as it does to a whole process group."""


class StandIn:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.tool: int | None = None
        self._status: int | None = None
        info = ctypes.create_string_buffer(24)
        syscall("ptrace", _SYSCALL_INFO, pid, len(info), info)
        (self._entry,) = struct.unpack_from("Q", info, 8)
        self._write(HERE.waiting)

    def _write(self, code: bytes) -> None:
        for index, (word,) in enumerate(struct.iter_unpack("q", code + bytes(-len(code) % 8))):
            syscall("ptrace", _POKE_TEXT, self.pid, self._entry + 8 * index, word)

    def finish(self, status: int) -> None:
        self.tool, self._status = None, status
        with suppress(ProcessLookupError):
            syscall("ptrace", _INTERRUPT, self.pid, 0, 0)
            self.attend(0)  # In case it is stopped already.

    def attend(self, number: int) -> None:
        """It has stopped, with this signal if any."""
        if self._status is not None:  # Wherever it is in its loop, it slides on to the exit.
            self._write(HERE.nothing * (len(HERE.waiting) // len(HERE.nothing)) + HERE.exiting(self._status))
        elif number and self.tool:
            syscall("ptrace", _SIGNAL_INFO, self.pid, 0, info := ctypes.create_string_buffer(128))
            if struct.unpack_from("i", info, 8)[0] != FROM_TERMINAL or os.getpgid(self.tool) != os.getpgid(self.pid):
                os.kill(self.tool, number)
