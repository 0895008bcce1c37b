"""Reads a policy's files once each, and keeps their bytes: what was parsed is what gets approved."""

import codecs
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from sandctl_policy.errors import PolicyError
from sandctl_policy.reading.limits import MOST_BYTES, Budget
from sandctl_policy.tree import Source

Reader = Callable[[str], bytes | None]
"""Gives a file's content, or None where there is no such file. May raise OSError."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_regular_file(path: str) -> bytes | None:
    try:
        # Non-blocking, so that a pipe left in a file's place can't hang the watcher.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISDIR(mode):
            return None  # `.env` is a common name for a virtual environment
        if not stat.S_ISREG(mode):
            raise OSError(0, "not a regular file")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(MOST_BYTES + 1)
    finally:
        os.close(descriptor)


class Files:
    """`seen` holds every path that was asked for, also after a failure, so that it can be watched."""

    def __init__(self, reader: Reader = read_regular_file) -> None:
        self._reader = reader
        self.seen: dict[str, bytes | None] = {}
        self.budget = Budget()

    def text(self, path: str, wanted_at: Source) -> str | None:
        if path not in self.seen:
            self.seen[path] = None
            try:
                self.seen[path] = self._reader(path)
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", None) or error
                raise PolicyError.at(wanted_at, f"can't read {path}: {reason}") from None
        content = self.seen[path]
        if content is None:
            return None
        self.budget.spend(len(content), Source(path))
        return decode(content, path)

    def keep(self, path: str, most: int) -> None:
        """Adds a file that is not parsed. One that is too large, or can't be read, is left out."""
        with suppress(OSError, ValueError):
            if path not in self.seen and len((content := self._reader(path)) or b"") <= most:
                self.seen[path] = content


def decode(content: bytes, path: str) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PolicyError.at(Source(path, line), "this is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
