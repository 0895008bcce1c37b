"""The engine's execs, for coroutines."""

import asyncio
import socket
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sandctl.core import Core
from sandctl.engine.exec_socket import socket_of
from sandctl.engine.framing import READ_SIZE, Splitter
from sandctl.engine.protocol import Engine, Exec
from sandctl.errors import EngineError
from sandctl.ids import ContainerId
from sandctl.waiting import Changes
from sandctl_policy.paths import SANDBOX_HOME

# Each takes one of the core's few threads, and other sandboxes need some too.
_STARTS_AT_ONCE = 4
# Another user must not be led by what the sandbox's own can write: its home, or the end of its PATH.
_AS_ANOTHER = f"""
set -f; IFS=:; kept=
for part in $PATH; do case $part in {SANDBOX_HOME}/*) ;; *) kept=$kept:$part;; esac; done
PATH=${{kept#:}}; unset IFS
if [ -z "$0" ]; then
  HOME=/
  while read -r key value rest; do [ "$key" != Uid: ] || own=$value; done </proc/self/status
  [ ! -r /etc/passwd ] ||
    while IFS=: read -r name x id group about home rest; do [ "$id" != "$own" ] || HOME=$home; done </etc/passwd
fi
program=$(PATH=/usr/local/bin:/usr/bin:/bin command -v "$1") || exit 127
shift; exec "$program" "$@"
"""


class Execs:
    """Starts them in one container. A caller that is cancelled meanwhile would lose its process, so none may be."""

    def __init__(
        self, core: Core, engine: Engine, container_id: ContainerId, user: str | None = None
    ) -> None:
        self._user = user
        self._core = core
        self._engine = engine
        self._container_id = container_id
        self._turns = asyncio.Semaphore(_STARTS_AT_ONCE)

    async def start(
        self, argv: Sequence[str], env: Mapping[str, str] | None = None, *, tty: bool = False
    ) -> "Streams":
        if self._user:
            argv = ["/bin/sh", "-c", _AS_ANOTHER, "given" * ("HOME" in (env or ())), *argv]
        async with self._turns:
            process = await self._core.blocking(
                self._engine.exec, self._container_id, argv, env=env, cwd="/", tty=tty, user=self._user
            )
        try:
            return Streams(self._core, process, tty)
        except BaseException:
            process.close()
            raise


class Streams:
    """One exec. A failure to write loses none of its output, as it would with asyncio's own streams."""

    def __init__(self, core: Core, process: Exec, tty: bool) -> None:
        self._core = core
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._socket, early = socket_of(process, tty=tty)
        self._descriptor = self._socket.fileno()
        self._splitter = Splitter(tty=tty)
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
        """False where it takes no more."""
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

    async def resize(self, rows: int, columns: int) -> None:
        with suppress(EngineError):
            await self._core.blocking(self._process.resize, rows, columns)

    async def exit_code(self) -> int | None:
        """After the output has ended. None where it is not known."""
        with suppress(EngineError):
            return await self._core.blocking(self._process.exit_code)
        return None

    def close(self) -> None:
        """Lets go of the stream. The process is not ended."""
        if not self._closed:
            self._closed = self._output_ended = self._input_ended = True
            self._unread.clear()
            self._listen(False)
            self._stop_sending()
            self._changes.notify()
            self._process.close()
            self._socket.close()
