"""Lists a tree, and reads its files. What vanishes meanwhile, or turns into something else, is passed over."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import sys
import time
from contextlib import closing
from functools import lru_cache
from itertools import islice

from sandctl.trees.inside.cursor import GONE, READ, Cursor, open_own
from sandctl.trees.inside.entries import (
    CHUNK,
    EXCLUDED,
    FILE,
    FOLDER,
    LINK,
    LONGEST_PATH,
    MOST_ENTRIES,
    MOST_HOLES,
    Entry,
    Refusal,
    Rules,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

# A file that changed this recently could change again and keep its times. Some disks count in whole seconds.
_TICK, _COARSE_TICK = 30_000_000, 2_000_000_000
_WAIT_THEN_WRITE = 3
# Never set-user-id or set-group-id on a file, since it may come back with another owner.
FILE_MODES, FOLDER_MODES = 0o777, 0o3777


class _Scan:
    def __init__(self, cursor: Cursor, rules: Rules) -> None:
        self._cursor = cursor
        self._rules = rules
        self._began = time.time_ns()
        self._entries = self._holes = 0
        self._first_names: dict[int, str] = {}

    def of_root(self, root: str) -> Iterator[Entry]:
        self._first_names.clear()
        found = os.fstat(self._cursor.to(root))
        yield Entry(root, FOLDER, found.st_mode & FOLDER_MODES, found.st_mtime_ns)
        waiting = [self._within(root)]
        while waiting:
            if not waiting[-1]:
                waiting.pop()
            elif entry := self._entry(waiting[-1].pop()):
                yield entry
                if entry.kind == FOLDER:
                    waiting.append(self._within(entry.path))

    def _within(self, path: str) -> list[str]:
        """The paths in a folder, in reverse order, so that `pop` gives the first."""
        try:
            with os.scandir(self._cursor.to(path)) as listed:
                paths = [f"{path}/{one.name}" for one in islice(listed, MOST_ENTRIES + 1)]
        except OSError as error:
            _unless_gone(error, path)
            return []
        self._entries += len(paths)
        if self._entries > MOST_ENTRIES:
            raise Refusal(f"there are over {MOST_ENTRIES:,} files and folders, counting up to {path}")
        return sorted(paths, reverse=True)

    def _entry(self, path: str) -> Entry | None:
        parent, _, name = path.rpartition("/")
        if len(path) > LONGEST_PATH:
            raise Refusal(f"{path[:80]}... is over {LONGEST_PATH} characters long")
        try:
            folder = self._cursor.to(parent)
            found = os.stat(name, dir_fd=folder, follow_symlinks=False)
            mode, mtime, owner = found.st_mode, found.st_mtime_ns, (found.st_uid, found.st_gid)
            if self._rules.excludes(path, stat.S_ISDIR(mode)):
                return Entry(path, EXCLUDED)
            if stat.S_ISREG(mode):
                return self._file(path, found)
            if stat.S_ISDIR(mode):
                return Entry(path, FOLDER, mode & FOLDER_MODES, mtime, 0, "", *owner)
            if stat.S_ISLNK(mode):
                return Entry(path, LINK, 0o777, mtime, 0, os.readlink(name, dir_fd=folder), *owner)
        except OSError as error:
            _unless_gone(error, path)
        return None

    def _file(self, path: str, found: os.stat_result) -> Entry:
        size, changed = found.st_size, found.st_ctime_ns
        self._holes += max(size - found.st_blocks * 512, 0) if size > CHUNK else 0
        if self._holes > MOST_HOLES:
            raise Refusal(f"sparse files have over {MOST_HOLES >> 30} GiB of holes, counting up to {path}")
        is_settled = changed < self._began - (_TICK if changed % 10**9 else _COARSE_TICK)
        return Entry(
            path,
            FILE,
            found.st_mode & FILE_MODES,
            found.st_mtime_ns,
            size,
            self._first_names.setdefault(found.st_ino, path) if found.st_nlink > 1 else "",
            found.st_uid,
            found.st_gid,
            f"{found.st_ino:x}.{changed:x}" if is_settled else "",
        )


def _unless_gone(error: OSError, path: str) -> None:
    # EINVAL comes from reading a link that has just been replaced by something else.
    if error.errno not in (*GONE, errno.EINVAL):
        raise Refusal(f"can't read {path} ({error.strerror})") from None


def scan(roots: dict[str, list[str]], rules: Rules) -> Iterator[Entry]:
    """Lists entries in order of name, each folder before its contents. Devices, pipes and sockets are left out."""
    with closing(Cursor(roots, READ)) as cursor:
        scanning = _Scan(cursor, rules)
        for root in sorted(roots):
            try:
                yield from scanning.of_root(root)
            except FileNotFoundError:  # as for a workspace that no container has mounted yet
                continue
            except OSError as error:
                raise Refusal(f"can't read {root} ({error.strerror})") from None


def _write_out(descriptor: int) -> None:
    """Starts to flush the file, since a write through `mmap` updates its times only if the page was clean."""
    if sys.platform == "linux":
        _system().sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _WAIT_THEN_WRITE)


@lru_cache(maxsize=None)
def _system() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def read(roots: dict[str, list[str]], files: Iterable[tuple[str, int]]) -> Iterator[bytes | bool]:
    """For each path and size, yields up to that many bytes in chunks, and then whether it was still a file."""
    with closing(Cursor(roots, READ)) as cursor:
        for path, left in files:
            parent, _, name = path.rpartition("/")
            try:
                descriptor, former = open_own(cursor.to(parent), name, 0, 0o400)
                try:
                    if former is not None:
                        os.fchmod(descriptor, former)
                    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
                    _write_out(descriptor)
                    while is_file and left and (data := os.read(descriptor, min(left, CHUNK))):
                        left = left - CHUNK if len(data) == CHUNK else 0
                        yield data
                finally:
                    os.close(descriptor)
            except OSError as error:
                _unless_gone(error, path)
                is_file = False
            yield is_file
