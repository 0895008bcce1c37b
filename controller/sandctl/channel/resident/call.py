"""One call's side of the stream, as the task that serves it sees it."""

from __future__ import annotations

from collections import deque

from sandctl.channel.resident import wire

TYPE_CHECKING = False  # `typing` costs a megabyte and several milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    Request = dict[str, Any]
    Wait = tuple[list[int], list[int], float | None]
    """Descriptors to read, descriptors to write, and a timeout. A frame or a child's exit also ends it."""
    Task = Generator[Wait, set[int], dict[str, Any]]
    Steps = Generator[Wait, set[int], None]

FOR_HOST: Wait = ([], [], None)
BRIEFLY: Wait = ([], [], 0)


class Call:
    def __init__(self, number: int, outbox: list[bytes]) -> None:
        self.number = number
        self.credit: float = wire.WINDOW
        self.inbox: deque[bytes] = deque()
        self.input_ended = False
        self.cancelled = False
        self.abandoned = False
        self._outbox = outbox
        self._owed = 0

    def signal(self, kind: int, payload: bytes = b"") -> None:
        self._outbox.append(wire.frame(kind, self.number, payload))

    def send(self, kind: int, data: bytes) -> None:
        if not self.abandoned:
            self.credit -= len(data) + wire.FRAME_COST
            self.signal(kind, data)

    def send_in_turn(self, data: bytes) -> Steps:
        while self.credit <= 0:
            yield FOR_HOST
        self.send(wire.STDOUT, data)

    def take(self) -> bytes:
        data = self.inbox.popleft()
        self._owed += len(data) + wire.FRAME_COST
        if self._owed >= wire.REFUND_AT:
            self.signal(wire.CREDIT, wire.AMOUNT.pack(self._owed))
            self._owed = 0
        return data

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == wire.INPUT:
            self.inbox.append(payload)
        elif kind == wire.INPUT_END:
            self.input_ended = True
        elif kind == wire.CREDIT:
            self.credit += wire.AMOUNT.unpack(payload)[0]
        elif kind == wire.CANCEL:
            self.cancelled = True
        elif kind == wire.ABANDON:
            self.cancelled = self.abandoned = True
            self.credit = float("inf")
