"""Sandboxes' files as an ordinary tar: a folder for each, with `home` and `workspace` in it, and `sandctl.json`."""

import json
import lzma
import sqlite3
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from decimal import Decimal
from itertools import chain, islice, takewhile
from typing import IO, Any, cast

from sandctl.trees.inside.entries import (
    CHUNK,
    DEEPEST,
    EXCLUDED,
    FILE,
    FOLDER,
    LINK,
    LONGEST_PATH,
    MOST_ENTRIES,
    MOST_HOLES,
    Entry,
    Refusal,
)
from sandctl.trees.listing import Listing, checked, order_of
from sandctl.trees.progress import Progress
from sandctl.trees.store import Store
from sandctl.trees.taking import BATCH
from sandctl.trees.tree import HOME_ROOT, WORKSPACE, Tree

INDEX = "sandctl.json"
_VERSION = 1
_LARGEST_INDEX = 32 * CHUNK
_CHUNKS_READ_AHEAD = 32
_TYPES = {FILE: tarfile.REGTYPE, FOLDER: tarfile.DIRTYPE, LINK: tarfile.SYMTYPE}
_UNREADABLE = (
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ArithmeticError,
    RecursionError,
    ValueError,
    IndexError,
)


@dataclass(frozen=True)
class Packed:
    """One sandbox in an archive. `tools` is what a program had narrowed it to."""

    key: str
    folder: str
    initialised: bool
    tools: list[str] | None


def _header(name: str, entry: Entry, kind: bytes, link: str = "") -> bytes:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.linkname = kind, entry.mode, link
    member.size = entry.size if kind == tarfile.REGTYPE else 0
    member.mtime = entry.mtime // 10**9
    member.pax_headers = {"mtime": f"{Decimal(entry.mtime).scaleb(-9):f}"}
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def pack(
    folder: str, tree: Tree, found: Listing, progress: Progress, on_padded: Callable[[str], None]
) -> Iterator[bytes]:
    """One sandbox's part of the archive. A file that is deleted meanwhile is left out."""

    progress.begin("reading")
    entries, gone = (entry for entry in found if entry.kind != EXCLUDED), set()
    while batch := list(islice(entries, BATCH)):
        answers = tree.read([(e.path, e.size) for e in batch if e.kind == FILE and not e.first_name])
        for entry in batch:
            progress.tick(1)
            name = f"{folder}/{entry.path}"
            if entry.first_name:
                if entry.target in gone:
                    raise Refusal(f"{entry.target} was deleted while it was being read; try again")
                yield _header(name, entry, tarfile.LNKTYPE, f"{folder}/{entry.target}")
            elif entry.kind != FILE:
                yield _header(name, entry, _TYPES[entry.kind], entry.target)
            elif (first := next(answers)) is False:
                gone.add(entry.path)
            else:
                yield from _file(name, entry, chain([first], answers), progress, on_padded)
        next(answers, None)


def _file(
    name: str,
    entry: Entry,
    answers: Iterator[bytes | bool],
    progress: Progress,
    on_padded: Callable[[str], None],
) -> Iterator[bytes]:
    """A file may shrink after it is listed, so its start is read before the header states its size.

    If it is too large for that and then ends early, it is padded with zeros, as `tar` does.
    """
    chunks = cast(Iterator[bytes], takewhile(lambda answer: isinstance(answer, bytes), answers))
    start = list(islice(chunks, _CHUNKS_READ_AHEAD))
    left = size = sum(map(len, start)) if len(start) < _CHUNKS_READ_AHEAD else entry.size
    yield _header(name, entry._replace(size=size), tarfile.REGTYPE)
    for data in chain(start, chunks):
        left -= len(data)
        progress.tick(0, len(data))
        yield data
    if left:
        on_padded(entry.path)
    for at in range(0, left, CHUNK):
        progress.tick()
        yield bytes(min(left - at, CHUNK))
    yield bytes(-size % tarfile.BLOCKSIZE)


