"""Private folders, and small files that are either wholly written or not at all."""

import errno
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandctl.errors import StateError

FORMAT_VERSION = 1
MAKE_ROOM = "make room there by deleting files, or a sandbox's storage with `sandctl rm --purge`"
_LEAST_ROOM = 1024 * 1024
_ROOM_TO_GROW = 16 * 1024


class DiskFull(StateError, OSError):
    """Still an OSError, for code that can do without what it was writing."""

    @classmethod
    def at(cls, path: str, cause: str) -> "DiskFull":
        return cls(f"can't write {path} ({cause}); {MAKE_ROOM}")


def is_full(path: str) -> bool:
    """Whether its disk has next to no room. False where that can't be told."""
    with suppress(OSError):
        disk = os.statvfs(path)
        has_no_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _LEAST_ROOM
        return has_no_bytes or (disk.f_files > 0 and disk.f_favail == 0)
    return False


@contextmanager
def needing_room(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFull.at(path, os.strerror(error.errno)) from None


def private_folder(path: str) -> str:
    with needing_room(path):
        os.makedirs(path, mode=0o700, exist_ok=True)
    return path


def guarded_folder(folder: str) -> str:
    """Makes a folder that only this user can enter.

    That protects its contents, which are open to the container's user.
    """
    found = os.lstat(private_folder(folder))
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise StateError(f"{folder} is not a folder of yours; run sandctl as its owner, or move it away")
    if found.st_mode & 0o077:
        os.chmod(folder, 0o700)
    return os.path.realpath(folder)


def write_bytes(
    path: str, content: bytes, *, replace: bool = True, durable: bool = True, mode: int = 0o600
) -> None:
    """Unless `replace`, raises FileExistsError where someone else came first."""
    with needing_room(path):
        descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".new-")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fchmod(descriptor, mode)
                if durable:
                    os.fsync(descriptor)
            (os.replace if replace else os.link)(temporary, path)
        finally:
            remove_file(temporary)


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **content}).encode()


def write_json(path: str, content: dict[str, Any], *, replace: bool = True, durable: bool = True) -> None:
    write_bytes(path, _encoded(content), replace=replace, durable=durable)


def write_vital_json(path: str, content: dict[str, Any]) -> None:
    """Writes a file that must be written even on a full disk. The caller holds a lock on it.

    When there is no room, the text goes into a blank file that was set aside, and the two trade places. That frees no
    room which a sandbox could take first.
    """
    text = _encoded(content)
    try:
        write_bytes(path, text + b" " * _ROOM_TO_GROW)
    except DiskFull:
        blank, former = _blank_for(path), f"{_blank_for(path)}-next"
        # A file with a second hard link may be part of a backup, so it must not be overwritten.
        if not all(os.path.exists(one) and os.stat(one).st_nlink == 1 for one in (path, blank)):
            raise
        with needing_room(path):
            _overwrite(blank, text)
            remove_file(former)
            os.link(path, former)
            os.replace(blank, path)
            os.replace(former, blank)
            _overwrite(blank, b"")
    keep_blank(path)


def keep_blank(path: str) -> None:
    """Sets room aside for `write_vital_json`, where there is any."""
    with suppress(DiskFull):
        blank, size = _blank_for(path), os.path.getsize(path)
        if not os.path.exists(blank) or os.path.getsize(blank) < size:
            write_bytes(blank, b" " * (size + _ROOM_TO_GROW), durable=False)


def _blank_for(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".room-for-{os.path.basename(path)}")


def _overwrite(path: str, text: bytes) -> None:
    with open(path, "r+b") as file:
        file.write(text.ljust(os.fstat(file.fileno()).st_size))
        file.flush()
        os.fsync(file.fileno())


def read_json(path: str) -> dict[str, Any] | None:
    """None where there is no such file."""
    try:
        with open(path, "rb") as file:
            text = file.read()
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # replaced, and perhaps blanked
                return read_json(path)
        content: dict[str, Any] = json.loads(text)
        is_newer = content["version"] > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise StateError(
            f"{path} is damaged; restore it from a backup, or move it away to start afresh"
        ) from None
    if is_newer:
        raise StateError(f"{path} was written by a newer sandctl; upgrade this one")
    return content


def remove_file(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def names_in(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def same_file(one: str, other: str) -> bool:
    """False where either can't be reached."""
    with suppress(OSError):
        return os.path.samefile(one, other)
    return False
