"""One sandbox's snapshots, as a SQLite file. Each change is a transaction, so a kill leaves the rest whole.

Everything is an object, compressed with zstd, under its SHA-256: a file's chunks, a listing's pages, and the list of those pages.
"""

import hashlib
import os
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress

import zstandard

from sandctl.errors import SnapshotNotFound, StorageError
from sandctl.store.disk import private_folder
from sandctl.trees.inside.entries import CHUNK, Entry
from sandctl.trees.listing import Listing
from sandctl.trees.results import Snapshot
from sandctl_policy.units import format_size

_VERSION = 1
_SCHEMA = f"""
PRAGMA page_size = 8192;
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE objects (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE snapshots (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    name TEXT UNIQUE,
    created_at REAL NOT NULL,
    size INTEGER NOT NULL,
    pages TEXT NOT NULL,
    project BLOB,
    held INTEGER NOT NULL DEFAULT 0
);
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_DIGEST, _LEVEL, _LARGEST_OBJECT = 64, 1, 64 * 1024**2
_ALLOWANCE, _ROW_COST = 16 * 1024**2, 100
_RESERVE, _RESERVED_SHARE = 1024**3, 0.05
# Giving pages back needs room for a journal, so it is done a few at a time.
_VACUUM_PAGES = 2000


class Damaged(StorageError):
    """Part of the store is not what was written."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digests_in(joined: str) -> list[str]:
    return [joined[at : at + _DIGEST] for at in range(0, len(joined), _DIGEST)]


def footprint(entries: Iterable[Entry]) -> int:
    """Roughly the room that the entries take on a disk. A hard-linked file counts once, and holes do not count."""
    hole = digest_of(bytes(CHUNK))
    files = (entry for entry in entries if not entry.first_name)
    return sum(entry.size - CHUNK * digests_in(entry.content).count(hole) for entry in files)


