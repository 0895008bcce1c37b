"""Connections inside the sandbox, carried over the stream.

A frame on STDERR says that one is made. An empty frame on STDOUT says that its far end has stopped writing.
"""

from __future__ import annotations

import errno
import fcntl
import os
from contextlib import suppress

from sandctl.channel.resident import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket

    from sandctl.channel.resident.call import Call, Request, Task

_NO_MORE_WRITES = 1
_turns: dict[str, int] = {}
_listeners: dict[str, socket.socket] = {}


def is_free(port: int) -> bool:
    import socket  # here and below, since most sandboxes never need it

    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        return True
    return False


def connect(call: Call, request: Request) -> Task:
    import socket

    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        try:
            connection = socket.socket(family)
        except OSError:
            continue
        with connection:
            connection.setblocking(False)
            if connection.connect_ex((host, request["port"])) not in (0, errno.EINPROGRESS):
                continue
            while not (yield [], [connection.fileno()], None):
                pass
            if not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return (yield from _carry(call, connection))
    raise OSError(errno.ECONNREFUSED, "refused")


def accept(call: Call, request: Request) -> Task:
    """The next connection to a socket that stands in for one of the host's."""
    import socket

    path = request["path"]
    if path not in _listeners:
        # Each of the host's processes has its own copy of this program, and one of them listens at a time.
        while not _take_turn(os.path.dirname(path)):
            yield [], [], 0.1
        _listeners[path] = listener = socket.socket(socket.AF_UNIX)
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
        listener.listen(128)
        listener.setblocking(False)
    listener = _listeners[path]
    while True:
        with suppress(BlockingIOError):
            connection, _ = listener.accept()
            break
        yield [listener.fileno()], [], None
    with connection:
        connection.setblocking(False)
        return (yield from _carry(call, connection))


def _take_turn(folder: str) -> bool:
    """The lock lasts until this program ends."""
    if folder not in _turns:
        _turns[folder] = os.open(folder, os.O_RDONLY)
    with suppress(BlockingIOError):
        fcntl.flock(_turns[folder], fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _carry(call: Call, connection: socket.socket) -> Task:
    call.send(wire.STDERR, b"+")
    unsent, reading, writing = memoryview(b""), True, True
    while True:
        with suppress(BlockingIOError):
            while writing and (unsent or call.inbox):
                unsent = unsent or memoryview(call.take())
                try:
                    unsent = unsent[connection.send(unsent) :]
                except (BrokenPipeError, ConnectionResetError):
                    writing = False
        if writing and call.input_ended and not unsent and not call.inbox:
            writing = False
            with suppress(OSError):
                connection.shutdown(_NO_MORE_WRITES)
        if not reading and not writing:
            return {}
        wanted = [connection.fileno()]
        if (
            (yield wanted if reading and call.credit > 0 else [], wanted if writing and unsent else [], None)
            and reading
            and call.credit > 0
        ):
            with suppress(BlockingIOError):
                call.send(wire.STDOUT, data := connection.recv(wire.CHUNK))
                reading = bool(data)
