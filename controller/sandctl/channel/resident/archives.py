"""Packs or unpacks a folder, as a command of its own. An image with Python may have no other tar."""

from __future__ import annotations

import io
import os
import signal
import stat
import tarfile
from contextlib import closing, suppress

from sandctl.channel.resident.replacement import Replacement, write_all
from sandctl.channel.resident.tars import CHUNK, END, Forwards, file_entry
from sandctl.process_name import rename

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


def _pack(folder: str) -> None:
    os.chdir(folder)
    with open(1, "wb", CHUNK) as output, tarfile.TarFile(fileobj=io.BytesIO(), mode="w") as describer:
        output.writelines(_entries(".", describer))
        output.write(END)


def _entries(path: str, describer: tarfile.TarFile) -> Iterator[bytes]:
    """`describer` remembers files that have several names, so that each later name becomes a link."""
    with suppress(FileNotFoundError):  # the folder may be in use
        found = os.lstat(path)
        if not (stat.S_ISREG(found.st_mode) and found.st_nlink == 1):
            if not (member := describer.gettarinfo(path)):
                return
            if not member.isreg():
                yield member.tobuf(tarfile.GNU_FORMAT)
                for name in sorted(os.listdir(path)) if member.isdir() else ():
                    yield from _entries(f"{path}/{name}", describer)
                return
        yield from file_entry(path, os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def _unpack(folder: str) -> None:
    os.chdir(folder)
    source: Any = Forwards(iter(lambda: os.read(0, CHUNK), b""))
    tar: Any
    with tarfile.TarFile(fileobj=source, errorlevel=1) as tar:
        tar.extraction_filter, tar.chown = (lambda member, path: member), (lambda *ignored: None)
        for member in iter(tar.next, None):
            if member.isdir():
                if not os.path.isdir(member.name):
                    os.makedirs(member.name)
                    tar.extract(member)
            elif member.isreg() and os.access(member.name, os.W_OK) and os.path.isfile(member.name):
                _rewrite(source, member)
            else:
                _put(source, member)
            tar.members.clear()


def _rewrite(source: Forwards, member: tarfile.TarInfo) -> None:
    with closing(Replacement(member.name, None)) as replacement:
        try:
            replacement.begin()
        except OSError:  # such as for a program that is running
            return _put(source, member)
        for data in source.content(member.size):
            replacement.write(data)
        replacement.commit()
    with suppress(OSError):  # it is another user's
        os.utime(member.name, (member.mtime, member.mtime))
        if member.mode & stat.S_IXUSR and not os.access(member.name, os.X_OK):
            os.chmod(member.name, stat.S_IMODE(os.stat(member.name).st_mode) | stat.S_IXUSR)
    return None


def _put(source: Forwards, member: tarfile.TarInfo) -> None:
    """A file or a link, which takes its name only once it is whole."""
    temporary = f"./{member.name.rpartition('/')[0]}/.sandctl-copying-{os.getpid()}"
    try:
        if member.issym():
            os.symlink(member.linkname, temporary)
        else:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            try:
                for data in source.content(member.size):
                    write_all(descriptor, data)
                os.fchmod(descriptor, member.mode)
                os.utime(descriptor, (member.mtime, member.mtime))
            finally:
                os.close(descriptor)
        os.replace(temporary, member.name)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def main(verb: str, folder: str) -> None:
    rename("sandctl-copy")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    (_pack if verb == "pack" else _unpack)(folder)
