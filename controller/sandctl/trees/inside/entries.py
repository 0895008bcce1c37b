"""One file, folder or link, and which paths are left alone."""

from __future__ import annotations

import re
from typing import NamedTuple

FILE, FOLDER, LINK, EXCLUDED = "f", "d", "l", "x"
CHUNK = 1024 * 1024
MOST_ENTRIES, DEEPEST, LONGEST_PATH = 500_000, 200, 4096
MOST_HOLES = 8 * 1024**3


class Refusal(Exception):
    """The files can't be read or written as asked. Its text says why."""


class Entry(NamedTuple):
    """`path` starts with its root, `home` or `workspace`. Times are in nanoseconds.

    `target` is where a link points. For a hard-linked file it is the first of its names, which may be `path` itself.
    An unchanged `stamp`, unless empty, means unchanged content. `content` is the digests of its chunks, joined.
    """

    path: str
    kind: str
    mode: int = 0
    mtime: int = 0
    size: int = 0
    target: str = ""
    uid: int = -1
    gid: int = -1
    stamp: str = ""
    content: str = ""

    @property
    def first_name(self) -> str | None:
        """If this is a hard link to a file that was listed earlier, that file's path."""
        return self.target if self.kind == FILE and self.target not in ("", self.path) else None


class Rules:
    """`patterns` are by root. `mounts` are the paths where something else is mounted."""

    def __init__(self, patterns: dict[str, list[tuple[str, bool]]], mounts: list[str]) -> None:
        self.patterns, self.mounts = patterns, mounts
        self._compiled = {
            root: [(re.compile(text, re.DOTALL).search, excludes) for text, excludes in reversed(listed)]
            for root, listed in patterns.items()
        }

    def excludes(self, path: str, is_folder: bool) -> bool:
        root, _, rest = path.partition("/")
        if path in self.mounts:
            return True
        for search, excludes in self._compiled.get(root, ()) if rest else ():
            if search(rest + "/" * is_folder):
                return excludes
        return False
