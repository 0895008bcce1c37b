"""A host folder as a tar stream. Links are sent as links, and never followed: the folder may be one
that a sandbox can write, and swap a file in for a link at any moment.
"""

import os
import stat
import tarfile
from collections.abc import Iterator

from sandctl.channel.resident.tars import CHUNK, END, file_entry


def pack(folder: str) -> Iterator[bytes]:
    """Yields the archive in large pieces, since each costs a trip between threads."""
    gathered = bytearray()
    for piece in _pieces(folder):
        gathered += piece
        if len(gathered) >= CHUNK:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)


def _pieces(folder: str) -> Iterator[bytes]:
    def refuse(error: OSError) -> None:
        raise error

    for path, folders, files, descriptor in os.fwalk(os.path.join(folder, "."), onerror=refuse):
        within = os.path.relpath(path, folder)
        for name in sorted(folders + files):
            found = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            whole = name if within == "." else f"{within}/{name}"
            if stat.S_ISREG(found.st_mode):
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                yield from file_entry(whole, os.open(name, flags, dir_fd=descriptor))
                continue
            member = tarfile.TarInfo(whole)
            member.mode, member.mtime = found.st_mode & 0o777, max(int(found.st_mtime), 0)
            if stat.S_ISDIR(found.st_mode):
                # A folder must be writable, or its contents could not be unpacked.
                member.type, member.mode = tarfile.DIRTYPE, member.mode | 0o700
                yield member.tobuf(tarfile.GNU_FORMAT)
            elif stat.S_ISLNK(found.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(name, dir_fd=descriptor)
                yield member.tobuf(tarfile.GNU_FORMAT)
    yield END
