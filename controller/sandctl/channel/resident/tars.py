"""What packing and unpacking share, on the host and in the sandbox.

`tarfile` spends longer on a small file than the disk does. These spare it that work for the commonest kind of entry.
"""

from __future__ import annotations

import os
import struct
import tarfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

CHUNK = 256 * 1024
END = bytes(2 * tarfile.BLOCKSIZE)
_HEADER = struct.Struct("100s8s16x12s12s8sc100x8s247x")
_CHECKSUM, _LONGEST_NAME, _LARGEST_NUMBER = slice(148, 156), 100, 8**11 - 1


def _header(name: str, mode: int, size: int, modified: int) -> bytes:
    if len(spelled := os.fsencode(name)) > _LONGEST_NAME or max(size, modified) > _LARGEST_NUMBER:
        member = tarfile.TarInfo(name)
        member.mode, member.size, member.mtime = mode, size, modified
        return member.tobuf(tarfile.GNU_FORMAT)
    numbers = b"%07o" % mode, b"%011o" % size, b"%011o" % modified
    fields = (spelled, *numbers, b" " * 8, tarfile.REGTYPE, tarfile.GNU_MAGIC)
    header = bytearray(_HEADER.pack(*fields))
    header[_CHECKSUM] = b"%06o\0 " % sum(b"".join(fields))
    return bytes(header)


def file_entry(name: str, descriptor: int) -> Iterator[bytes]:
    """The header and content of an open file, which it closes."""
    try:
        found = os.fstat(descriptor)
        yield _header(name, found.st_mode & 0o777, left := found.st_size, max(int(found.st_mtime), 0))
        while left:
            if not (data := os.read(descriptor, min(left, CHUNK))):
                raise OSError(0, "it shrank while it was being copied", name)
            left -= len(data)
            yield data
        yield bytes(-found.st_size % tarfile.BLOCKSIZE)
    finally:
        os.close(descriptor)


class Forwards:
    """Pieces of a stream, as a file in which `tarfile` may seek forwards. Its own mode for streams copies far more."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._piece, self._within, self._position = b"", 0, 0

    def some(self, most: int) -> bytes:
        """Returns up to `most` bytes. The result is empty only at the end of the stream."""
        if self._within == len(self._piece):
            self._piece, self._within = next(self._pieces, b""), 0
        data = self._piece[self._within : self._within + most]
        self._within += len(data)
        self._position += len(data)
        return data

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0 and (data := self.some(size)):
            parts.append(data)
            size -= len(data)
        return b"".join(parts)

    def content(self, size: int) -> Iterator[bytes]:
        """Yields the content of the entry whose header was just read."""
        while size > 0:
            if not (data := self.some(size)):
                raise tarfile.ReadError("the archive ends early")
            size -= len(data)
            yield data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("the archive leads backwards")
        for _ in self.content(position - self._position):
            pass
