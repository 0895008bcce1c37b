"""Writes a tar archive from a sandbox into a host folder, and nowhere else, whatever it holds.

Every step down is taken from an open folder and follows no link, so neither the archive nor a
sandbox that can write the target meanwhile can turn it aside. `tarfile`'s own filters work on
path names, and can't promise that.
"""

import errno
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from secrets import token_hex
from typing import IO, Any, cast

from sandctl.channel.resident.replacement import write_all
from sandctl.channel.resident.tars import Forwards
from sandctl.channel.spellings import Spellings
from sandctl.errors import ProtocolError, file_error

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# `tarfile` holds a member's extended headers in memory, whatever size they claim.
_MOST_HEADER = 1024 * 1024
_ENTRY_COST = 4096
_MOST_REPORTED = 1000


@dataclass
class _Root:
    descriptor: int
    spellings: Spellings = field(default_factory=Spellings)
    _latest: tuple[list[str], int] | None = None

    def require_own(self, folder: int, name: str) -> None:
        if self.spellings.clashes(folder, name):
            raise OSError(errno.EILSEQ, "another entry answers to this name")

    def folder(self, names: list[str]) -> int:
        """Opens a folder, and keeps it open until another is asked for, since the next entry is usually in it too."""
        if self._latest is None or self._latest[0] != names:
            self.leave()
            with _entered(self, names) as folder:
                self._latest = names, os.dup(folder)
        return self._latest[1]

    def leave(self) -> None:
        if self._latest:
            os.close(self._latest[1])
        self._latest = None


class _Metered(Forwards):
    """A stream that fails once more than `allowed` bytes are read from it."""

    allowed = _MOST_HEADER

    def some(self, most: int) -> bytes:
        self.allowed -= len(data := super().some(most))
        if self.allowed < 0:
            raise ProtocolError("the sandbox sent an archive with an oversized header")
        return data


def unpack(chunks: Iterator[bytes], target: str, most_bytes: int) -> list[str]:
    """Returns the names left out: devices, pipes, links that could lead outside `target`, and
    names that its file system refuses or takes for another's.
    """
    os.makedirs(target, exist_ok=True)
    root = _Root(os.open(target, os.O_RDONLY | os.O_DIRECTORY))
    source, skipped = _Metered(chunks), list[str]()
    try:
        with tarfile.TarFile(fileobj=cast(IO[bytes], source)) as archive:
            for member in iter(archive.next, None):
                most_bytes -= max(member.size, 0) + _ENTRY_COST
                if most_bytes < 0:
                    raise file_error("EFBIG", target, "the folder is larger than max_bytes")
                # Not `member.size`, which a folder or a link may claim although no content follows it.
                source.allowed = max(min(member.size, archive.offset - source.tell()), 0) + _MOST_HEADER
                if not _place_if_nameable(source, member, root) and len(skipped) < _MOST_REPORTED:
                    skipped.append(os.path.normpath(member.name))
                # Both would otherwise grow with the archive.
                cast(Any, archive).members.clear()
                cast(Any, archive).pax_headers.clear()
    except (tarfile.TarError, RecursionError, ValueError, OverflowError, IndexError) as error:
        raise ProtocolError(
            f"the sandbox sent an archive that can't be read ({type(error).__name__})"
        ) from None
    finally:
        root.leave()
        os.close(root.descriptor)
    return skipped


def _names(path: str) -> list[str]:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/") or ".." in names:
        raise ProtocolError("the sandbox sent a path that leads outside the target")
    return names


@contextmanager
def _entered(root: _Root, names: list[str]) -> Iterator[int]:
    folder = os.dup(root.descriptor)
    try:
        for name in names:
            root.require_own(folder, name)
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
                root.spellings.note(folder, name)
            try:
                inner = os.open(name, _FOLDER, dir_fd=folder)
            except OSError as error:
                if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                    raise
                raise file_error(
                    "ENOTDIR", "/".join(names), "a link or a file is in the way in the target"
                ) from None
            os.close(folder)
            folder = inner
        yield folder
    finally:
        os.close(folder)


def _stays_inside(link: str, depth: int) -> bool:
    """Whether a link stays in the target. `..` is safe only at its start, since a name before it may be a link."""
    names = [name for name in link.split("/") if name not in ("", ".")]
    climbs = names.count("..")
    return bool(link) and not link.startswith("/") and climbs <= depth and names[:climbs] == [".."] * climbs


def _place_if_nameable(source: Forwards, member: tarfile.TarInfo, root: _Root) -> bool:
    try:
        return _place(source, member, root)
    except OSError as error:
        # macOS says this too, of a name that is not UTF-8.
        if error.errno != errno.EILSEQ:
            raise
        return False


def _place(source: Forwards, member: tarfile.TarInfo, root: _Root) -> bool:
    names = _names(member.name)
    if member.isdir():
        with _entered(root, names) as folder:
            if names:
                os.fchmod(folder, member.mode & 0o777 | 0o700)
        return True
    is_file = member.isreg() and not member.issparse() and member.size >= 0
    if not names or not (
        is_file or member.islnk() or (member.issym() and _stays_inside(member.linkname, len(names) - 1))
    ):
        return False
    if member.islnk() and not _is_file(root, _names(member.linkname)):
        return False
    root.require_own(folder := root.folder(names[:-1]), names[-1])
    _make(source, member, root, folder, names[-1])
    return True


def _make(source: Forwards, member: tarfile.TarInfo, root: _Root, folder: int, name: str) -> None:
    if member.islnk():
        with replacing(folder, name) as temporary:
            _link_again(root, _names(member.linkname), folder, temporary)
        # A rename leaves both names where they already lead to one file.
        with suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)
        return
    with replacing(folder, name) as temporary:
        if member.issym():
            os.symlink(member.linkname, temporary, dir_fd=folder)
            return
        with new_file(folder, temporary, member.mode) as file:
            for data in source.content(member.size):
                write_all(file.fileno(), data)
            os.utime(file.fileno(), (member.mtime, member.mtime))


def _is_file(root: _Root, names: list[str]) -> bool:
    with _entered(root, names[:-1]) as folder, suppress(FileNotFoundError):
        root.require_own(folder, "".join(names[-1:]))
        return stat.S_ISREG(os.stat("".join(names[-1:]), dir_fd=folder, follow_symlinks=False).st_mode)
    return False


def _link_again(root: _Root, original: list[str], folder: int, name: str) -> None:
    with _entered(root, original[:-1]) as home:
        os.link("".join(original[-1:]), name, src_dir_fd=home, dst_dir_fd=folder, follow_symlinks=False)
    # A second name for a symlink, at another depth, would lead somewhere else.
    if not stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
        raise ProtocolError("the sandbox sent a hard link to what is not a file")


@contextmanager
def replacing(folder: int, name: str) -> Iterator[str]:
    """Yields a name to make the entry under. It takes `name`'s place whole, or not at all."""
    temporary = f".sandctl-{token_hex(8)}"
    try:
        yield temporary
        os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)
        raise


def new_file(folder: int, name: str, mode: int, *, buffered: bool = False) -> IO[bytes]:
    """Creates a file that is never set-uid, whatever the sandbox says.

    Unless it is `buffered`, its `write` may take only part of the data, so use `write_all`.
    """
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=folder)
    return open(descriptor, "wb", -1 if buffered else 0)
