"""A command whose output is read as it comes."""

import asyncio
import weakref
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, Self

from sandctl.api.arguments import signal_of
from sandctl.api.calling import BlockingHandle, Handle, clean_up
from sandctl.api.chunks import Chunks
from sandctl.api.execution import Execution, Invocation
from sandctl.api.output import Output
from sandctl.api.routing import Router
from sandctl.channel.limits import LimitHit
from sandctl.channel.transport import feed
from sandctl.core import Core
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.errors import InvalidArgument, ManagerClosed
from sandctl.text import unfinished_character
from sandctl_policy.identity import SandboxKey


class AsyncStream(Handle):
    """A command that starts when it is awaited, entered or iterated. Closing it early ends all that it started."""

    def __init__(self, router: Router, key: SandboxKey, invocation: Callable[[], Invocation]) -> None:
        self._core = router.core
        self._router = router
        self._key = key
        self._invocation = invocation
        self._starting = asyncio.Lock()
        self._execution: Execution | None = None
        self._input_ended = False
        self._begun = {STDOUT: b"", STDERR: b""}

    @property
    def exit_code(self) -> int | None:
        """None until its output has been read to the end."""
        return self._execution.exit_code if self._execution else None

    @property
    def timed_out(self) -> bool:
        return self._execution is not None and self._execution.timed_out

    @property
    def limits(self) -> tuple[LimitHit, ...]:
        """The sandbox's limits that the command ran into. It is empty until the output has been read to the end."""
        return self._execution.limits if self._execution else ()

    async def write(self, data: bytes | str) -> bool:
        """Writes to the stdin of an `interactive` stream. Returns False if the command takes no more input."""
        with self._outliving_manager():
            return await self._core.awaited(self._write(data))
        return False

    async def close_stdin(self) -> None:
        with self._outliving_manager():
            await self._core.awaited(self._close_stdin())

    async def send_signal(self, signal: int | str) -> None:
        """Sends a signal to the command and everything that it has started."""
        with self._outliving_manager():
            await self._core.awaited(self._send_signal(signal))

    async def close(self) -> None:
        await clean_up(self._core, self._close())

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        try:
            output = await self._core.awaited(self._next())
        except ManagerClosed as error:
            output = self._next_without_manager(error)
        except asyncio.CancelledError:
            await self.close()
            raise
        if output is None:
            raise StopAsyncIteration
        return output

    async def __aenter__(self) -> Self:
        try:
            await self._core.awaited(self._started())
        except asyncio.CancelledError:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _outliving_manager(self) -> suppress:
        """Suppresses ManagerClosed once the command has started, since closing the manager simply ended it."""
        return suppress(*[ManagerClosed] if self._execution else [])

    def _next_without_manager(self, error: ManagerClosed) -> Output | None:
        if (execution := self._execution) and execution.closed:
            return None
        lease = execution and execution.lease
        raise (
            self._router.cut_off(self._key, lease.route.container_id) if lease else None
        ) or error from None

    # The rest run on the core's loop.

    async def _started(self) -> Execution:
        async with self._starting:
            if self._execution is None:
                await (execution := Execution(self._router, self._key, self._invocation())).start()
                self._execution = execution
                weakref.finalize(self, _close_dropped, self._core, execution).atexit = False
            return self._execution

    async def _next(self) -> Output | None:
        if (chunk := await (self._execution or await self._started()).read()) is None:
            return None
        stream, data = chunk
        begun = self._begun[stream]
        self._begun[stream] = unfinished_character(begun + data)
        return Output("stdout" if stream == STDOUT else "stderr", data, begun)

    async def _write(self, data: bytes | str) -> bool:
        if not (execution := await self._started()).invocation.interactive:
            raise InvalidArgument("to write to a stream, start it with interactive=True")
        with closing(Chunks(data)) as chunks:
            return not self._input_ended and await feed(execution.write, chunks)

    async def _close_stdin(self) -> None:
        self._input_ended = True
        await (await self._started()).close_stdin()

    async def _send_signal(self, signal: int | str) -> None:
        number = signal_of(signal)
        await (await self._started()).send_signal(number)

    async def _close(self) -> None:
        if self._execution:
            await self._execution.close()


def _close_dropped(core: Core, execution: Execution) -> None:
    if not execution.closed:
        core.start(execution.close())


class Stream(BlockingHandle[AsyncStream]):
    """A running command. Iterate for its output; closing it early ends the command and all it started."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stand_for(stream)
        self._core.run(stream._started())

    @property
    def exit_code(self) -> int | None:
        """None until its output has been read to the end."""
        return self._handle.exit_code

    @property
    def timed_out(self) -> bool:
        return self._handle.timed_out

    @property
    def limits(self) -> tuple[LimitHit, ...]:
        """The sandbox's limits that the command ran into. It is empty until the output has been read to the end."""
        return self._handle.limits

    def write(self, data: bytes | str) -> bool:
        """Writes to the stdin of an `interactive` stream. Returns False if the command takes no more input."""
        with suppress(ManagerClosed):
            return self._core.run(self._handle._write(data))
        return False

    def close_stdin(self) -> None:
        with suppress(ManagerClosed):
            self._core.run(self._handle._close_stdin())

    def send_signal(self, signal: int | str) -> None:
        """Sends a signal to the command and everything that it has started."""
        with suppress(ManagerClosed):
            self._core.run(self._handle._send_signal(signal))

    def close(self) -> None:
        with suppress(ManagerClosed):
            self._core.run(self._handle._close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Output:
        try:
            output = self._core.run(self._handle._next())
        except ManagerClosed as error:
            output = self._handle._next_without_manager(error)
        if output is None:
            raise StopIteration
        return output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
