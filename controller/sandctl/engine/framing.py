"""Docker's way of sending two streams over one socket: a header of stream and length, then the bytes."""

import struct

HEADER = struct.Struct(">BxxxI")
# More than this at once would have the allocator map fresh memory for every read.
READ_SIZE = 120 * 1024


class Splitter:
    """Splits the bytes by stream, holding back only a partial header. A terminal has one stream, and no headers."""

    def __init__(self, *, tty: bool = False) -> None:
        self._header = b""
        self._stream = 1
        self._left = 2**63 if tty else 0

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        pieces, at = [], 0
        while at < len(data):
            if self._left:
                piece = data[at : at + self._left]
                self._left -= len(piece)
                pieces.append((self._stream, piece))
            else:
                piece = data[at : at + HEADER.size - len(self._header)]
                self._header += piece
                if len(self._header) == HEADER.size:
                    stream, self._left = HEADER.unpack(self._header)
                    # A third stream carries the engine's own errors, which count as stderr.
                    self._stream, self._header = 1 if stream == 1 else 2, b""
            at += len(piece)
        return pieces
