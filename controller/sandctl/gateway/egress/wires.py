"""One end of a connection, plain or under TLS, and the HTTP that is spoken on it.

A read that is cancelled loses nothing, so a kept connection can be watched between its requests.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any, Protocol

import h11

from sandctl.engine.framing import READ_SIZE
from sandctl.gateway.relay import send
from sandctl.waiting import readable

_LONGEST_HEAD = 64 * 1024


class Wire(Protocol):
    async def receive(self) -> bytes:
        """Returns b"" at the end of the stream."""

    async def send(self, data: bytes) -> None: ...

    async def finish(self) -> None:
        """Tells the peer that the stream is complete, and was not cut short."""


class PlainWire:
    def __init__(self, connection: socket.socket, unread: bytes = b"") -> None:
        self.socket = connection
        self.unread = unread

    async def receive(self) -> bytes:
        await asyncio.sleep(0)  # a socket that is always ready would never let another sandbox have its turn
        while not self.unread:
            with suppress(BlockingIOError):
                return self.socket.recv(READ_SIZE)
            await readable(self.socket)
        data, self.unread = self.unread, b""
        return data

    async def send(self, data: bytes) -> None:
        await send(self.socket, data)

    async def finish(self) -> None:
        pass


class Peer:
    """One side of an HTTP conversation. `role` is the part that the proxy plays towards it."""

    def __init__(self, wire: Wire, role: type[h11.SERVER] | type[h11.CLIENT]) -> None:
        self.wire = wire
        self.http = h11.Connection(role, _LONGEST_HEAD)

    async def next(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.wire.receive())
        return event

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self.wire.send(data)
