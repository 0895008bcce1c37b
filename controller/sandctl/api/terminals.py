"""A command with a terminal of its own."""

from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from sandctl.api.arguments import CommandLine, Path
from sandctl.api.calling import BlockingHandle, Handle, blocking, on_core
from sandctl.api.execution import Invocation
from sandctl.api.output import Output
from sandctl.api.recording import Subject
from sandctl.api.streaming import AsyncStream, Stream
from sandctl.channel.limits import KILLED
from sandctl.errors import InvalidArgument, ManagerClosed
from sandctl.waiting import KeptRead

SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
# The size is set before the program starts, since the program may ask for it only once.
_SIZED = 'stty cols "$0" rows "$1" 2>/dev/null; shift; exec "$@"'
_LARGEST = 65535
# A longer command would have to be sent as input, which a terminal would echo and edit.
_LONGEST_COMMAND = 100_000


def _require_size(cols: int, rows: int) -> None:
    if not all(type(side) is int and 0 < side <= _LARGEST for side in (cols, rows)):
        raise InvalidArgument(f"cols and rows are numbers from 1 to {_LARGEST}")


def in_terminal(
    command: CommandLine | None,
    cols: int,
    rows: int,
    cwd: Path | None,
    env: Mapping[str, str] | None,
    user: str | None,
) -> Invocation:
    _require_size(cols, rows)
    plain = Invocation.of(SHELL if command is None else command, cwd, env, interactive=True, user=user)
    if sum(len(word.encode(errors="surrogateescape")) for word in plain.argv) > _LONGEST_COMMAND:
        raise InvalidArgument(
            f"a terminal's command is at most {_LONGEST_COMMAND:,} bytes; write it to a file"
        )
    return replace(
        plain,
        argv=["/bin/sh", "-c", _SIZED, str(cols), str(rows), *plain.argv],
        env={"TERM": "xterm-256color", **(plain.env or {})},
        terminal=True,
        recorded_as=Subject("command", plain.argv),
    )


class AsyncTerminal(Handle):
    """A command in a terminal, which starts when it is awaited, entered or used.

    Iterate over it for its output, as bytes that include escape sequences.
    """

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream
        self._core = stream._core
        self._was_killed = False
        self._read = KeptRead[Output | None]()

    @property
    def exit_code(self) -> int | None:
        """None until its output has been read to the end, or it has been killed."""
        return KILLED if self._was_killed else self._stream.exit_code

    async def write(self, data: bytes | str) -> bool:
        """Sends `data` as if it were typed, so "\\x03" is Ctrl-C. Returns False once the command has ended."""
        return await self._stream.write(data)

    @on_core
    async def resize(self, cols: int, rows: int) -> None:
        _require_size(cols, rows)
        await (await self._stream._started()).resize(rows, cols)

    async def kill(self) -> None:
        """Kills the command and everything that it started."""
        self._was_killed = self._was_killed or self._stream.exit_code is None
        await self._stream.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            output = await self._core.awaited(self._read.next(self._stream._next))
        except ManagerClosed as error:
            output = self._stream._next_without_manager(error)
        if output is None:
            raise StopAsyncIteration
        return output.data

    async def __aenter__(self) -> Self:
        await self._stream
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.kill()


class Terminal(BlockingHandle[AsyncTerminal]):
    """A command in a terminal. Leaving its `with` block kills it.

    Iterate over it for its output, as bytes that include escape sequences.
    """

    def __init__(self, terminal: AsyncTerminal) -> None:
        self._stand_for(terminal)
        self._stream = Stream(terminal._stream)

    @property
    def exit_code(self) -> int | None:
        """None until its output has been read to the end, or it has been killed."""
        return self._handle.exit_code

    def write(self, data: bytes | str) -> bool:
        """Sends `data` as if it were typed, so "\\x03" is Ctrl-C. Returns False once the command has ended."""
        return self._stream.write(data)

    resize = blocking(AsyncTerminal.resize)

    def kill(self) -> None:
        """Kills the command and everything that it started."""
        with suppress(ManagerClosed):
            self._core.run(self._handle.kill())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        return next(self._stream).data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
