"""Run by root as `as_nobody.py PATHS COMMAND...`, this becomes COMMAND, with no privileges.

PATHS, joined by colons, may lie in directories that only root can enter, such as a Python under /root. In a mount
namespace of its own, each such directory is replaced by one that holds just those paths.
"""

import ctypes
import os
import sys

NOBODY = 65534
PR_SET_DUMPABLE = 4
libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def closed_ancestor(path):
    parts = path.split("/")
    folders = ("/".join(parts[:end]) for end in range(2, len(parts)))
    return next((folder for folder in folders if not os.stat(folder).st_mode & 1), None)


def become_nobody(paths):
    checked(libc.unshare(0x20000))
    checked(libc.mount(None, b"/", None, 0x4000 | 0x40000, None))
    hidden = {path: closed_ancestor(path) for path in sorted(paths)}
    held = {path: os.open(path, os.O_PATH) for path, folder in hidden.items() if folder}
    os.umask(0o022)
    for folder in set(filter(None, hidden.values())):
        checked(libc.mount(b"tmpfs", folder.encode(), b"tmpfs", 0, b"mode=755"))
    for path, descriptor in held.items():
        os.makedirs(path, exist_ok=True)
        checked(libc.mount(b"/proc/self/fd/%d" % descriptor, path.encode(), None, 0x1000 | 0x4000, None))
        os.close(descriptor)
    os.chdir(os.environ["PWD"])
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    checked(libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0))  # As it would be after `exec`.


if __name__ == "__main__":
    become_nobody(sys.argv[1].split(":"))
    os.execv(sys.argv[2], sys.argv[2:])
