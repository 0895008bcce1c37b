"""A thin client, as the command server sees it."""

import asyncio
import io
import os
import re
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TextIO, TypeVar

from sandctl.api.routing import Router
from sandctl.cli.console import ConsoleReporter
from sandctl.cli.invoker import Invoker
from sandctl.core import Core
from sandctl.errors import ManagerClosed
from sandctl.service import wire
from sandctl.service.policy_source import PolicySource
from sandctl.waiting import call_on_loop

T = TypeVar("T")
_CHOOSES_THE_INSTANCE = re.compile(
    r"HOME|KUBECONFIG|DOCKER_(HOST|CONTEXT|CONFIG)|XDG_(STATE_HOME|CONFIG_HOME|RUNTIME_DIR)|SANDCTL_(NAME|STATE_DIR)"
)


class Declined(BaseException):
    """The client must run the command itself.

    This is a BaseException, so that no command's error handler catches it.
    """


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes((await reader.readexactly(wire.HEADER_SIZE))[1:]))


class _Output(io.RawIOBase):
    def __init__(self, client: "RemoteInvoker", descriptor: int, is_terminal: bool) -> None:
        self._client, self._descriptor, self._is_terminal = client, descriptor, is_terminal

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, data: Any) -> int:
        self._client.send(self._descriptor, bytes(data))
        return len(data)


class RemoteInvoker(Invoker):
    router: Router

    def __init__(self, router: Router, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        self.router, self.environ, self.reporter = router, request["environ"], ConsoleReporter()
        self.is_admitted = False
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._input = SimpleQueue[bytes | None]()
        self._awaited: asyncio.Task[Any] | None = None
        self._has_gone = False
        self._streams = {
            descriptor: io.TextIOWrapper(
                io.BufferedWriter(_Output(self, descriptor, is_terminal)), encoding, "replace"
            )
            for descriptor, (encoding, is_terminal) in enumerate(request["streams"], 1)
        }

    def send(self, kind: int, payload: bytes = b"") -> None:
        """Sends a frame from any thread. It never waits for the client to read, so it is only for short messages."""
        call_on_loop(self._loop, self._send, kind, payload)

    def _send(self, kind: int, payload: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(kind, payload))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(OSError, EOFError):
                while True:
                    self._input.put(await read_frame(reader))
        finally:
            self._has_gone = True
            self._input.put(None)
            if self._awaited:
                self._awaited.cancel()

    def stream(self, descriptor: int) -> TextIO:
        return self._streams[descriptor]

    def stdin(self) -> Iterator[bytes]:
        while True:
            self.send(wire.WANT_INPUT)
            # The client has gone, and partial input must not look complete.
            if (data := self._input.get()) is None:
                raise BrokenPipeError
            if not data:
                return
            yield data

    async def write(self, core: Core, descriptor: int, data: bytes) -> None:
        self._send(descriptor, data)
        await self._writer.drain()

    def wait(self, core: Core, work: Coroutine[Any, Any, T]) -> T:
        async def until_it_goes() -> T:
            self._awaited = asyncio.create_task(work)
            if self._has_gone:
                self._awaited.cancel()
            result: T = await self._awaited
            return result

        try:
            return core.run(until_it_goes())
        except ManagerClosed:
            if self._has_gone:
                raise KeyboardInterrupt from None
            raise

    def admit(self, source: PolicySource) -> None:
        """Declines unless the client, on its own, would open this same instance and find its policy in force."""
        applied = self.router.state.applied.current().declared
        names = filter(_CHOOSES_THE_INSTANCE.fullmatch, {*os.environ, *self.environ})
        if not self.is_admitted and (
            not source.path == applied.path == self.router.controller.source.path
            or any(os.environ.get(name) != self.environ.get(name) for name in names)
            or any(applied.controller.source(key).template for key in ("name", "stateDir"))
            or source.differs_from(applied)
        ):
            raise Declined
        self.is_admitted = True

    def require_own_process(self) -> None:
        raise Declined
