"""Monty's system calls, as the supervisor's file operations. As under kernel mediation, an open is one request."""

import os
import stat
from pathlib import PurePosixPath
from typing import Any

from pydantic_monty import AbstractOS, MontyFileHandle, StatResult

from enforcer.sandbox.brokered.interpreters.call import Invocation

File = PurePosixPath | MontyFileHandle


def _name(file: File) -> str:
    return file.path if isinstance(file, MontyFileHandle) else str(file)


class System(AbstractOS):
    def __init__(self, call: Invocation) -> None:
        self._call, self._files = call, call.files
        self._opened: dict[str, bytes] = {}
        """The content of each file that has been opened to read, until Monty takes it."""

    def path_exists(self, path: PurePosixPath) -> bool:
        return bool(self._files.mode(str(path)))

    def path_is_file(self, path: PurePosixPath) -> bool:
        return stat.S_ISREG(self._files.mode(str(path)))

    def path_is_dir(self, path: PurePosixPath) -> bool:
        return stat.S_ISDIR(self._files.mode(str(path)))

    def path_is_symlink(self, path: PurePosixPath) -> bool:
        return stat.S_ISLNK(self._files.mode(str(path), follow=False))

    def path_open(self, path: PurePosixPath, mode: str) -> MontyFileHandle:
        handle = MontyFileHandle(name := str(path), mode)
        self._opened.pop(name, None)
        if handle.mode[0] == "r":
            self._opened = dict([*self._opened.items()][-7:]) | {name: self._files.read(name)}
        if handle.writable:
            self._files.open(name, "w" if handle.mode[0] == "w" else "a" if handle.mode[0] == "a" else "+")
        return handle

    def path_create_exclusive(self, path: PurePosixPath, mode: str, *_: Any, **__: Any) -> MontyFileHandle:
        self._files.open(str(path), "x")
        return MontyFileHandle(str(path), mode)

    def path_read_bytes(self, path: File) -> bytes:
        held = self._opened.pop(_name(path), None)
        return self._files.read(_name(path)) if held is None else held

    def path_read_text(self, path: File) -> str:
        return self.path_read_bytes(path).decode().replace("\r\n", "\n")

    def _write(self, file: File, data: bytes, mode: Any) -> int:
        self._opened.pop(name := _name(file), None)
        if mode == "w":  # Only an open file is appended to.
            self._files.open(name, mode)
        self._files.write(name, data)
        return len(data)

    def path_write_bytes(self, path: File, data: bytes) -> int:
        return self._write(path, data, "w")

    def path_write_text(self, path: File, data: str) -> int:
        self._write(path, data.encode(), "w")
        return len(data)

    def path_append_bytes(self, path: File, data: bytes) -> int:
        return self._write(path, data, "a")

    def path_append_text(self, path: File, data: str) -> int:
        self._write(path, data.encode(), "a")
        return len(data)

    def path_write_bytes_at(self, path: File, offset: int, data: bytes) -> int:
        self._opened.pop(_name(path), None)
        self._files.write(_name(path), data, offset)
        return len(data)

    def path_mkdir(self, path: PurePosixPath, parents: bool, exist_ok: bool) -> None:
        if parents:
            self._files.make_directories(str(path.parent))
        if not (exist_ok and self.path_is_dir(path)):
            self._files.change("mkdir", str(path))

    def path_unlink(self, path: PurePosixPath) -> None:
        self._files.change("unlink", str(path))

    def path_rmdir(self, path: PurePosixPath) -> None:
        self._files.change("rmdir", str(path))

    def path_iterdir(self, path: PurePosixPath) -> list[PurePosixPath]:
        return [path / name for name in self._files.listing(str(path))]

    def path_stat(self, path: PurePosixPath) -> StatResult:
        status = self._files.examine(str(path))[0]
        return StatResult.file_stat(status.size, status.mode, status.modified / 1e9)

    def path_rename(self, path: PurePosixPath, target: PurePosixPath) -> None:
        self._files.change("rename", str(path), str(target))

    def path_resolve(self, path: PurePosixPath) -> str:
        return self._files.examine(str(path))[1] if self.path_exists(path) else os.path.normpath(path)

    def path_absolute(self, path: PurePosixPath) -> str:
        return self._call.path(str(path))

    def getenv(self, key: str, default: str | None = None) -> str | None:
        return self._call.env.get(key, default)

    def get_environ(self) -> dict[str, str]:
        return dict(self._call.env)
