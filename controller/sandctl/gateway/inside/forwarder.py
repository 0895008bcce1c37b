"""Brings a socket beside this file to a loopback port: `forwarder.py PORT NAME`.

It returns once the port is listening, by it or by an earlier run, and carries on in the background.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import sys
from contextlib import suppress

_CHUNK = 512 * 1024
_UNSERVED = b"nothing serves this sandbox's sockets; on the host, start `sandctl watch`, or run this under `sandctl exec`\n"
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(
    _UNSERVED
)
_pipe: list[int] = []
"""All connections share it, since each step leaves it empty."""


class _End:
    """One side of a connection. `pending` is what is still to be written to it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.other = self
        self.pending = memoryview(b"")
        self.ended = False

    @property
    def events(self) -> int:
        return (select.POLLOUT if self.pending else 0) | (
            0 if self.ended or self.other.pending else select.POLLIN
        )

    def advance(self) -> None:
        self._flush()
        if self.events & select.POLLIN:
            try:
                count, data = self._take()
            except BlockingIOError:
                return
            except OSError:
                count, data = 0, b""
            self.other.pending, self.ended = memoryview(data), not count
            self.other._flush()
            if self.ended:
                with suppress(OSError):
                    self.other.socket.shutdown(socket.SHUT_WR)

    def _take(self) -> tuple[int, bytes]:
        """Returns how much has come, and the part that is still to be sent on. The kernel moves the rest, uncopied."""
        if not _pipe:
            return len(data := self.socket.recv(_CHUNK)), data
        count, sent = os.splice(self.socket.fileno(), _pipe[1], _CHUNK, flags=os.SPLICE_F_NONBLOCK), 0
        with suppress(OSError):  # sending the rest will fail in the same way
            sent = count and os.splice(
                _pipe[0], self.other.socket.fileno(), count, flags=os.SPLICE_F_NONBLOCK
            )
        return count, os.read(_pipe[0], count - sent) if sent < count else b""

    def _flush(self) -> None:
        try:
            self.pending = self.pending[self.socket.send(self.pending) if self.pending else 0 :]
        except BlockingIOError:
            pass
        except OSError:  # it takes no more, but what it has said is still passed on
            self.pending, self.other.ended = memoryview(b""), True


def _accept(listener: socket.socket, name: str) -> list[_End]:
    try:
        client, _ = listener.accept()
    except OSError:
        return []
    host = socket.socket(socket.AF_UNIX)
    try:
        host.settimeout(5)
        host.connect(name)
    except OSError:
        with client, host, suppress(OSError):
            client.settimeout(1)
            client.recv(_CHUNK)
            client.sendall(_REFUSAL + _UNSERVED)
        return []
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ends = [_End(client), _End(host)]
    ends[0].other, ends[1].other = ends[1], ends[0]
    return ends


def _open_pipe() -> None:
    """Python before 3.10 can't splice, and a kernel or a seccomp profile may refuse to."""
    near, far = socket.socketpair()
    with near, far, suppress(OSError, AttributeError):
        near.send(b".")
        outlet, inlet = os.pipe()
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _CHUNK)
        if os.splice(far.fileno(), inlet, 1) and os.splice(outlet, far.fileno(), 1):
            _pipe.extend((outlet, inlet))


def _serve(listener: socket.socket, name: str) -> None:
    ends: dict[int, _End] = {}
    while True:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        for descriptor, end in ends.items():
            if end.events:
                poller.register(descriptor, end.events)
        for descriptor, _ in poller.poll():
            if descriptor == listener.fileno():
                ends.update({end.socket.fileno(): end for end in _accept(listener, name)})
            else:
                ends[descriptor].advance()
        for descriptor, end in list(ends.items()):
            if not (end.events or end.other.events):
                ends.pop(descriptor).socket.close()


def main(port: int, name: str) -> None:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("127.0.0.1", port))
        listener.listen(256)
    except OSError:
        return
    os.chdir(os.path.dirname(os.path.abspath(__file__)))
    if os.fork():
        return
    os.setsid()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    # So that a sweeping `kill` does not cut other commands' connections.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    listener.setblocking(False)
    _open_pipe()
    _serve(listener, name)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
