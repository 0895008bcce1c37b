"""What a sandbox says of its files, parsed with bounds."""

import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sandctl.errors import ProtocolError, file_error

MOST_ENTRIES = 500_000
_RECORD = re.compile(
    rb"([0-9a-f]{1,8}) (\d{1,20}) (-?\d{1,20}(?:\.\d{1,9})?) \./([^/\0]{1,1024})/((?:[0-9a-f]{2}){0,4096})\n"
)
_LONGEST_RECORD = 1100 + 2 * 4096
_KINDS: dict[int, Literal["file", "dir", "symlink"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "dir",
    stat.S_IFLNK: "symlink",
}


@dataclass(frozen=True, slots=True)
class FileInfo:
    """A file, folder or link in a sandbox.

    `mode` holds only the permission bits, and `modified` is in seconds since the epoch. `target` is where a link
    points, and None for anything else.
    """

    name: str
    path: str
    kind: Literal["file", "dir", "symlink", "other"]
    size: int
    mode: int
    modified: float
    target: str | None = None

    @property
    def is_dir(self) -> bool:
        return self.kind == "dir"


class Listing:
    """Parses the records of a listing as they arrive. A record named `.` describes `path` itself."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._entries: list[FileInfo] = []
        self._buffer = b""

    def feed(self, chunk: bytes) -> None:
        buffer, at = self._buffer + chunk, 0
        while record := _RECORD.match(buffer, at):
            at, mode, name = record.end(), int(record[1], 16), record[4].decode(errors="surrogateescape")
            if name == "..":
                raise ProtocolError("the sandbox listed a name that no file can have")
            whole = self._path if name == "." else f"{self._path.rstrip('/')}/{name}"
            kind: Literal["file", "dir", "symlink", "other"] = _KINDS.get(stat.S_IFMT(mode), "other")
            size, modified = int(record[2]), float(record[3])
            target = bytes.fromhex(record[5].decode()).decode(errors="surrogateescape") or None
            self._entries.append(
                FileInfo(whole.rpartition("/")[2], whole, kind, size, stat.S_IMODE(mode), modified, target)
            )
        self._buffer = buffer[at:]
        if len(self._entries) > MOST_ENTRIES:
            raise file_error("EFBIG", self._path, f"it has over {MOST_ENTRIES} entries")
        if len(self._buffer) > _LONGEST_RECORD:
            self.finish()

    def finish(self) -> list[FileInfo]:
        """Returns the entries, sorted by name."""
        if self._buffer:
            raise ProtocolError("the sandbox sent a listing that can't be read")
        return sorted(self._entries, key=lambda entry: entry.name)


def parse(chunks: Iterable[bytes], path: str) -> list[FileInfo]:
    listing = Listing(path)
    for chunk in chunks:
        listing.feed(chunk)
    return listing.finish()
