"""The SQLite file. Reading and writing have a connection each, so that no read waits for a writer."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from sandctl.errors import StateError
from sandctl.store import headroom
from sandctl.store.backlog import Backlog, Values, Write, backlogs
from sandctl.store.disk import DiskFull, is_full
from sandctl.store.locks import Lock
from sandctl.store.schema import missing_migrations

PATIENCE = 9.0
_ATTEMPT_SECONDS = 0.25
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_Work = Callable[[sqlite3.Connection], list[Any]]


class _Busy(StateError):
    def __init__(self, path: str) -> None:
        super().__init__(f"another process keeps {path} locked; if a sandctl is suspended, resume or end it")


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: str) -> sqlite3.Connection:
    if path != ":memory:":
        headroom.leave_log_if_full(path)
    return sqlite3.connect(path, timeout=_ATTEMPT_SECONDS, isolation_level=None, check_same_thread=False)


class _Side:
    """A connection that threads take turns to use. `inode` identifies the file that it was opened on."""

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.connection: sqlite3.Connection | None = None
        self.inode: int | None = None

    def close(self) -> None:
        with self.turn:
            if self.connection is not None:
                self.connection.close()
                self.connection = None


class Database:
    """A file that doesn't exist reads as empty. Without `writable`, none is made or set aside."""

    def __init__(self, path: str, *, writable: bool) -> None:
        self.on_damage: Callable[[str], None] = lambda what_was_done: None
        self._damaged: int | None = None
        self._path = path
        self._writable = writable
        self._reader, self._writer = _Side(), _Side()
        self._backlog = Backlog(path, self._store_batch)

    def run(self, statement: str, values: Values = ()) -> list[Any]:
        """Whatever does not start with SELECT is a write, and gives up after `PATIENCE`."""
        side = self._reader if statement.startswith("SELECT") or not self._writable else self._writer
        return self._patiently(side, lambda opened: opened.execute(statement, values).fetchall(), PATIENCE)

    def write_later(self, statement: str, values: Values = ()) -> None:
        """Never blocks or fails. Use it only for writes that may be lost; a later `run` may be stored first."""
        if self._writable:
            self._backlog.add((statement, values))

    def flush(self, timeout: float) -> bool:
        """Waits until this process's `write_later` calls are stored. Returns False if time ran out."""
        deadline = time.monotonic() + timeout
        return all(b.flush(deadline - time.monotonic()) for b in backlogs() if b.path == self._path)

    def compact(self) -> None:
        """Rewrites the file and empties its log, since both keep what was deleted until its room is used again."""

        def empty_log(connection: sqlite3.Connection) -> list[Any]:
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise BlockingIOError
            headroom.lengthen_log(self._path)
            return []

        self.run("VACUUM")
        self._patiently(self._writer, empty_log, PATIENCE)

    def close(self) -> None:
        self._backlog.close()
        self._reader.close()
        self._writer.close()

    def _store_batch(self, batch: list[Write]) -> bool:
        def store(connection: sqlite3.Connection) -> list[Any]:
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                for write in batch:
                    with suppress(ValueError, OverflowError):  # a value that SQLite can't hold
                        connection.execute(*write)
            with suppress(sqlite3.Error):  # the batch is stored, and may have used up the free pages
                headroom.prepare_to_write(connection, self._path)
            return []

        if is_full(self._path):  # new rows would use up the room that is kept for other writes
            batch = [write for write in batch if not write[0].startswith(("INSERT", "CREATE"))]
        try:
            self._patiently(self._writer, store, _ATTEMPT_SECONDS)
        except StateError as error:
            return not isinstance(error, _Busy)
        return True

    def _patiently(self, side: _Side, work: _Work, patience: float) -> list[Any]:
        deadline = time.monotonic() + patience
        if not side.turn.acquire(timeout=patience):
            raise _Busy(self._path)
        try:
            while True:
                with suppress(BlockingIOError):
                    return self._attempt(side, work)
                if time.monotonic() > deadline:
                    raise _Busy(self._path)
                time.sleep(0.002)
        finally:
            side.turn.release()

    def _attempt(self, side: _Side, work: _Work) -> list[Any]:
        """Raises BlockingIOError where another process is in the way."""
        try:
            try:
                return work(self._connected(side))
            except sqlite3.DatabaseError as error:
                if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    self._set_aside(side)
                elif _code(error) not in _NO_ROOM:
                    raise
                elif side is self._writer and side.connection:
                    headroom.rewind_log(side.connection)
                else:
                    side.close()
            return work(self._connected(side))
        except BlockingIOError:
            raise
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, sqlite3.Error) and _code(error) == sqlite3.SQLITE_BUSY:
                raise BlockingIOError from None
            if isinstance(error, sqlite3.Error) and _code(error) in _NO_ROOM and is_full(self._path):
                raise DiskFull.at(self._path, str(error)) from None
            raise StateError(
                f"can't use the ledger {self._path} ({error}); check that its disk has room, and is yours"
            ) from None

    def _set_aside(self, side: _Side) -> None:
        """Moves a damaged ledger away. It can be rebuilt from the engine and the slots."""
        side.close()
        if not self._writable:
            self._damaged = side.inode
            self.on_damage("it is read as empty until a command that writes sets it aside")
            return
        with self._alone():
            if self._inode() == side.inode:  # or another process has seen to it
                os.rename(self._path, aside := f"{self._path}.damaged-{time.time():.0f}")
                self.on_damage(f"it was moved to {aside}, and is rebuilt; no sandbox or workspace is lost")

    @contextmanager
    def _alone(self) -> Iterator[None]:
        lock = Lock(os.path.join(os.path.dirname(self._path), "locks", "instance", "ledger"))
        if not lock.acquire(wait=False):
            raise BlockingIOError
        with lock:
            yield

    def _inode(self) -> int | None:
        with suppress(FileNotFoundError):
            return os.stat(self._path).st_ino
        return None

    def _connected(self, side: _Side) -> sqlite3.Connection:
        # A file that is deleted while open would otherwise be used by this process alone.
        if (inode := self._inode()) != side.inode or side.connection is None:
            side.close()
            side.inode = inode
            side.connection = self._open_to_write() if side is self._writer else self._open_to_read()
        elif side is self._writer:
            headroom.prepare_to_write(side.connection, self._path)
        return side.connection

    def _open_to_write(self) -> sqlite3.Connection:
        with self._alone(), ExitStack() as on_failure:
            if self._inode() is None:
                for leftover in ("-wal", "-shm"):
                    with suppress(FileNotFoundError):
                        os.unlink(self._path + leftover)
                os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            self._writer.inode = self._inode()
            connection = on_failure.enter_context(closing(_connect(self._path)))
            missing = missing_migrations(connection, self._path)
            connection.executescript("PRAGMA synchronous = NORMAL")
            headroom.prepare_to_write(connection, self._path)
            for script in missing:
                connection.executescript(script)
            on_failure.pop_all()
            return connection

    def _open_to_read(self) -> sqlite3.Connection:
        """A file that is missing or of an older version is read through a copy that is up to date."""
        with ExitStack() as unless_used:
            original = None
            if self._reader.inode not in (None, self._damaged):
                original = unless_used.enter_context(closing(_connect(self._path)))
                if not missing_migrations(original, self._path):
                    headroom.lengthen_log(self._path)  # it may be this connection that keeps the log
                    unless_used.pop_all()
                    return original
                self._reader.inode = -1  # so that the next read looks again
            copy = _connect(":memory:")
            if original and original.execute("PRAGMA user_version").fetchone()[0]:
                original.backup(copy)
        for script in missing_migrations(copy, self._path):
            copy.executescript(script)
        return copy
