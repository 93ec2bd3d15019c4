"""Landlock, the floor: what a process could still do by itself if a call slipped past the supervisor."""

import os
import stat
import struct
from collections.abc import Iterable

from enforcer.sandbox.linux.kernel import syscall

EXECUTE = 1 << 0 | 1 << 2
"""The kernel will not start a program that it may not also read. So an open must never be left to the caller."""
MAKE_SOCKET = 1 << 9

_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}
_RIGHTS_SINCE = 16
_SCOPES_SINCE_VERSION = 6
_OWN_SIGNALS_ONLY = 1 << 1


def version() -> int:
    try:
        return syscall("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0


def restrict(rights: int, beneath: Iterable[int]) -> None:
    """From now on this process has no right on any file, but `rights` at and below these descriptors."""
    found = version()
    handled = (1 << _RIGHTS_BY_VERSION.get(found, _RIGHTS_SINCE)) - 1
    attributes = struct.pack("QQQ", handled, 0, _OWN_SIGNALS_ONLY if found >= _SCOPES_SINCE_VERSION else 0)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    for descriptor in beneath:
        if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFDIR, stat.S_IFREG):
            syscall("landlock_add_rule", ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
