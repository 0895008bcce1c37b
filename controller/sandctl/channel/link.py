"""The host's end of the stream: many calls over one exec.

Neither reading nor writing it ever waits for a caller. So no caller waits for another, and none
can be stuck in a write to a sandbox that has stopped reading.
"""

import asyncio
import itertools
import json
import marshal
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from sandctl.channel.duplex import Duplex
from sandctl.channel.frames import FrameParser
from sandctl.channel.resident import wire
from sandctl.engine.protocol import STDOUT
from sandctl.errors import OutcomeUnknown, ProtocolError
from sandctl.waiting import Changes

_MOST_UNREAD = wire.WINDOW + wire.CHUNK + wire.FRAME_COST
_FRAMES_A_TURN = 200
_KEPT_COMPLAINT = 1024
_BULK = 4096


def _plain(value: Any) -> Any:
    """`marshal` refuses or garbles subclasses, such as a caller's StrEnum or NumPy string, so they become the base type."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bool):
        return value
    return int(value) if isinstance(value, int) else float(value) if isinstance(value, float) else value


class Link:
    def __init__(self, streams: Duplex, on_loss: Callable[[list["Call"]], Awaitable[None]]) -> None:
        """`on_loss` is given the calls in flight, where the stream ends without the host having closed it."""
        self._streams = self._outward = self._inward = streams
        self._lifeline: asyncio.Task[None] | None = None
        self._on_loss = on_loss
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self._changes = Changes()
        self._greeted = False
        self.complaint = b""
        """The last output that came in place of a greeting."""
        self.error: OutcomeUnknown | None = None
        self.heard_at = time.monotonic()
        self.reading = asyncio.create_task(self._read())

    async def greeted(self, patience: float) -> bool:
        await self._changes.until(lambda: self._greeted or self.error, patience)
        return self._greeted

    def open(self, request: dict[str, Any], patience: float | None = None) -> "Call":
        """`patience` bounds each wait on the call."""
        call = Call(self, next(self._numbers) & 0xFFFFFFFF, request, patience)
        if self.error is None:
            self._calls[call.number] = call
            self.send(wire.OPEN, call.number, marshal.dumps(_plain(request), wire.MARSHAL))
        else:
            call.fail(self.error)
        return call

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._outward.send(wire.frame(kind, number, payload))

    def move(self, shortcut: Duplex) -> None:
        """Moves the stream to `shortcut`. Each side's last frame on the exec is MOVE, so running calls lose nothing."""
        self.send(wire.MOVE, 0)
        self._outward = shortcut
        if self.error:
            shortcut.close()

    async def _end_with_exec(self) -> None:
        while await self._streams.read():
            await asyncio.sleep(0)
        self._inward.end_output()

    async def _read(self) -> None:
        try:
            try:
                await self._deliver_all()
            except ProtocolError as problem:
                self.lose(
                    ProtocolError(f"the connection to the sandbox was closed, because {problem.reason}")
                )
            self.lose(OutcomeUnknown("the connection to the sandbox ended"))
            if self._calls:
                await self._on_loss(list(self._calls.values()))
        finally:
            self.close()

    async def _deliver_all(self) -> None:
        parser, count = FrameParser(), 0
        while chunk := await self._inward.read():
            if not self._greeted:
                self.complaint = (self.complaint + chunk[1])[-_KEPT_COMPLAINT:]
            for kind, number, payload in parser.feed(chunk[1]) if chunk[0] == STDOUT else ():
                self.heard_at = time.monotonic()
                self._deliver(kind, number, payload)
                if (count := count + 1) % _FRAMES_A_TURN == 0:
                    await asyncio.sleep(0)  # other sandboxes share the loop

    def _deliver(self, kind: int, number: int, payload: bytes) -> None:
        if kind == wire.HELLO and not self._greeted:
            self._greeted = True
            self._changes.notify()
            return
        if kind == wire.MOVE and self._inward is not self._outward:
            self._inward, self._lifeline = self._outward, asyncio.create_task(self._end_with_exec())
            return
        if (call := self._calls.get(number)) is None:
            raise ProtocolError("it answered a call that was never made")
        call.receive(kind, payload)
        if kind == wire.END:
            del self._calls[number]

    def lose(self, error: OutcomeUnknown) -> OutcomeUnknown:
        """Closes the streams, and returns the link's first error. Its calls fail once `on_loss` has dealt with them."""
        self.error = self.error or error
        self._streams.close()
        self._outward.close()
        self._changes.notify()
        return self.error

    def close(self) -> None:
        error = self.lose(OutcomeUnknown("the connection to the sandbox was closed"))
        while self._calls:
            self._calls.popitem()[1].fail(error)