def spare_room(folder: str) -> int:
    """How many bytes may be written to the folder's disk. A reserve is left for the host."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(_RESERVE, int(disk.total * _RESERVED_SHARE))


class Store:
    def __init__(self, connection: sqlite3.Connection, path: str, most: int | None) -> None:
        self._connection = connection
        self._run = connection.execute
        self._path = path
        self._most = most
        self._allowance = 0
        self._compress = zstandard.ZstdCompressor(_LEVEL).compress
        self._decompress = zstandard.ZstdDecompressor().decompress

    @property
    def size(self) -> int:
        pages = (
            self._run("PRAGMA page_count").fetchone()[0] - self._run("PRAGMA freelist_count").fetchone()[0]
        )
        return int(pages * self._run("PRAGMA page_size").fetchone()[0])

    @contextmanager
    def changing(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def abandon(self) -> None:
        """Drops what has been written within `changing`."""
        self._connection.rollback()

    def require_fit(self, size: int) -> None:
        if self._most and size > self._most:
            raise StorageError(
                f"its snapshots would take up more than snapshots.maxSize ({format_size(self._most)}); raise that, "
                "add to snapshots.exclude, or remove some with `sandctl snapshot rm`"
            )

    def _take_room(self, size: int) -> None:
        if size > self._allowance:
            self.require_fit((held := self.size) + size)
            if (spare := spare_room(folder := os.path.dirname(self._path))) < size:
                raise StorageError(f"the disk that holds {folder} is nearly full; make room there")
            self._allowance = min(_ALLOWANCE, spare, self._most - held if self._most else spare)
        self._allowance -= size

    def _stored(self, digest: str) -> bytes | None:
        row = self._run("SELECT data FROM objects WHERE digest = ?", [bytes.fromhex(digest)]).fetchone()
        with suppress(zstandard.ZstdError, TypeError):
            if row and 0 <= zstandard.frame_content_size(row[0]) <= _LARGEST_OBJECT:
                return self._decompress(row[0])
        return None

    def has(self, digest: str) -> bool:
        return bool(self._run("SELECT 1 FROM objects WHERE digest = ?", [bytes.fromhex(digest)]).fetchone())

    def put(self, data: bytes) -> str:
        """Stores a chunk and returns its digest. A stored copy that is damaged is replaced."""
        if self._stored(digest := digest_of(data)) != data:
            self._take_room(len(data := self._compress(data)) + _ROW_COST)
            self._run("INSERT OR REPLACE INTO objects VALUES (?, ?)", [bytes.fromhex(digest), data])
        return digest

    def get(self, digest: str) -> bytes:
        if (data := self._stored(digest)) is None or digest_of(data) != digest:
            raise _damaged(self._path, "some of what it held is missing or changed")
        return data

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        return map(self.get, digests_in(entry.content))

    def add(
        self, listing: Listing, now: float, name: str | None = None, project: str | None = None
    ) -> Snapshot:
        """`project` is the agent's own folder, if that was the workspace.

        An older snapshot with this name loses the name.
        """
        pages = self.put("".join(map(self.put, listing.pages)).encode())
        made = Snapshot(secrets.token_hex(6), name, now, listing.size)
        self._run("UPDATE snapshots SET name = NULL WHERE name = ?", [name])
        self._run(
            "INSERT INTO snapshots (id, name, created_at, size, pages, project) VALUES (?, ?, ?, ?, ?, ?)",
            [made.id, name, now, listing.size, pages, project and os.fsencode(project)],
        )
        return made

    def snapshots(self, only: str = "1") -> list[Snapshot]:
        """Oldest first."""
        rows = self._run(f"SELECT id, name, created_at, size FROM snapshots WHERE {only} ORDER BY number")
        return [Snapshot(*row) for row in rows]

    def expendable(self) -> list[Snapshot]:
        """The snapshots that count toward `snapshots.keep`, and may be removed for it."""
        return self.snapshots("name IS NULL AND NOT held")

    def hold(self, snapshots: Collection[Snapshot]) -> None:
        """Protects snapshots from `keep` until `let_go`, so that an interrupted restore can be run again or undone."""
        self._connection.executemany(
            "UPDATE snapshots SET held = 1 WHERE id = ?", [[s.id] for s in snapshots]
        )

    def let_go(self) -> None:
        self._run("UPDATE snapshots SET held = 0 WHERE held")

    def find(self, wanted: str) -> Snapshot:
        for snapshot in self.snapshots():
            if wanted in (snapshot.id, snapshot.name):
                return snapshot
        raise SnapshotNotFound(
            f"there is no snapshot {wanted[:100]!r}; `sandctl snapshot list` shows those that exist"
        )

    def project_of(self, snapshot: Snapshot) -> str | None:
        project = self._run("SELECT project FROM snapshots WHERE id = ?", [snapshot.id]).fetchone()[0]
        return os.fsdecode(project) if project else None

    def _pages_of(self, snapshot: Snapshot) -> list[str]:
        """The digest of the snapshot's list of pages, followed by the digest of each page."""
        top = self._run("SELECT pages FROM snapshots WHERE id = ?", [snapshot.id]).fetchone()[0]
        try:
            return [top, *digests_in(self.get(top).decode())]
        except (ValueError, TypeError):
            raise _damaged(self._path, "a snapshot's record is changed") from None

    def listing(self, snapshot: Snapshot) -> Listing:
        return Listing(list(map(self.get, self._pages_of(snapshot)[1:])), snapshot.size)

    def remove(self, snapshots: Collection[Snapshot]) -> None:
        with self.changing():
            self._connection.executemany("DELETE FROM snapshots WHERE id = ?", [[s.id] for s in snapshots])
            # Nobody can tell which objects a damaged snapshot needs, so all stay until it is removed too.
            with suppress(Damaged):
                needed = self._needed()
                self._connection.create_function("is_needed", 1, needed.__contains__)
                self._run("DELETE FROM objects WHERE NOT is_needed(digest)")
        with suppress(sqlite3.OperationalError):  # on a full disk; the next snapshot uses those pages
            while self._run("PRAGMA freelist_count").fetchone()[0]:
                self._connection.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")

    def _needed(self) -> set[bytes]:
        needed = set[bytes]()
        pages = set[str]()
        for snapshot in self.snapshots():
            top, *own = self._pages_of(snapshot)
            needed.add(bytes.fromhex(top))
            pages.update(own)
        for page in pages:
            chunks = (one for entry in Listing([self.get(page)], 0) for one in digests_in(entry.content))
            needed.update(map(bytes.fromhex, (page, *chunks)))
        return needed


def _damaged(path: str, how: str) -> Damaged:
    return Damaged(
        f"the snapshots in {path} are damaged ({how}); try another snapshot, restore that file from a backup, "
        "or move it away to start afresh"
    )


@contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise _damaged(path, str(error)) from None
        raise StorageError(f"can't use {path} ({error}); check that its disk has room") from None


@contextmanager
def open_store(path: str, most: int | None, *, to_add: bool = True) -> Iterator[Store]:
    """The caller holds the storage's lock. A missing file is created only with `to_add`."""
    if to_add:
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    is_there = to_add or (os.path.exists(path) and os.path.getsize(path) > 0)
    with (
        _translated(path),
        closing(sqlite3.connect(path if is_there else ":memory:", isolation_level=None)) as opened,
    ):
        if (version := opened.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
            raise StorageError(f"{path} was written by a newer sandctl; upgrade this one")
        # Zeroing would write a whole snapshot again, and its pages are given back to the disk anyway.
        opened.executescript("PRAGMA secure_delete = OFF;" + _SCHEMA * (version == 0))
        yield Store(opened, path, most)


@contextmanager
def scratch_store(folder: str) -> Iterator[tuple[Store, sqlite3.Connection]]:
    """A temporary store, for files on their way elsewhere. Its file is unlinked at once, so a kill leaves nothing."""
    descriptor, path = tempfile.mkstemp(dir=private_folder(folder), prefix=".new-")
    os.close(descriptor)
    with _translated(path), closing(sqlite3.connect(path, isolation_level=None)) as opened:
        try:
            opened.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA} BEGIN;")
        finally:
            os.unlink(path)
        yield Store(opened, path, None), opened
