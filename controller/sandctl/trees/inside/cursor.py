"""Moves through a tree that a sandbox may be changing. Each step is from an open folder, and follows no link."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from sandctl.trees.inside.entries import DEEPEST, Refusal

GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
"""The errors from opening something that was deleted, or replaced by another kind of file."""
READ, WRITE = 0o500, 0o700


def open_own(folder: int | None, name: str, flags: int, need: int) -> tuple[int, int | None]:
    """Opens a file or folder, even one whose owner took away their own access with `chmod`.

    Returns the descriptor, and the mode to put back if that had to be changed.
    """
    follows, former = folder is None, None
    flags |= os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if follows else os.O_NOFOLLOW)
    try:
        descriptor = os.open(name, flags, dir_fd=folder)
    except PermissionError as denied:
        former = stat.S_IMODE(os.stat(name, dir_fd=folder, follow_symlinks=follows).st_mode)
        try:
            os.chmod(name, former | need, dir_fd=folder, follow_symlinks=follows)
        except (PermissionError, NotImplementedError, ValueError):
            raise denied from None
        descriptor = os.open(name, flags, dir_fd=folder)
    return descriptor, former


class Cursor:
    """`roots` gives each root as a folder that is trusted, and any further steps from it, which are not."""

    def __init__(self, roots: dict[str, list[str]], need: int) -> None:
        self._roots = roots
        self._need = need
        self._path = ""
        self._names: list[str] = []
        self._open: list[tuple[int, int | None]] = []

    def to(self, path: str) -> int:
        """A descriptor of that folder, which is valid until the next call."""
        if path != self._path:
            names, shared, self._path = path.split("/"), 0, ""
            if len(names) > DEEPEST:
                raise Refusal(f"{'/'.join(names[:4])}/... is nested over {DEEPEST} folders deep")
            while shared < min(len(names), len(self._names)) and names[shared] == self._names[shared]:
                shared += 1
            self._leave(shared)
            for name in names[shared:]:
                self._open.append(self._step(self._open[-1][0], name) if self._open else self._root(name))
                self._names.append(name)
            self._path = path
        return self._open[-1][0]

    def _root(self, name: str) -> tuple[int, int | None]:
        base, *steps = self._roots[name]
        opened = self._step(None, base)
        for step in steps:
            above = opened
            try:
                opened = self._step(above[0], step)
            finally:
                _close(*above)
        return opened

    def _step(self, folder: int | None, name: str) -> tuple[int, int | None]:
        descriptor, former = open_own(folder, name, os.O_DIRECTORY, self._need)
        found = os.fstat(descriptor)
        if found.st_uid == os.geteuid() and found.st_mode & self._need != self._need:
            with suppress(OSError):  # the step that needs the access will report it
                os.fchmod(descriptor, found.st_mode | self._need)
                former = stat.S_IMODE(found.st_mode)
        return descriptor, former

    def leave_with_mode(self, mode: int) -> None:
        """Gives the current folder this mode when the cursor leaves it."""
        self._open[-1] = self._open[-1][0], mode

    def _leave(self, depth: int) -> None:
        while len(self._open) > depth:
            self._names.pop()
            _close(*self._open.pop())

    def close(self) -> None:
        self._path = ""
        self._leave(0)


def _close(descriptor: int, mode: int | None) -> None:
    if mode is not None:
        with suppress(OSError):
            os.fchmod(descriptor, mode)
    os.close(descriptor)
