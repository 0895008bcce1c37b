"""Bytes both ways between two sockets, for as long as the policy allows it."""

import asyncio
import fcntl
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sandctl.gateway.gate import Gate
from sandctl.waiting import readable, writable

CHUNK = 512 * 1024
_BULK = 32 * 1024
MOST_STREAMS = 256
_HALF_OPEN_PATIENCE = 300.0


async def receive(connection: socket.socket, most: int = CHUNK) -> bytes:
    # A socket that is always ready would never let another sandbox have its turn.
    await asyncio.sleep(0)
    return await asyncio.get_running_loop().sock_recv(connection, most)


async def send(connection: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, data)


class HalfOpen:
    """A deadline for a connection that one side has ended.

    The other may never notice, so it gets `patience` from its last sign of life.
    """

    def __init__(self, patience: float) -> None:
        self.deadline = asyncio.timeout(None)
        self._patience = patience

    def begin(self) -> None:
        if not self.deadline.expired():
            self.deadline.reschedule(asyncio.get_running_loop().time() + self._patience)

    def progress(self) -> None:
        if self.deadline.when() is not None:
            self.begin()


def _splice(source: socket.socket, sink: socket.socket, most: int) -> tuple[int, bytes] | None:
    """Moves what has arrived without copying it. Returns its size, and the part that the sink could not yet take.

    It returns None, and moves nothing, where the system can't do that.
    """
    if sys.platform != "linux":
        return None
    try:
        outlet, inlet = os.pipe()  # for this step alone, so that an idle connection holds no more descriptors
    except OSError:
        return None
    try:
        with suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, CHUNK)
        count, sent = os.splice(source.fileno(), inlet, most, flags=os.SPLICE_F_NONBLOCK), 0
        with suppress(BlockingIOError):
            sent = count and os.splice(outlet, sink.fileno(), count, flags=os.SPLICE_F_NONBLOCK)
        return count, os.read(outlet, count - sent) if sent < count else b""
    finally:
        os.close(outlet)
        os.close(inlet)


async def pass_on(source: socket.socket, sink: socket.socket, most: int = CHUNK, *, is_bulk: bool) -> int:
    """Returns how many bytes it passed, which is 0 at the source's end."""
    while is_bulk:
        await writable(sink)
        try:
            if (moved := _splice(source, sink, most)) is None:
                break
        except BlockingIOError:
            await readable(source)
        else:
            await send(sink, moved[1])
            return moved[0]
    await send(sink, data := await receive(source, most))
    return len(data)


def widen(connection: socket.socket) -> None:
    """Lets a Unix socket take a whole chunk at once. Unlike TCP's, its buffer does not grow by itself."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)


async def relay(sandbox: socket.socket, far: socket.socket) -> None:
    async def one_way(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            count = 0
            while count := await pass_on(source, sink, is_bulk=count >= _BULK):
                half_open.progress()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
        half_open.begin()

    widen(sandbox)
    half_open = HalfOpen(_HALF_OPEN_PATIENCE)
    async with half_open.deadline, asyncio.TaskGroup() as group:
        group.create_task(one_way(sandbox, far))
        group.create_task(one_way(far, sandbox))


@contextmanager
def only_while(gate: Gate, allowed: Callable[[], bool], on_revoked: Callable[[], None]) -> Iterator[None]:
    """Cancels the task at the first change of policy that makes `allowed` false."""
    task = asyncio.current_task()

    def follow() -> None:
        if task and not allowed():
            gate.followers.discard(follow)
            on_revoked()
            task.cancel()

    gate.followers.add(follow)
    try:
        yield
    finally:
        gate.followers.discard(follow)


def refusal_text(status: int, text: str) -> bytes:
    """The text is in the status line too, which is all that most clients show of a refused CONNECT."""
    body = f"sandctl: {text}".encode("ascii", "replace")
    head = b"HTTP/1.1 %d %s\r\nConnection: close\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n"
    return head % (status, body.partition(b"\n")[0][:300], len(body) + 1) + body + b"\n"


async def refuse(connection: socket.socket, status: int, text: str) -> None:
    await send(connection, refusal_text(status, text))
    await hang_up(connection)


async def hang_up(connection: socket.socket) -> None:
    connection.shutdown(socket.SHUT_WR)
    # Closing on unread bytes would reset the connection, and could take the answer with it.
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            while await receive(connection):
                pass
