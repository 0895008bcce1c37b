"""Changes a tree, step by step. Files are replaced, never written in place, so no write goes through a hard link."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import closing, suppress
from typing import NamedTuple

from sandctl.trees.inside.cursor import WRITE, Cursor
from sandctl.trees.inside.entries import CHUNK, FILE, LINK, Entry, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

REMOVE, REMOVE_FOLDER, MAKE_FOLDER, SETTLE, PUT = "remove", "remove folder", "make folder", "settle", "put"
_TEMPORARY = ".sandctl-restoring"
_ZEROS = bytes(CHUNK)
_MOST_NAMED = 3
_ORDINARY = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)


class Step(NamedTuple):
    """`seen` is the modification time of what was last seen at the path, if anything. A file's chunks follow a `PUT`."""

    verb: str
    entry: Entry
    seen: int | None = None


class _Writer:
    def __init__(self, cursor: Cursor, roots: dict[str, list[str]]) -> None:
        self._cursor = cursor
        self._roots = roots
        self._owners: dict[str, tuple[int, int]] = {}

    def take(self, step: Step, chunks: Iterator[bytes]) -> None:
        entry = step.entry
        owner, (parent, _, name) = self._owner(entry), entry.path.rpartition("/")
        if step.verb == SETTLE:
            self._settle(entry)
            return
        folder = self._cursor.to(parent)
        if step.verb == REMOVE_FOLDER:
            self._remove_folder(entry.path)
        elif step.verb == PUT:
            self._put(folder, name, step, owner, chunks)
        else:
            _require_as_seen(folder, name, step.seen)
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            if step.verb == MAKE_FOLDER:
                os.mkdir(name, 0o700, dir_fd=folder)
                _give(folder, name, owner)

    def _owner(self, entry: Entry) -> tuple[int, int] | None:
        """The owner to give the entry, which only root can do. By default it is the owner of the entry's root folder."""
        if os.geteuid() != 0:
            return None
        root = entry.path.partition("/")[0]
        if root not in self._owners:
            found = os.fstat(self._cursor.to(root))
            self._owners[root] = found.st_uid, found.st_gid
        return self._owners[root] if entry.uid < 0 else (entry.uid, entry.gid)

    def _settle(self, entry: Entry) -> None:
        folder = self._cursor.to(entry.path)
        with suppress(PermissionError):  # another user's folder; only its time stays wrong
            os.utime(folder, ns=(entry.mtime, entry.mtime))
        if "/" in entry.path:  # a root keeps the mode that sandctl or the project's owner gave it
            self._cursor.leave_with_mode(entry.mode)

    def _remove_folder(self, path: str) -> None:
        """Removes a folder, and any pipes and sockets in it. It stays if a file has been put in it meanwhile."""
        parent, _, name = path.rpartition("/")
        with suppress(FileNotFoundError):
            for left in os.listdir(folder := self._cursor.to(path)):
                if stat.S_IFMT(os.stat(left, dir_fd=folder, follow_symlinks=False).st_mode) not in _ORDINARY:
                    os.unlink(left, dir_fd=folder)
            os.rmdir(name, dir_fd=self._cursor.to(parent))

    def _put(
        self, folder: int, name: str, step: Step, owner: tuple[int, int] | None, chunks: Iterator[bytes]
    ) -> None:
        entry, temporary = step.entry, _TEMPORARY + "-" * (name == _TEMPORARY)
        while os.access(temporary, os.F_OK, dir_fd=folder, follow_symlinks=False):
            temporary += "--"
        try:
            if entry.kind == LINK:
                os.symlink(entry.target, temporary, dir_fd=folder)
            elif not self._link(entry, folder, temporary):
                _write(folder, temporary, entry, chunks)
            _give(folder, temporary, owner)
            os.utime(temporary, ns=(entry.mtime, entry.mtime), dir_fd=folder, follow_symlinks=False)
            _require_as_seen(folder, name, step.seen)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=folder)

    def _link(self, entry: Entry, folder: int, temporary: str) -> bool:
        """Makes a hard link to the entry's first name. On False, the caller writes a separate file."""
        parent, _, name = entry.target.rpartition("/")
        if not entry.first_name:
            return False
        with suppress(OSError), closing(Cursor(self._roots, WRITE)) as other:
            first = os.stat(name, dir_fd=other.to(parent), follow_symlinks=False)
            if stat.S_ISREG(first.st_mode) and (first.st_size, first.st_mtime_ns) == (
                entry.size,
                entry.mtime,
            ):
                os.link(
                    name, temporary, src_dir_fd=other.to(parent), dst_dir_fd=folder, follow_symlinks=False
                )
                return True
        return False


def _write(folder: int, name: str, entry: Entry, chunks: Iterator[bytes]) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
        for data in chunks:
            if data == _ZEROS:
                file.truncate(file.seek(CHUNK, os.SEEK_CUR))
            else:
                file.write(data)
        os.fchmod(file.fileno(), entry.mode)


def _give(folder: int, name: str, owner: tuple[int, int] | None) -> None:
    if owner:
        with suppress(PermissionError):  # root in a container may have no such right
            os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)


def _require_as_seen(folder: int, name: str, seen: int | None) -> None:
    """Refuses to replace a file that changed after it was read, since no snapshot holds that version."""
    with suppress(FileNotFoundError):
        found = os.stat(name, dir_fd=folder, follow_symlinks=False)
        if stat.S_IFMT(found.st_mode) in _ORDINARY and found.st_mtime_ns != seen:
            raise OSError(errno.EBUSY, "it changed meanwhile")


def _chunks(steps: Iterator[Step | bytes], left: int) -> Iterator[bytes]:
    while left > 0:
        data = next(steps)
        assert isinstance(data, bytes)
        left -= len(data)
        yield data


def change(roots: dict[str, list[str]], steps: Iterator[Step | bytes]) -> None:
    """It goes on past a path that fails, unless the disk is full, and raises at the end."""
    failures, count = [], 0
    with closing(Cursor(roots, WRITE)) as cursor:
        writer = _Writer(cursor, roots)
        for step in steps:
            assert isinstance(step, Step)
            chunks = _chunks(steps, step.entry.size if (step.verb, step.entry.kind) == (PUT, FILE) else 0)
            try:
                writer.take(step, chunks)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise Refusal(f"can't write {step.entry.path} ({error.strerror}); make room") from None
                count += 1
                failures += [f"{step.entry.path} ({error.strerror})"] * (count <= _MOST_NAMED)
            for _ in chunks:
                pass
    if count:
        raise Refusal(f"{count} path(s) were left as they are: {', '.join(failures)}")
