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
_LOOK_EVERY = 0.25
dialled: list[socket.socket] = []
_locks: dict[str, int] = {}
_listeners: dict[str, tuple[socket.socket, int]] = {}


def is_free(port: int) -> bool:
    import socket  # here and below, since most sandboxes never need it

    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        return True
    return False


def dial(call: Call, request: Request) -> Task:
    """Connects to the host, which may then move its stream here."""
    import socket

    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.WINDOW)
    connection.connect(request["path"])
    connection.send(request["token"].encode())
    connection.setblocking(True)
    dialled.append(connection)
    yield from ()
    return {}


def connect(call: Call, request: Request) -> Task:
    import socket

    if isinstance(request["port"], str):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(request["port"])
            return (yield from _carry(call, connection))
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
    path, connection = request["path"], None
    while True:
        if _is_in_charge(os.path.dirname(path), request["lead"]):
            _listen(path)
        listener = _listeners.get(path, (None, 0))[0]
        with suppress(BlockingIOError):
            connection = listener and listener.accept()[0]
        if connection:
            break
        yield [listener.fileno()] if listener else [], [], _LOOK_EVERY
    with connection:
        connection.setblocking(False)
        return (yield from _carry(call, connection))


def _listen(path: str) -> None:
    """Listens at `path`, unless it already does. It starts again if the socket was deleted or replaced."""
    import socket

    with suppress(FileNotFoundError):
        if os.lstat(path).st_ino == _listeners.get(path, (None, 0))[1]:
            return
    listener, temporary = socket.socket(socket.AF_UNIX), f"{path}.{os.getpid()}"
    with suppress(FileNotFoundError):
        os.unlink(temporary)  # left by an attempt that failed
    listener.bind(temporary)
    listener.listen(128)
    listener.setblocking(False)
    _listeners[path] = listener, os.lstat(temporary).st_ino
    os.rename(temporary, path)


def _is_in_charge(folder: str, lead: bool) -> bool:
    """Each of the host's processes has its own copy of this program, and one of them listens at a time.

    The watcher's goes first, since a connection ends with the process that carries it.
    """
    mark = os.path.join(folder, ".watcher")
    if lead:
        return _lock(mark, os.O_CREAT)
    with suppress(FileNotFoundError), open(mark) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return _lock(folder, 0)


def _lock(path: str, flags: int) -> bool:
    """Tries to take a lock, which lasts until this program ends."""
    if path not in _locks:
        _locks[path] = os.open(path, os.O_RDONLY | flags, 0o600)
    with suppress(BlockingIOError):
        fcntl.flock(_locks[path], fcntl.LOCK_EX | fcntl.LOCK_NB)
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
