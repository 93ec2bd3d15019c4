"""A Python object as a bashkit file system, through the C table of its capsule `bashkit.FileSystem.v1`.

Whatever goes wrong in a call, bashkit is told that it failed.
"""

import ctypes
import errno
import itertools
import os
import stat
import struct
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_size_t, c_uint32, c_void_p
from typing import Any

from bashkit import FileSystem

from enforcer.sandbox.brokered.interpreters.messages import Status
from enforcer.sandbox.brokered.interpreters.remote import Files


class View:
    """bashkit's calls, whose `stat` follows no link. An empty write or append is how it opens a redirection."""

    def __init__(self, files: Files) -> None:
        self.files = files

    def read_file(self, path: str) -> bytes:
        return self.files.read(path)

    def write_file(self, path: str, data: bytes) -> None:
        self.files.replace(path, data)

    def append_file(self, path: str, data: bytes) -> None:
        self.files.write(path, data) if data else self.files.open(path, "a")

    def mkdir(self, path: str, recursive: bool) -> None:
        self.files.make_directories(path) if recursive else self.files.change("mkdir", path)

    def stat(self, path: str) -> Status:
        return self.files.examine(path, follow=False)[0]

    def read_link(self, path: str) -> bytes:
        status, target = self.files.examine(path, follow=False)
        if not stat.S_ISLNK(status.mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return target.encode()


class _Bytes(Structure):
    _fields_ = (("start", c_void_p), ("size", c_size_t))


class _Failure(Structure):
    _fields_ = (("kind", c_uint32), ("message", _Bytes))


_METADATA, _NAME = struct.Struct("B7xQI4xqI4xqI4x"), struct.Struct("PN")
_TYPES = {stat.S_IFREG: 0, stat.S_IFDIR: 1, stat.S_IFLNK: 2}
_KINDS = (errno.ENOENT, errno.EEXIST, errno.EACCES, errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY)
_CAPSULE = b"bashkit.FileSystem.v1"

_views: weakref.WeakValueDictionary[int, View] = weakref.WeakValueDictionary()
_lent: dict[int, object] = {}
"""What bashkit has been given and has not yet freed, by its address."""
_numbers = itertools.count(1)


def _lend(data: bytes, keeping: object = None) -> int:
    buffer = ctypes.create_string_buffer(data)
    _lent[ctypes.addressof(buffer)] = buffer, keeping
    return ctypes.addressof(buffer)


def _metadata(status: Status) -> bytes:
    time = divmod(max(0, status.modified), 10**9)
    return _METADATA.pack(_TYPES.get(stat.S_IFMT(status.mode), 3), status.size, status.mode & 0o7777, *time, *time)


def _owned(data: bytes) -> bytes:
    return _NAME.pack(_lend(data), len(data))


def _entries(listing: dict[str, Status]) -> bytes:
    names = {name: ctypes.create_string_buffer(name.encode()) for name in listing}
    rows = (
        _NAME.pack(ctypes.addressof(text), len(text) - 1) + _metadata(listing[name]) for name, text in names.items()
    )
    return _NAME.pack(_lend(b"".join(rows), names), len(names))


# In the table's order: the arguments after the path, the work, and how its result is laid out if it has one.
_CALLS: tuple[tuple[tuple[Any, ...], Callable[..., Any], Callable[[Any], bytes] | None], ...] = (
    ((), lambda view, path: view.read_file(path), _owned),
    ((_Bytes,), lambda view, path, data: view.write_file(path, data), None),
    ((_Bytes,), lambda view, path, data: view.append_file(path, data), None),
    ((c_bool,), lambda view, path, recursive: view.mkdir(path, recursive), None),
    ((c_bool,), lambda view, path, recursive: view.files.remove(path, recursive), None),
    ((), lambda view, path: view.stat(path), _metadata),
    ((), lambda view, path: view.files.listing(path), _entries),
    ((), lambda view, path: bool(view.files.mode(path, follow=False)), lambda found: bytes([found])),
    ((_Bytes,), lambda view, path, other: view.files.move(path, other.decode()), None),
    ((_Bytes,), lambda view, path, other: view.files.copy(path, other.decode()), None),
    ((_Bytes,), lambda view, target, path: view.files.change("symlink", path.decode(), target), None),
    ((), lambda view, path: view.read_link(path), _owned),
    ((c_uint32,), lambda view, path, mode: view.files.change("chmod", path, number=mode), None),
)


def _function(types: tuple[Any, ...], work: Callable[..., Any], lay_out: Callable[[Any], bytes] | None) -> Any:
    def call(instance: int, *given: Any) -> int:
        path, *rest = (ctypes.string_at(one.start, one.size) if isinstance(one, _Bytes) else one for one in given[:-1])
        try:
            result = work(_views[instance], path.decode(), *rest[: len(types)])
            if lay_out:
                ctypes.memmove(given[-2], data := lay_out(result), len(data))
            return 0
        except BaseException as error:
            number = error.errno if isinstance(error, OSError) and error.errno else errno.EACCES
            message = os.strerror(number).encode()
            given[-1][0] = _Failure(
                _KINDS.index(number) + 1 if number in _KINDS else 0, _Bytes(_lend(message), len(message))
            )
            return 1

    return CFUNCTYPE(c_uint32, c_void_p, _Bytes, *types, *[c_void_p] * bool(lay_out), POINTER(_Failure))(call)


def _free(_: int, lent: _Bytes) -> None:
    _lent.pop(lent.start, None)


_FUNCTIONS = [*itertools.starmap(_function, _CALLS), *[CFUNCTYPE(None, c_void_p, _Bytes)(_free)] * 2]
_TABLE = (c_void_p * len(_FUNCTIONS))(*(ctypes.cast(function, c_void_p) for function in _FUNCTIONS))
# bashkit may let go of a handle on a thread that cannot have Python's lock, so counting references is left undone.
_NOTHING = ctypes.cast(ctypes.CDLL(None).getpid, c_void_p).value
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def mounted(view: View) -> FileSystem:
    """It works for as long as the caller keeps `view`."""
    _views[number := next(_numbers)] = view
    handle = ctypes.create_string_buffer(
        struct.pack("IIPPPP", 1, 0, number, _NOTHING, _NOTHING, ctypes.addressof(_TABLE))
    )
    return FileSystem.from_capsule(_new_capsule(ctypes.addressof(handle), _CAPSULE, None))
