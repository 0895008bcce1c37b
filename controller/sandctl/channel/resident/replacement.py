"""Gives a file new content, and keeps what the file is: its mount, links, owner, mode and attributes.

The content is gathered apart, so that the file is untouched until all of it is there. Where a twin of the
file can be made, that is renamed over it. Otherwise the room is reserved, and the file is written over.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

_CHUNK = 1024 * 1024
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_regular(mode: int) -> None:
    """A pipe or a device could hold up every other call."""
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")


def _attributes(descriptor: int) -> dict[str, bytes]:
    try:
        names = os.listxattr(descriptor)
    except OSError:  # the file system has none
        return {}
    return {name: os.getxattr(descriptor, name) for name in names}


def write_all(descriptor: int, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]


class Replacement:
    """Call `begin`, `write` and `commit`, and in any case `close`."""

    def __init__(self, path: str, mode: int | None) -> None:
        self._path = os.path.realpath(path)
        self._folder = os.path.dirname(self._path)
        self._mode = mode
        self._original = self._gathered = -1
        self._twin: str | None = None

    def begin(self) -> None:
        try:
            found = os.stat(self._path)
        except FileNotFoundError:
            os.makedirs(self._folder, exist_ok=True)
            self._twin = self._gather_in(self._folder, 0o666 if self._mode is None else 0o600)
            return
        require_regular(found.st_mode)
        # Open it even if it will be renamed over, so that a file which a shell's `>` could not write is refused.
        self._original = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
        self._mode = stat.S_IMODE(found.st_mode) if self._mode is None else self._mode
        if found.st_nlink == 1 and found.st_dev == os.stat(self._folder).st_dev:
            with suppress(OSError):
                self._make_twin(found)
                return
            self._drop_gathered()
        for folder in (os.path.expanduser("~"), self._folder):
            with suppress(OSError):
                os.unlink(self._gather_in(folder, 0o600))
                return
        self._gathered = os.memfd_create("sandctl")

    def _gather_in(self, folder: str, mode: int) -> str:
        name = os.path.join(folder, f".sandctl-{os.urandom(8).hex()}")
        self._gathered = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        return name

    def _make_twin(self, found: os.stat_result) -> None:
        self._twin = self._gather_in(self._folder, 0o600)
        made = os.fstat(self._gathered)
        if made.st_uid != found.st_uid:
            raise OSError(errno.EPERM, "another user's")
        if made.st_gid != found.st_gid:
            os.fchown(self._gathered, -1, found.st_gid)
        wanted, inherited = _attributes(self._original), _attributes(self._gathered)
        for name in inherited.keys() - wanted.keys():
            os.removexattr(self._gathered, name)
        for name, value in wanted.items() - inherited.items():
            os.setxattr(self._gathered, name, value)

    def write(self, data: bytes) -> None:
        write_all(self._gathered, data)

    def commit(self) -> None:
        if self._twin is not None:
            self._set_mode(self._gathered)
            try:
                os.replace(self._twin, self._path)
                self._twin = None
                return
            except OSError:  # such as for a file that is a mount
                if self._original < 0:
                    raise
        self._write_over()

    def _set_mode(self, descriptor: int) -> None:
        if self._mode is not None and self._mode != stat.S_IMODE(os.fstat(descriptor).st_mode):
            os.fchmod(descriptor, self._mode)

    def _write_over(self) -> None:
        """Writes over the file without yielding, so that neither a cancellation nor another write can interrupt it."""
        size, before = os.fstat(self._gathered).st_size, os.fstat(self._original).st_size
        self._set_mode(self._original)
        try:
            os.posix_fallocate(self._original, 0, size)
        except OSError as error:
            if error.errno in _NO_ROOM:
                os.ftruncate(self._original, before)
                raise
        for offset in range(0, size, _CHUNK):
            write_all(self._original, os.pread(self._gathered, _CHUNK, offset))
        os.ftruncate(self._original, size)
        with suppress(OSError):
            self._set_mode(self._original)  # a write clears set-uid

    def _drop_gathered(self) -> None:
        with suppress(OSError):
            os.close(self._gathered)
        if self._twin is not None:
            with suppress(OSError):
                os.unlink(self._twin)
        self._gathered, self._twin = -1, None

    def close(self) -> None:
        self._drop_gathered()
        with suppress(OSError):
            os.close(self._original)
