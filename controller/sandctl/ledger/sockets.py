"""Unix sockets at any depth: an address holds about 100 bytes, and a state folder's path may not fit."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandctl.forking import keep_from_children
from sandctl.ledger.disk import remove_file

_LONGEST_ADDRESS = 100
_BACKLOG = 128


@contextmanager
def _address(path: str) -> Iterator[str]:
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS or not os.path.isdir("/proc/self/fd"):
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def listen(path: str, mode: int) -> socket.socket:
    """Replaces whatever is at `path`."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        remove_file(path)
        with _address(path) as address:
            listener.bind(address)
        os.chmod(path, mode)
        listener.listen(_BACKLOG)
        keep_from_children(listener)
    except OSError:
        listener.close()
        raise
    return listener


def identity(path: str) -> tuple[int, int] | None:
    """Tells one socket at `path` from the next, which may get the same inode."""
    with suppress(OSError):
        return (found := os.stat(path)).st_ino, found.st_mtime_ns
    return None


def connect(path: str, timeout: float | None) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        with _address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection
