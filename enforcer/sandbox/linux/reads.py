"""The commonest call by far: an open, only to read, of a file or a folder whose path has no link in it.

`opens` would answer it in the same way, but takes twice as long to rule out all that it is not. With no link on the
way, the text of a path settles its real path and its zone, so those are remembered.
"""

import errno
import os
import stat

from enforcer.sandbox.linux.call import SystemCall
from enforcer.sandbox.linux.kernel import WITHOUT_LINKS, own_descriptors, pin
from enforcer.sandbox.operations import ENUMERATE, OPEN
from enforcer.sandbox.plan import places
from enforcer.sandbox.plan.layout import Zone
from ingest.paths import is_public

_LARGE_FILE = 0o100000 if os.uname().machine == "x86_64" else 0o400000
_NOT_PLAIN = ~(os.O_CLOEXEC | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_DIRECTORY | _LARGE_FILE)
_ORDINARY = frozenset(("", "system", "installation", "scratch"))
"""The kinds of place whose files need no special care."""
_MAX_REMEMBERED, _MAX_REMEMBERED_LENGTH = 20_000, 300
_MISSING = -errno.ENOENT


def _ordinary_place(call: SystemCall, path: bytes, pinned: int) -> tuple[str, Zone] | None:
    real, known = os.readlink(str(pinned), dir_fd=own_descriptors()), call.sandbox.places
    zone = call.sandbox.layout.zone(real)
    if zone.base not in _ORDINARY or real.startswith(places.OWN) or real.endswith(" (deleted)"):
        return None
    # The two differ if it has just been moved from outside, or if the file system ignores case.
    if len(path) <= _MAX_REMEMBERED_LENGTH and os.path.normpath(os.fsdecode(path)) == real:
        if len(known) >= _MAX_REMEMBERED:
            known.clear()
        known[path] = real, zone
    return real, zone


def open_plainly(call: SystemCall, path: bytes, flags: int) -> bool:
    """Returns False, with nothing done, if the call is of any other kind."""
    if flags & _NOT_PLAIN:
        return False
    sandbox = call.sandbox
    pinned = pin(sandbox.namespaces.root, path, WITHOUT_LINKS)
    if pinned < 0:
        if pinned == _MISSING:
            call.fail(errno.ENOENT)
        return pinned == _MISSING
    opened = -1
    try:
        if not (place := sandbox.places.get(path) or _ordinary_place(call, path, pinned)):
            return False
        (real, zone), status = place, os.fstat(pinned)
        if stat.S_ISREG(status.st_mode) and not flags & os.O_DIRECTORY:
            operation = OPEN
        elif stat.S_ISDIR(status.st_mode):
            operation = ENUMERATE
        else:
            return False
        is_free = zone.free & operation.right
        if not (is_free or zone.decided & operation.right) or (zone.base == "system" and not is_public(real, status)):
            return False
        opened = os.open(str(pinned), flags & ~os.O_NOFOLLOW | os.O_NOCTTY, dir_fd=own_descriptors())
        if not is_free:
            sandbox.judge.settle_read(call, operation, real)
        call.give(opened, flags)
        return True
    finally:
        os.close(pinned)
        if opened >= 0:
            os.close(opened)