def finish(packed: list[Packed], now: float) -> bytes:
    """The index comes last, so that an archive that was cut short has none."""
    text = json.dumps({"version": _VERSION, "sandboxes": list(map(asdict, packed))}, indent=2).encode()
    header = _header(INDEX, Entry(INDEX, FILE, 0o600, int(now) * 10**9, len(text)), tarfile.REGTYPE)
    return header + text + bytes(-len(text) % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """Refuses a huge extended header, which `tarfile` would otherwise read into memory."""
        if self.size < 0 or (self.size > CHUNK and self.type not in (*tarfile.REGULAR_TYPES,)):
            raise Refusal("it has an oversized header")
        return cast(Any, super())._proc_member(archive)


class Unpacked:
    """A whole archive, read into a scratch store, so that nothing else is written unless all of it is sound.

    Its members may come in any order, as from `tar` itself.
    """

    def __init__(self, store: Store, connection: sqlite3.Connection, room: int) -> None:
        """`room` is the most that its files may come to."""
        self.sandboxes: list[Packed] = []
        self.left_out: list[str] = []
        self._store = store
        self._run = connection.execute
        self._room, self._holes = room, 0
        self._counts: dict[str, int] = {}
        self._index: Any = None
        self._run("CREATE TABLE members (folder BLOB, place BLOB, entry TEXT, PRIMARY KEY (folder, place))")

    def read(self, file: IO[bytes], progress: Progress) -> None:
        progress.begin("reading")
        try:
            with tarfile.open(fileobj=file, mode="r|*", tarinfo=_Member, encoding="utf-8") as archive:
                for member in iter(archive.next, None):
                    self._take(archive, member, progress)
                    progress.tick(1)
                    # `tarfile` keeps every member and header, so its memory would grow with the archive.
                    cast(Any, archive).members.clear()
                    cast(Any, archive).pax_headers.clear()
        except _UNREADABLE as error:
            raise Refusal(f"it is not a whole tar archive ({error})") from None
        self.sandboxes = _sandboxes(self._index)
        if strays := self._counts.keys() - {one.folder for one in self.sandboxes}:
            raise Refusal(f"its folder {min(strays)} is not in {INDEX}")
        for one in self.sandboxes:
            self.listing(one)

    def _take(self, archive: tarfile.TarFile, member: tarfile.TarInfo, progress: Progress) -> None:
        folder, path = _split(member.name)
        self._count(folder, path, member)
        if (folder, path) == (INDEX, "") and member.isreg() and member.size <= _LARGEST_INDEX:
            self._index = json.loads(_content(archive, member).read())
        if "/" not in path and not member.isdir() and path not in (HOME_ROOT, WORKSPACE):
            return  # such as the notes that a Mac's tar adds
        if not path:
            return
        mtime = int(Decimal(member.pax_headers.get("mtime", member.mtime)).scaleb(9))
        if member.isreg():
            digests, file = [], _content(archive, member)
            while data := file.read(CHUNK):
                digests.append(self._store.put(data))
                progress.tick(0, len(data))
            self._add(folder, Entry(path, FILE, member.mode, mtime, member.size, content="".join(digests)))
        elif member.islnk():
            self._add_name(folder, path, member.linkname)
        elif member.isdir() or member.issym():
            kind, mode = (FOLDER, member.mode) if member.isdir() else (LINK, 0o777)
            self._add(folder, Entry(path, kind, mode, mtime, 0, member.linkname * member.issym()))
        elif len(self.left_out) < BATCH:
            self.left_out.append(member.name)

    def _count(self, folder: str, path: str, member: tarfile.TarInfo) -> None:
        if "/" in path:
            self._counts[folder] = self._counts.get(folder, 0) + 1
        if self._counts.get(folder, 0) > MOST_ENTRIES:
            raise Refusal(f"{folder} has over {MOST_ENTRIES:,} files and folders")
        if member.issparse():
            self._holes += max(member.size - sum(size for _, size in cast(Any, member).sparse), 0)
        if self._holes > MOST_HOLES:
            raise Refusal(
                f"its sparse files have over {MOST_HOLES >> 30} GiB of holes, counting up to {path}"
            )
        self._room -= max(member.size, tarfile.BLOCKSIZE)
        if self._room < 0:
            raise Refusal(f"its files are more than this disk has room for, counting up to {path}")

    def _add(self, folder: str, entry: Entry) -> None:
        self._run(
            "REPLACE INTO members VALUES (?, ?, ?)",
            [order_of(folder), order_of(entry.path), json.dumps(entry)],
        )

    def _add_name(self, folder: str, path: str, link: str) -> None:
        """A hard link must lead to a file that came earlier, in the same sandbox."""
        home, first = _split(link)
        query = "SELECT entry FROM members WHERE folder = ? AND place = ?"
        row = self._run(query, [order_of(folder), order_of(first)]).fetchone()
        if home != folder or row is None or (entry := Entry._make(json.loads(row[0]))).kind != FILE:
            raise Refusal(
                f"{folder}/{path} is a hard link to {link}, which is not one of that sandbox's files"
            )
        self._add(folder, entry := entry._replace(target=entry.target or first))
        self._add(folder, entry._replace(path=path))

    def listing(self, packed: Packed) -> Listing:
        query = "SELECT entry FROM members WHERE folder = ? ORDER BY place"
        first_names: dict[object, str] = {}
        content = ""

        def rows() -> Iterator[Entry]:
            nonlocal content
            for (text,) in found:
                entry = Entry._make(json.loads(text))
                content = entry.content
                if entry.kind == FILE and entry.target:
                    same = entry.path.partition("/")[0], entry.target, entry.content
                    entry = entry._replace(target=first_names.setdefault(same, entry.path))
                yield entry

        with closing(self._run(query, [order_of(packed.folder)])) as found:
            return Listing.of(
                entry._replace(content=content) for entry in checked(rows(), (HOME_ROOT, WORKSPACE))
            )


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return cast(IO[bytes], archive.extractfile(member))


def _split(name: str) -> tuple[str, str]:
    """A sandbox's folder, and the path within it."""
    names = [part for part in name.split("/") if part not in ("", ".")] or [""]
    if name.startswith("/") or ".." in names:
        raise Refusal(f"{name[:200]} leads outside the archive")
    if len(name) > 2 * LONGEST_PATH or len(names) > DEEPEST + 2:
        raise Refusal(f"{name[:80]}... is over {LONGEST_PATH} characters long, or {DEEPEST} folders deep")
    return names[0], "/".join(names[1:])


def _sandboxes(index: Any) -> list[Packed]:
    if index is None:
        raise Refusal(f"it has no {INDEX}, so it was cut short, or `sandctl export` did not write it")
    try:
        if index["version"] > _VERSION:
            raise Refusal("it was written by a newer sandctl; upgrade this one")
        found = [
            Packed(one["key"], one["folder"], bool(one["initialised"]), one["tools"])
            for one in index["sandboxes"]
        ]
        texts = [
            text
            for one in found
            for text in (one.key, one.folder, *([] if one.tools is None else [*one.tools]))
        ]
        is_listed = all(isinstance(one.tools, list | None) for one in found)
        is_distinct = len({one.key for one in found}) == len({one.folder for one in found}) == len(found)
        if is_listed and is_distinct and all(isinstance(text, str) for text in texts):
            return found
    except (KeyError, TypeError):
        pass
    raise Refusal(f"its {INDEX} does not list each sandbox once, with its key and folder")
