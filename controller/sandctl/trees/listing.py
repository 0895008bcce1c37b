"""A tree's entries in order, held as compressed pages, so that a long one takes little memory or disk."""

import hashlib
import json
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import zstandard

from sandctl.trees.inside.entries import (
    DEEPEST,
    EXCLUDED,
    FILE,
    FOLDER,
    LINK,
    LONGEST_PATH,
    MOST_ENTRIES,
    Entry,
    Refusal,
    Rules,
)
from sandctl.trees.inside.reading import FILE_MODES, FOLDER_MODES

Pair = tuple[Entry | None, Entry | None]
_USUAL_PAGE, _LONGEST_PAGE = 64, 512
_PAGE = struct.Struct(">?I")
_TYPES = list(map(type, Entry("", "")))
_LONGEST_STAMP = 64


@dataclass(frozen=True)
class Listing:
    pages: list[bytes]
    size: int
    """The total size of its files."""

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Listing":
        """Each path's checksum decides whether a page ends there, so a new file changes one page, not all after it."""
        pages, page, size = [], [], 0
        for entry in entries:
            page.append(entry)
            size += entry.size
            if len(page) == _LONGEST_PAGE or not zlib.crc32(order_of(entry.path)) % _USUAL_PAGE:
                pages.append(packed(page))
                page = []
        return cls([*pages, packed(page)], size)

    def __iter__(self) -> Iterator[Entry]:
        return chain.from_iterable(map(unpacked, self.pages))

    @property
    def roots(self) -> set[str]:
        return {entry.path for entry in self if "/" not in entry.path}


def _compressed(value: object) -> bytes:
    return zstandard.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def packed(entries: list[Entry]) -> bytes:
    """One page: a header, the entries without their content digests, and those digests.

    The last two are compressed JSON.
    """
    rows = _compressed([entry[:-1] for entry in entries])
    is_stamped = all(entry.stamp for entry in entries if entry.kind == FILE)
    return _PAGE.pack(is_stamped, len(rows)) + rows + _compressed([entry.content for entry in entries])


def unpacked(page: bytes) -> list[Entry]:
    end = _PAGE.size + _PAGE.unpack_from(page)[1]
    rows, contents = (json.loads(zstandard.decompress(part)) for part in (page[_PAGE.size : end], page[end:]))
    return [Entry._make((*row, content)) for row, content in zip(rows, contents, strict=True)]


def stamp_of(page: bytes) -> bytes | None:
    """Two pages with the same stamp hold the same files. None if the files must be read to tell."""
    is_stamped, size = _PAGE.unpack_from(page)
    return hashlib.sha256(page[: _PAGE.size + size]).digest() if is_stamped else None


def order_of(path: str) -> bytes:
    """What listings are sorted by."""
    return path.encode(errors="surrogatepass").replace(b"/", b"\0")


def paired(left: Iterable[Entry], right: Iterable[Entry]) -> Iterator[Pair]:
    """Pairs the entries of two listings by path, in order. A side that lacks the path has None."""
    lefts, rights = iter(left), iter(right)
    one, other = next(lefts, None), next(rights, None)
    while one or other:
        if one and other and one.path == other.path:
            yield one, other
            one, other = next(lefts, None), next(rights, None)
        elif other is None or (one and order_of(one.path) < order_of(other.path)):
            yield one, None
            one = next(lefts, None)
        else:
            yield None, other
            other = next(rights, None)


def comparable(left: Iterable[Entry], right: Iterable[Entry], rules: Rules) -> Iterator[Pair]:
    """Like `paired`, but a path that either side or the rules exclude comes as markers, without its contents.

    A pattern such as `build/` excludes only folders, so a file of that name is paired with the folder's marker.
    A root that only one side has is not compared.
    """
    passed: str | None = None
    for pair in paired(left, right):
        present = [entry for entry in pair if entry]
        path = present[0].path
        if passed and path.startswith(passed):
            continue
        if "/" not in path and len(present) < 2:
            passed = f"{path}/"
        elif any(one.kind == EXCLUDED or rules.excludes(path, one.kind == FOLDER) for one in present):
            passed, marker = f"{path}/", Entry(path, EXCLUDED)
            folders_only = rules.excludes(path, True) and not rules.excludes(path, False)
            one, other = (
                side if side is None or (folders_only and side.kind in (FILE, LINK)) else marker
                for side in pair
            )
            yield one, other
        else:
            yield pair


def checked(rows: Iterable[Any], roots: Collection[str]) -> Iterator[Entry]:
    """Checks entries from an untrusted source. They must be in order, and each one's folder must be listed too."""
    folders: list[str] = []
    last = b""
    for count, row in enumerate(rows):
        if not isinstance(row, list | tuple) or list(map(type, row)) != _TYPES:
            raise Refusal("its list of files can't be read")
        entry = Entry._make(row)
        if count >= MOST_ENTRIES + len(roots):
            raise Refusal(f"there are over {MOST_ENTRIES:,} files and folders")
        parent, _, name = entry.path.rpartition("/")
        while folders and folders[-1] != parent:
            folders.pop()
        is_placed = bool(folders) or (entry.path in roots and entry.kind == FOLDER)
        if not (
            is_placed and name not in ("", ".", "..") and _is_sound(entry) and order_of(entry.path) > last
        ):
            raise Refusal(f"{entry.path[:200]} is not something that a folder can hold")
        last = order_of(entry.path)
        if entry.kind == FOLDER:
            folders.append(entry.path)
            if len(folders) > DEEPEST:
                raise Refusal(f"{folders[3]}/... is nested over {DEEPEST} folders deep")
        mode = entry.mode & (FOLDER_MODES if entry.kind == FOLDER else FILE_MODES)
        yield entry._replace(mode=mode, uid=-1, gid=-1, content="")


def _is_sound(entry: Entry) -> bool:
    if not (_is_name(entry.path) and _is_name(entry.target) and len(entry.stamp) <= _LONGEST_STAMP):
        return False
    if entry.kind == FILE:
        root, *names = (entry.target or entry.path).split("/")
        is_beside = entry.path.startswith(f"{root}/") and names and not {"", ".", ".."} & set(names)
        return bool(is_beside) and 0 <= entry.size < 2**62 and abs(entry.mtime) < 2**93
    is_known = entry.kind in (FOLDER, EXCLUDED) or (entry.kind == LINK and entry.target != "")
    return is_known and entry.size == 0 and abs(entry.mtime) < 2**93


def _is_name(text: str) -> bool:
    """Allows only one spelling of each name, or two entries could stand for one file."""
    try:
        spelled = text.encode(errors="surrogateescape").decode(errors="surrogateescape")
    except UnicodeError:
        return False
    return spelled == text and "\0" not in text and len(text) <= LONGEST_PATH