class Call:
    """One task may read while another writes, and any may cancel."""

    def __init__(self, link: Link, number: int, request: dict[str, Any], patience: float | None) -> None:
        self.number = number
        self.request = request
        self._link = link
        self._patience = patience
        self._changes = Changes()
        self._unread: deque[tuple[int, bytes]] = deque()
        self._outstanding = 0
        self._owed = 0
        self._credit = wire.WINDOW
        self._swept = False
        self._abandoned = False
        self._error: OutcomeUnknown | None = None
        self.result: dict[str, Any] | None = None

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == wire.END:
            self.result = _result(payload)
        elif kind == wire.SWEPT:
            self._swept = True
        elif kind == wire.CREDIT:
            self._credit += wire.AMOUNT.unpack(payload)[0]
            if self._credit > wire.WINDOW:
                raise ProtocolError("it gave back credit that it never had")
        elif kind in (wire.STDOUT, wire.STDERR):
            self._outstanding += len(payload) + wire.FRAME_COST
            if self._outstanding > _MOST_UNREAD:
                raise ProtocolError("it sent more than it was asked for")
            if not self._abandoned:
                self._unread.append((kind, payload))
        else:
            raise ProtocolError("it sent a frame out of turn")
        self._changes.notify()

    def fail(self, error: OutcomeUnknown) -> None:
        self._error = error
        self._changes.notify()

    def _over(self) -> bool:
        return self.result is not None or self._error is not None

    async def _await(self, condition: Callable[[], object]) -> None:
        if not await self._changes.until(lambda: condition() or self._over(), self._patience):
            self._error = OutcomeUnknown(f"the sandbox did not answer for {self._patience:.0f}s")

    async def read(self) -> tuple[int, bytes] | None:
        await self._await(lambda: self._unread)
        if not self._unread:
            if self._error is not None and self.result is None:
                raise type(self._error)(self._error.reason)  # a copy, since one error may end many calls
            return None
        stream, data = self._unread.popleft()
        pieces, size = [data], len(data)
        # A reader that is behind gets more at once, since each piece may cost it a trip between threads.
        while _BULK <= size < wire.REFUND_AT and self._unread and self._unread[0][0] == stream:
            if not self._unread[0][1]:
                break
            pieces.append(self._unread.popleft()[1])
            size += len(pieces[-1])
        self._owed += size + wire.FRAME_COST * len(pieces)
        if self._owed >= wire.REFUND_AT and not self._over():
            self._link.send(wire.CREDIT, self.number, wire.AMOUNT.pack(self._owed))
            self._outstanding, self._owed = self._outstanding - self._owed, 0
        return stream, b"".join(pieces)

    async def write(self, data: bytes) -> bool:
        """Sends input. Returns False if the call has ended, and takes no more."""
        for start in range(0, len(data), wire.CHUNK):
            await self._await(lambda: self._credit > 0)
            if self._over():
                return False
            piece = data[start : start + wire.CHUNK]
            self._credit -= len(piece) + wire.FRAME_COST
            self._link.send(wire.INPUT, self.number, piece)
        return True

    def close_stdin(self) -> None:
        self._link.send(wire.INPUT_END, self.number)

    async def cancel(self, *, abandon: bool, patience: float) -> bool:
        """Cancels the call, and returns whether the sandbox confirmed that in time."""
        if abandon:
            self._abandoned = True
            self._unread.clear()
        if self.result is not None:
            return True
        self._link.send(wire.ABANDON if abandon else wire.CANCEL, self.number)
        return await self._changes.until(lambda: self._swept or self._over(), patience)


def _result(payload: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        result = json.loads(payload)
        if (
            isinstance(result, dict)
            and isinstance(result.get("code", 0), int)
            and isinstance(result.get("errno", ""), str)
            and all(isinstance(result.get(name, {}), dict) for name in ("before", "after"))
        ):
            return result
    raise ProtocolError("it sent a result that can't be read")
