"""The supervisor makes a call as the kernel would have, and no size or signal upsets it."""

import json
import os
import re
import subprocess
from pathlib import Path

from tests.helpers.admin import awaited
from tests.helpers.box import PERMIT_ALL, PYTHON, SLOWNESS, forbid
from tests.helpers.support import ENFORCER


def test_corners_of_the_manuals_are_as_outside(box):
    script = box.write("corners.py", Path(__file__).with_name("corners.py").read_text())
    (box.base / "native").mkdir()
    few_descriptors, command = ["prlimit", "--nofile=64:"], [PYTHON, script, str(int(15 * SLOWNESS))]
    native = box.outside(*few_descriptors, *command, cwd=box.base / "native").stdout
    assert set(re.findall("ended with (.*)", native)) == {"0"}
    inside = box.outside(*few_descriptors, ENFORCER, "run", *box.flags, "--", *command).stdout
    assert inside.splitlines() == native.splitlines()
    assert box.denials() == []


def test_proc_shows_the_sandboxs_own_namespaces(box):
    """The operator is given namespaces too, so that the machine's are left alone."""
    listing = "cat /proc/sysvipc/shm /proc/sys/net/core/somaxconn"
    inside = f"{ENFORCER} run {' '.join(box.flags)} -- sh -c 'ipcmk -M 1234567; {listing}'"
    script = f"ipcmk -M 7654321; echo 56789 > /proc/sys/net/core/somaxconn; {listing}; echo inside; {inside}"
    out, within = (part.split() for part in box.outside("unshare", "-rin", "sh", "-ec", script).stdout.split("inside"))
    assert {"7654321", "56789"} <= {*out}
    assert {"7654321", "56789", "1234567"} & {*within} == {"1234567"}


def test_what_is_beyond_the_supervisor_gets_an_error_that_says_so(box):
    code = """
        import ctypes, errno, os
        libc = ctypes.CDLL(None, use_errno=True)
        def show(result):
            print(result, errno.errorcode[ctypes.get_errno()])
        show(libc.execveat(-100, b"/bin/true", (ctypes.c_char_p * 2)(b"true"), None, 0x10000))  # AT_EXECVE_CHECK
        show(libc.unshare(0x10000000 | 0x400)), show(libc.unshare(0x80))
        show(libc.rename(b"d", b"e"))
        for _ in range(16):
            os.mkdir("x" * 255), os.chdir("x" * 255)
        show(libc.open(b".", 0))
    """
    box.outside("mkdir", "-p", "d/" * 1100)
    try:
        assert box.python(code).stdout.split()[1::2] == ["EINVAL", "EPERM", "EPERM", "EXDEV", "ENAMETOOLONG"]
    finally:
        subprocess.run(["rm", "-rf", *os.listdir(box.workspace)], cwd=box.workspace, check=True)
    assert box.rows("SELECT program FROM commands") == []


def test_held_hooks_hold_up_no_other(box):
    box.policy(PERMIT_ALL + "@ask " + forbid("person", "tool:call", 'context.input.tool == "held"'))
    held, free = (
        json.dumps({"hook_event_name": "PreToolUse", "tool_name": name, "tool_use_id": "%s", "session_id": "s"})
        for name in ("held", "free")
    )
    script = rf"""for n in {{1..70}}; do
        exec {{own}}<>/dev/tcp/127.0.0.1/43181; printf 'hook codex\0\0\0{held}\n' $n >&$own
    done; read; echo '{free}' | bash /run/enforcer/hook codex"""
    agent = box.start("bash", "-c", script, stdin=subprocess.PIPE)
    awaited(box.state, 70)
    assert agent.communicate("\n", timeout=60 * SLOWNESS)[0] == "{}\n"
