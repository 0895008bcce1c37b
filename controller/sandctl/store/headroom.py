"""Keeps the ledger usable on a full disk.

Room that is freed goes to whatever filled the disk, so it is set aside inside SQLite's own files: free pages in the
database, and a log that is longer than it need be. The log lasts only while some process has the database open.
With none, the database is written in place until there is room again.
"""

import os
import sqlite3
from contextlib import closing, suppress

from sandctl.store.disk import is_full

_LOG_BYTES = 256 * 1024
_FREE_PAGES, _PAGE_BYTES = 16, 4096


def leave_log_if_full(path: str) -> None:
    """On a full disk, turns the write-ahead log off before the file is opened, since with a log even reading needs
    room.

    It has no effect while another connection uses the log.
    """
    if is_full(path):
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(path, timeout=0)) as connection:
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = MEMORY")


def lengthen_log(path: str) -> None:
    """Reserves room in the log, which is safe since SQLite ignores what lies past the last entry.

    A Mac lacks this call, and its file system would not reuse that room anyway.
    """
    with suppress(OSError):
        if hasattr(os, "posix_fallocate") and os.path.getsize(log := f"{path}-wal") < _LOG_BYTES:
            with open(log, "r+b") as file:
                os.posix_fallocate(file.fileno(), 0, _LOG_BYTES)


def prepare_to_write(connection: sqlite3.Connection, path: str) -> None:
    if is_full(path):
        if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
            connection.execute("PRAGMA journal_mode = MEMORY")
        return
    connection.execute("PRAGMA journal_mode = WAL")
    if connection.execute("PRAGMA freelist_count").fetchone()[0] < _FREE_PAGES:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            connection.execute(f"CREATE TABLE room AS SELECT zeroblob({2 * _FREE_PAGES * _PAGE_BYTES})")
            connection.execute("DROP TABLE room")
        connection.execute("PRAGMA wal_checkpoint")  # which is when the file grows
    lengthen_log(path)


def rewind_log(connection: sqlite3.Connection) -> None:
    """Lets the next write reuse the log's room. Raises BlockingIOError if another process is in the way."""
    if connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()[0]:
        raise BlockingIOError
