"""A socket for coroutines. A failure to write loses none of its output, as it would with asyncio's own streams."""

import asyncio
import socket
from collections import deque
from contextlib import suppress

from sandctl.engine.framing import READ_SIZE, Splitter
from sandctl.waiting import Changes


class Duplex:
    def __init__(self, connection: socket.socket, early: bytes = b"", *, is_framed: bool = False) -> None:
        """`early` is what was already read from the socket. With `is_framed`, it carries the engine's two streams."""
        self._loop = asyncio.get_running_loop()
        self._socket = connection
        self._descriptor = connection.fileno()
        self._splitter = Splitter(tty=not is_framed)
        self._unread = deque(self._splitter.feed(early))
        self._unsent: deque[memoryview] = deque()
        self._changes = Changes()
        self._listening = self._congested = False
        self._output_ended = self._input_ended = self._closed = False

    async def read(self) -> tuple[int, bytes] | None:
        """The next output and its stream; None at the end, or once closed."""
        if not (self._unread or self._output_ended):
            self._listen(True)
            await self._changes.until(lambda: self._unread or self._output_ended)
        return self._unread.popleft() if self._unread else None

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._listening:
            self._loop.add_reader(self._descriptor, self._receive)
        elif self._listening and not wanted:
            self._loop.remove_reader(self._descriptor)
        self._listening = wanted

    def _receive(self) -> None:
        if self._unread:  # its reader is behind, so the process must wait
            self._listen(False)
            return
        try:
            data = self._socket.recv(READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._output_ended = True
            self._listen(False)
        self._unread += self._splitter.feed(data)
        self._changes.notify()

    def send(self, data: bytes) -> None:
        """It never waits, so its caller must bound what it sends."""
        if data and not self._input_ended:
            self._unsent.append(memoryview(data))
            if not self._congested:
                self._flush()

    async def write(self, data: bytes) -> bool:
        """Sends `data`, and waits until it has gone. Returns False if the far end takes no more."""
        self.send(data)
        await self._changes.until(lambda: not self._unsent)
        return not self._input_ended

    def _flush(self) -> None:
        try:
            while self._unsent:
                if rest := self._unsent[0][self._socket.send(self._unsent[0]) :]:
                    self._unsent[0] = rest
                else:
                    self._unsent.popleft()
            if self._input_ended:
                self._socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            if not self._congested:
                self._congested = True
                self._loop.add_writer(self._descriptor, self._flush)
            return
        except OSError:
            self._input_ended = True
        self._stop_sending()

    def _stop_sending(self) -> None:
        self._unsent.clear()
        if self._congested:
            self._congested = False
            self._loop.remove_writer(self._descriptor)
            self._changes.notify()

    def close_stdin(self) -> None:
        if not self._input_ended:
            self._input_ended = True
            self._flush()

    def end_output(self) -> None:
        """Stops receiving. What has already arrived can still be read."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        if not self._closed:
            self._closed = self._output_ended = self._input_ended = True
            self._unread.clear()
            self._listen(False)
            self._stop_sending()
            self._changes.notify()
            self._let_go()

    def _let_go(self) -> None:
        self._socket.close()
