"""What a sandbox says of its files, parsed with bounds."""

import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sandctl.errors import ProtocolError, file_error

MOST_ENTRIES = 500_000
_RECORD = re.compile(rb"([0-9a-f]{1,8}) (\d{1,20}) (-?\d{1,20}(?:\.\d{1,9})?) \./([^/\0]{1,1024})/\n")
_LONGEST_RECORD = 1100
_KINDS: dict[int, Literal["file", "dir", "symlink"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "dir",
    stat.S_IFLNK: "symlink",
}


@dataclass(frozen=True, slots=True)
class FileInfo:
    """`mode` holds the permission bits alone; `modified` is in seconds since the epoch."""

    name: str
    path: str
    kind: Literal["file", "dir", "symlink", "other"]
    size: int
    mode: int
    modified: float

    @property
    def is_dir(self) -> bool:
        return self.kind == "dir"


def parse(chunks: Iterable[bytes], path: str) -> list[FileInfo]:
    """A record named `.` is of `path` itself."""
    entries, buffer = [], b""
    for chunk in chunks:
        buffer, at = buffer + chunk, 0
        while record := _RECORD.match(buffer, at):
            at, mode, name = record.end(), int(record[1], 16), record[4].decode(errors="surrogateescape")
            if name == "..":
                raise ProtocolError("the sandbox listed a name that no file can have")
            whole = path if name == "." else f"{path.rstrip('/')}/{name}"
            kind: Literal["file", "dir", "symlink", "other"] = _KINDS.get(stat.S_IFMT(mode), "other")
            entries.append(
                FileInfo(
                    whole.rpartition("/")[2],
                    whole,
                    kind,
                    int(record[2]),
                    stat.S_IMODE(mode),
                    float(record[3]),
                )
            )
        buffer = buffer[at:]
        if len(entries) > MOST_ENTRIES:
            raise file_error("EFBIG", path, f"it has over {MOST_ENTRIES} entries")
        if len(buffer) > _LONGEST_RECORD:
            break
    if buffer:
        raise ProtocolError("the sandbox sent a listing that can't be read")
    return entries
