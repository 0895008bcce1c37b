"""Files that only a container can reach. Every answer is checked, since the sandbox could forge it."""

import json
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sandctl.channel.bootstrap import command
from sandctl.engine.exec_socket import socket_of
from sandctl.engine.framing import READ_SIZE, Splitter
from sandctl.engine.protocol import STDOUT, Engine
from sandctl.ids import ContainerId
from sandctl.trees.inside.entries import CHUNK, Entry, Refusal, Rules
from sandctl.trees.inside.serving import HEADER, frame
from sandctl.trees.inside.writing import Step
from sandctl.trees.listing import checked
from sandctl.trees.tree import Roots

_MODULES = ("entries", "cursor", "reading", "writing", "serving")
_LARGEST_FRAME = 8 * CHUNK
_SILENCE, _TICK = 120.0, 0.25
_KEPT_COMPLAINT = 400
_NOT_AS_ASKED = "the sandbox did not answer as it was asked"


class ContainerTree:
    def __init__(
        self, engine: Engine, container_id: ContainerId, roots: Roots, tick: Callable[[], None]
    ) -> None:
        self._roots = roots
        self._tick = tick
        self._process = engine.exec(container_id, command("sandctl.trees.inside", _MODULES), cwd="/")
        self._socket, early = socket_of(self._process)
        self._socket.setblocking(False)
        self._splitter, self._received, self._complaint = Splitter(), bytearray(), b""
        self._has_ended = False
        self._take(early)

    def scan(self, rules: Rules) -> Iterator[Entry]:
        def rows() -> Iterator[object]:
            for batch in self._answer():
                if not (isinstance(batch, list) and batch):
                    raise Refusal(_NOT_AS_ASKED)
                yield from batch

        self._send(frame(["scan", self._roots, [rules.patterns, rules.mounts]]))
        return checked(rows(), self._roots)

    def read(self, files: Sequence[tuple[str, int]]) -> Iterator[bytes | bool]:
        self._send(frame(["read", self._roots, files]))
        answer = self._answer()
        for _, left in files:
            while isinstance(value := next(answer, None), bytes) and 0 < len(value) <= min(left, CHUNK):
                left = left - CHUNK if len(value) == CHUNK else 0
                yield value
            if not isinstance(value, bool):
                raise Refusal(_NOT_AS_ASKED)
            yield value
        _require_end(answer)

    def change(self, steps: Iterator[Step | bytes]) -> None:
        gathered = bytearray(frame(["change", self._roots, None]))
        for step in steps:
            gathered += frame(step)
            if len(gathered) >= READ_SIZE:
                if not self._send(bytes(gathered)):
                    break
                gathered.clear()
        else:
            self._send(bytes(gathered) + frame(None))
        _require_end(self._answer())

    def _answer(self) -> Iterator[Any]:
        while True:
            is_data, size = HEADER.unpack(self._bytes(HEADER.size))
            try:
                if size > _LARGEST_FRAME:
                    raise ValueError
                value = self._bytes(size) if is_data else json.loads(self._bytes(size))
            except (ValueError, RecursionError):
                raise self._failure() from None
            if value is None:
                return
            if isinstance(value, str):
                raise Refusal(value[:1000])
            yield value

    def _bytes(self, size: int) -> bytes:
        while len(self._received) < size:
            if self._has_ended:
                raise self._failure()
            self._wait(to_write=False)
        taken = bytes(self._received[:size])
        del self._received[:size]
        return taken

    def _failure(self) -> Refusal:
        said = (self._complaint or bytes(self._received[:_KEPT_COMPLAINT])).decode(errors="replace").strip()
        return Refusal(
            "its files can be reached only from inside, where sandctl's program did not run to its end. "
            f"The image needs python3, and the container must stay up ({said or 'it said nothing'})"
        )

    def _send(self, data: bytes) -> bool:
        """Returns False if the program has stopped listening. Its answer then says why."""
        left = memoryview(data)
        while left and not (self._has_ended or self._received):
            if self._wait(to_write=True):
                try:
                    with suppress(BlockingIOError):
                        left = left[self._socket.send(left) :]
                except OSError:
                    break
        return not left

    def _wait(self, *, to_write: bool) -> bool:
        """Waits until something has been read (False), or until the socket can be written to (True)."""
        waiting, give_up_at = select.poll(), time.monotonic() + _SILENCE
        waiting.register(self._socket, select.POLLIN | select.POLLOUT * to_write)
        while time.monotonic() < give_up_at:
            self._tick()
            for _, ready in waiting.poll(_TICK * 1000):
                if ready == select.POLLOUT:
                    return True
                had = len(self._received)
                self._receive()
                if self._has_ended or len(self._received) > had:
                    return False
        raise Refusal(f"the sandbox did not answer for {_SILENCE:.0f} s; stop it, and try again")

    def _receive(self) -> None:
        try:
            data = self._socket.recv(READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._has_ended = not data
        self._take(data)

    def _take(self, data: bytes) -> None:
        for stream, piece in self._splitter.feed(data):
            if stream == STDOUT:
                self._received += piece
            else:
                self._complaint = (self._complaint + piece)[-_KEPT_COMPLAINT:]

    def close(self) -> None:
        self._process.close()
        self._socket.close()


def _require_end(answer: Iterator[object]) -> None:
    if next(answer, None) is not None:
        raise Refusal(_NOT_AS_ASKED)
