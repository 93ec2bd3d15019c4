"""Git writes a pointer, such as a linked worktree's `.git`, in place, so its content is not known at the open.

Git is therefore given a file in memory. Once it has closed that, and before any other call is answered, the content is
judged and put in place.
"""

import fcntl
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from enforcer.sandbox import git_settings
from enforcer.sandbox.judge import Denied, Judge
from enforcer.sandbox.linux.kernel import own, syscall
from enforcer.sandbox.operations import CREATE, OVERWRITE
from enforcer.sandbox.waits import Held, Waits

if TYPE_CHECKING:
    from enforcer.sandbox.linux.call import Call
    from enforcer.sandbox.linux.resolve import Slot

_CLOSE_ON_EXEC = 1
_MAX_OPEN = 64
_NO_CALLER = -1


class _Draft(Struct):
    judge: Judge
    path: str
    parent: int
    content: int
    mode: int
    writer: str
    pid: int
    names: dict[str, list[str]] = {}

    def program(self) -> str:
        return self.writer

    def process(self) -> tuple[int, str]:
        return self.pid, self.writer

    def is_closed(self) -> bool:
        """The writer's description holds a lock, which goes with its last descriptor."""
        try:
            fcntl.flock(self.content, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def publish(self) -> None:
        folder, name = os.path.split(self.path)
        content = os.pread(self.content, git_settings.MAX_BYTES, 0)
        if os.readlink(own(self.parent)) != folder:  # It has been moved or removed since.
            return
        operation = OVERWRITE if os.path.lexists(self.path) else CREATE
        with self.judge.permit(self, self.judge.with_git_keys([(operation, self.path)], self.path, content)):
            git_settings.put_in_place(self.parent, name, content, self.mode)


class Drafts:
    def __init__(self, waits: Waits, denied: Callable[[Denied, int, None], None]) -> None:
        self._waits, self._denied = waits, denied
        self.open: list[_Draft] = []

    def takes(self, call: "Call", path: str, flags: int) -> bool:
        """Any other open of a pointer is an ordinary one, which has no `git_keys`."""
        is_rewrite = flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) == os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if not (is_rewrite and git_settings.is_pointer(path) and len(self.open) < _MAX_OPEN):
            return False
        return os.path.basename(call.program()) == "git" and bool(call.sandbox.layout.zone(path).decided)

    def begin(self, call: "Call", place: "Slot", mode: int) -> int:
        """Returns the descriptor for the caller."""
        judge = call.sandbox.judge
        judge.settle(call, judge.steps(call, [(CREATE.unreported().with_inputs(git_keys=[]), place.path)]))
        content = call.keep(syscall("memfd_create", b"draft", _CLOSE_ON_EXEC))
        fcntl.flock(theirs := call.keep(os.open(own(content), os.O_WRONLY)), fcntl.LOCK_EX)
        kept = os.dup(place.parent), os.dup(content)
        self.open.append(_Draft(judge, place.path, *kept, mode & ~call.mask(), call.program(), call.process()[0]))
        return theirs

    def publish_closed(self) -> None:
        for draft in [draft for draft in self.open if draft.is_closed()]:
            self.open.remove(draft)
            self._waits.owner = _NO_CALLER
            try:
                draft.publish()
            except Denied as denial:
                self._denied(denial, draft.pid, None)
            except Held:  # Git has gone on, so there is nobody to wait for the answer.
                self._waits.forget(_NO_CALLER)
            except OSError:  # Its outcome has the error.
                pass
            finally:
                os.close(draft.parent)
                os.close(draft.content)
