"""The operations on a file: the right that each needs of the layout, and the request that it is."""

from typing import Any

from msgspec import Struct, structs

from enforcer.sandbox.plan.layout import CHANGE, LIST, READ, WRITE

_ISSUED = "descriptor_issued"


class Operation(Struct, frozen=True):
    right: int
    action: str
    name: str
    result: str | None = "completed"
    creates: bool = False
    """Whether it gives a name to something, where there was nothing."""
    is_admitted: bool = False
    """Whether it needs no `permit`."""
    source: str | None = None
    """For the write that ends a rename, the old path."""
    inputs: dict[str, Any] = {}
    """What its request says besides the usual."""

    def unreported(self) -> "Operation":
        """The same as a precondition of another, with no outcome of its own."""
        return structs.replace(self, result=None, creates=False)

    def with_inputs(self, **inputs: Any) -> "Operation":
        return structs.replace(self, inputs=self.inputs | inputs)


Access = tuple[Operation, str]
"""With a real path."""

OPEN = Operation(READ, "fs:read", "read_content", _ISSUED)
ENUMERATE = Operation(LIST, "fs:read", "enumerate", _ISSUED)
TAKE_CONTENT = Operation(READ, "fs:read", "read_content")
TAKE_NAMES = Operation(LIST, "fs:read", "enumerate")
EXECUTE = Operation(READ, "fs:read", "exec")
OVERWRITE = Operation(WRITE, "fs:write", "write_content")
CREATE = Operation(CHANGE, "fs:write", "write_content", creates=True)
CREATE_DIR = Operation(CHANGE, "fs:write", "create_dir", creates=True)
SYMLINK = Operation(CHANGE, "fs:write", "symlink", creates=True)
SET_ATTRIBUTES = Operation(CHANGE, "fs:write", "set_permissions")
REMOVE_FILE = Operation(CHANGE, "fs:delete", "remove_file")
REMOVE_DIR = Operation(CHANGE, "fs:delete", "remove_dir")
MOVE = Operation(CHANGE, "fs:move", "rename")
