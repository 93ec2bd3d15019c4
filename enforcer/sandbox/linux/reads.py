"""The commonest call by far: an open, only to read, of a file or a folder whose path has no link in it.

`opens` would answer it in the same way, but takes twice as long to rule out all that it is not.
"""

import errno
import os
import stat

from enforcer.sandbox.linux.call import SystemCall
from enforcer.sandbox.linux.kernel import WITHOUT_LINKS, own_descriptors, pin
from enforcer.sandbox.operations import ENUMERATE, OPEN
from enforcer.sandbox.plan import places
from ingest.paths import is_public

_LARGE_FILE = 0o100000 if os.uname().machine == "x86_64" else 0o400000
_HARMLESS = os.O_CLOEXEC | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_DIRECTORY | _LARGE_FILE
_ORDINARY = frozenset(("", "system", "installation", "scratch"))
"""The kinds of place whose files need no special care."""


def open_plainly(call: SystemCall, path: bytes, flags: int) -> bool:
    """Returns False, with nothing done, if the call is of any other kind."""
    if flags & ~_HARMLESS:
        return False
    sandbox = call.sandbox
    pinned = pin(sandbox.namespaces.root, path, WITHOUT_LINKS)
    if pinned == -errno.ENOENT:
        call.fail(errno.ENOENT)
        return True
    if pinned < 0:
        return False
    entry, folder = str(call.keep(pinned)), own_descriptors()
    real, status = os.readlink(entry, dir_fd=folder), os.fstat(pinned)
    zone, kind = sandbox.layout.zone(real), stat.S_IFMT(status.st_mode)
    if kind == stat.S_IFREG and not flags & os.O_DIRECTORY:
        operation = OPEN
    elif kind == stat.S_IFDIR:
        operation = ENUMERATE
    else:
        return False
    if (
        zone.base not in _ORDINARY
        or not (zone.free | zone.decided) & operation.right
        or real.endswith(" (deleted)")
        or real.startswith(places.OWN)
        or (zone.base == "system" and not is_public(real, status))
    ):
        return False
    opened = call.keep(os.open(entry, flags & ~os.O_NOFOLLOW | os.O_NOCTTY, dir_fd=folder))
    if not zone.free & operation.right:
        sandbox.judge.settle_read(call, operation, real)
    call.give(opened, flags)
    return True
