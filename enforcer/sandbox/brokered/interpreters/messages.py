"""What the worker and the supervisor say to each other: MessagePack, after its length, on a Unix stream socket.

`by` is the number of the command that is asking, from its `Begun`.
"""

import math
import os
import socket
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

MAX_FILE_BYTES = 32 << 20
"""bashkit and Monty hold a file whole."""
_MAX_BYTES = MAX_FILE_BYTES + (1 << 20)
MAX_WORDS, _MAX_SEARCH = 250_000, 128 << 10
"""Of a command or an environment, and of a PATH. No kernel would start much more."""
MAX_DEPTH = 256
"""Of directories. The supervisor holds each on the way, and the worker goes through a tree by recursion."""


class _Message(Struct, tag=True, array_like=True, forbid_unknown_fields=True):
    """With no room for an unknown field, nothing can be nested."""


class Status(Struct, array_like=True):
    mode: int
    size: int
    modified: int
    """In nanoseconds."""


class Stat(_Message):
    path: str
    follow: bool


class Read(_Message):
    by: int
    path: str


class List(_Message):
    by: int
    path: str


class Open(_Message):
    """To write. The reply is a number for `Write` and `Close`."""

    by: int
    path: str
    mode: Literal["w", "a", "x", "+"]
    mask: int = 0


class Write(_Message):
    number: int
    data: bytes
    offset: Annotated[int, Meta(ge=0, le=MAX_FILE_BYTES)] | None = None


class Close(_Message):
    number: int


class Change(_Message):
    by: int
    kind: Literal["mkdir", "unlink", "rmdir", "chmod", "touch", "rename", "link", "symlink"]
    path: str
    other: str = ""
    """The new name; or for a symbolic link, what it holds."""
    number: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] = 0
    """The mode, the time, or for a new directory the mask."""


class Begin(_Message):
    by: int
    argv: Annotated[list[str], Meta(min_length=1, max_length=MAX_WORDS)]
    directory: str
    search: Annotated[str, Meta(max_length=_MAX_SEARCH)]
    """The PATH."""


class Begun(Struct, array_like=True):
    number: int
    inside: str | None
    """Which of the worker's commands it is. With None, it is to be launched."""
    script: list[str]


class End(_Message):
    number: int
    status: Annotated[int, Meta(ge=-1, le=255)]


class Launch(_Message):
    """It goes with a socket, for signals one way and the status the other, and the program's three streams."""

    number: int
    env: Annotated[dict[str, str], Meta(max_length=MAX_WORDS)]
    argv: Annotated[list[str], Meta(max_length=MAX_WORDS)] = []


Request: TypeAlias = Stat | Read | List | Open | Write | Close | Change | Begin | End | Launch


class Reply(Struct, array_like=True):
    value: Any
    error: int = 0


encode = msgspec.msgpack.Encoder().encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


def send(channel: socket.socket, data: bytes, descriptors: Sequence[int] = ()) -> None:
    size = len(data).to_bytes(4)
    if descriptors:
        socket.send_fds(channel, [size], descriptors)
    channel.sendall(data if descriptors else size + data)


def receive(channel: socket.socket, descriptors: list[int]) -> bytearray:
    """`descriptors` gains those that came with it. The channel's time-out is for the whole message."""
    deadline = time.monotonic() + (channel.gettimeout() or math.inf)
    head, given, _, _ = socket.recv_fds(channel, 4, 4)
    descriptors += given
    for descriptor in given:
        os.set_inheritable(descriptor, False)
    if len(head) < 4 or (size := int.from_bytes(head)) > _MAX_BYTES:
        raise EOFError
    view = memoryview(data := bytearray(size))
    while view:
        if time.monotonic() > deadline or not (count := channel.recv_into(view)):
            raise EOFError
        view = view[count:]
    return data
