"""A WebSocket. What the server says is masked message by message, so that none waits for the next."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from wsproto.connection import Connection, ConnectionType
from wsproto.events import CloseConnection, Event, Message, Ping, Pong
from wsproto.utilities import ProtocolError

from sandctl.gateway.credentials.rewriting import Masker, Masks, masked
from sandctl.gateway.egress.wires import Peer


class MaskedFrames:
    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._masker = Masker(masks)
        self._reader, self._writer = Connection(ConnectionType.CLIENT), Connection(ConnectionType.SERVER)

    def feed(self, data: bytes) -> bytes:
        self._reader.receive_data(data)
        return b"".join(self._writer.send(self._masked(event)) for event in self._reader.events())

    def _masked(self, event: Event) -> Event:
        if isinstance(event, Message):
            is_text = isinstance(event.data, str)
            data = self._masker.feed(event.data.encode() if is_text else bytes(event.data))
            data += self._masker.finish() if event.message_finished else b""
            return replace(event, data=data.decode() if is_text else data)
        # Control frames have little room, so their masks are cut to fit.
        if isinstance(event, Ping | Pong):
            return replace(event, payload=masked(bytes(event.payload), self._masks, same_length=True))
        if isinstance(event, CloseConnection) and event.reason:
            return replace(
                event, reason=masked(event.reason.encode(), self._masks, same_length=True).decode()
            )
        return event


async def carry(client: Peer, server: Peer, masks: Masks) -> None:
    async def one_way(source: Peer, sink: Peer, frames: MaskedFrames | None) -> None:
        data = source.http.trailing_data[0]
        with suppress(OSError, ProtocolError):
            while data := data or await source.wire.receive():
                await sink.wire.send(frames.feed(data) if frames else data)
                data = b""
        for way in ways:
            way.cancel()

    async with asyncio.TaskGroup() as group:
        ways = [
            group.create_task(one_way(client, server, None)),
            group.create_task(one_way(server, client, MaskedFrames(masks) if masks else None)),
        ]
