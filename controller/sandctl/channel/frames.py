"""Splits what a sandbox sends into frames. It is untrusted, so no frame is waited for unless it could be valid."""

from collections.abc import Iterator

from sandctl.channel.resident import wire
from sandctl.errors import ProtocolError

_SIZES = {
    wire.STDOUT: range(wire.CHUNK + 1),
    wire.STDERR: range(wire.CHUNK + 1),
    wire.HELLO: range(1),
    wire.END: range(2, 1024),
    wire.SWEPT: range(1),
    wire.MOVE: range(1),
    wire.CREDIT: range(wire.AMOUNT.size, wire.AMOUNT.size + 1),
}


class FrameParser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def held(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yields kind, call number and payload."""
        buffer = self._buffer
        buffer += data
        while buffer:
            if buffer[0] not in _SIZES:
                raise ProtocolError("it sent bytes that are not a frame")
            if len(buffer) < wire.HEADER.size:
                return
            kind, number, size = wire.HEADER.unpack_from(buffer)
            if size not in _SIZES[kind]:
                raise ProtocolError(f"it announced a frame of {size} bytes, which is not allowed")
            if len(buffer) < (end := wire.HEADER.size + size):
                return
            payload = bytes(memoryview(buffer)[wire.HEADER.size : end])
            del buffer[:end]
            yield kind, number, payload
