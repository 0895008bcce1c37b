"""What both ways into a container offer. Paths are absolute."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Protocol

NO_SUCH_PROGRAM = 127
"""A shell's exit status for a program that it can't find."""
Program = tuple[Sequence[str], dict[str, str]]
"""A command line, and the variables that it needs."""
Counters = Mapping[str, range]
"""The kernel's numbers for the sandbox's kills (`memory`) and refused forks (`pids`) while a command ran.
One that can't be read is left out.
"""


def counters_of(before: Mapping[str, object], after: Mapping[str, object]) -> Counters:
    pairs = {name: (start, after.get(name)) for name, start in before.items()}
    return {name: range(a, b) for name, (a, b) in pairs.items() if isinstance(a, int) and isinstance(b, int)}


async def feed(write: Callable[[bytes], Awaitable[bool]], chunks: AsyncIterable[bytes]) -> bool:
    """Writes each chunk, and returns whether all of them were taken."""
    async for chunk in chunks:
        if not await write(chunk):
            return False
    return True


async def whole(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    has_stdin: bool = False
    marker: str = field(default_factory=lambda: token_hex(8))
    detached: bool = False
    """A detached command is only started. It has no streams, and outlives the transport."""
    expendable: bool = True
    """When memory runs out, it is killed before any of sandctl's own processes."""
    listeners: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """For each port, a command to run first if nothing listens there. Only the resident program does this."""
    terminal: bool = False
    """Only plain execs can give a command a terminal."""
    workdir: str = "/"
    """The sandbox's workdir. If `chmod` has closed it, it is reopened first, since no command could do that."""


class Running(Protocol):
    """A command under way. One task may read while another writes, and any may cancel."""

    async def read(self) -> tuple[int, bytes] | None:
        """The next output and its stream; None at the end. Raises OutcomeUnknown."""

    async def write(self, data: bytes) -> bool:
        """Sends input. Returns False if the command takes no more."""

    def close_stdin(self) -> None: ...

    async def resize(self, rows: int, columns: int) -> None: ...

    async def cancel(self, *, abandon: bool) -> None:
        """Ends its whole process tree. Unless `abandon`, what it had written can still be read."""

    @property
    def exit_code(self) -> int:
        """It is known once `read` has returned None."""

    @property
    def counters(self) -> Counters:
        """These are known once `read` has returned None."""


class Transport(Protocol):
    """File calls raise FileError, and any call may raise OutcomeUnknown."""

    @property
    def alive(self) -> bool: ...

    @property
    def ended(self) -> asyncio.Future[None]:
        """Done once it is no longer alive, and holds nothing."""

    @property
    def heard_at(self) -> float:
        """When the far side was last known to be there, by the monotonic clock."""

    async def ping(self, timeout: float) -> bool: ...

    def seek_shortcut(self, folder: str) -> None:
        """Later calls may go through the sandbox's folder of sockets, which is `folder` on the host."""

    async def run(self, command: Command) -> Running: ...

    async def find(self, markers: Sequence[str]) -> Running:
        """Starts a command that prints the markers that some process still carries."""

    async def end(self, marker: str) -> None:
        """Ends a detached command's process tree, whichever host process started it."""

    async def connect(self, port: int | str) -> Running | None:
        """Connects to a port on the sandbox's loopback, or to a socket's path. Returns None if nothing listens.

        An empty piece of output means that the far end has stopped writing.
        """

    def accept(self, path: str, *, lead: bool) -> Callable[[], Awaitable[Running | None]] | None:
        """Listens at `path` in the sandbox, and gives a function that waits for one connection. None where it can't."""

    def read_file(self, path: str, offset: int, limit: int) -> AsyncGenerator[bytes, None]: ...

    async def write_file(self, path: str, chunks: AsyncIterable[bytes], mode: int | None) -> None:
        """Writes the whole file or nothing, even if `chunks` raises. An existing file changes only in content."""

    def describe(self, path: str, *, contents: bool) -> AsyncGenerator[bytes, None]:
        """Records for `entries.Listing`: of the path itself, or of what is in it."""

    async def is_direct(self, path: str) -> bool:
        """Whether the path is known to pass through no link. It need not exist."""

    async def make_folder(self, path: str) -> None: ...

    async def remove(self, path: str, *, recursive: bool) -> None: ...

    async def rename(self, path: str, to: str) -> None:
        """Like the system's rename, but it makes parent folders, and can cross to another file system."""

    def packer(self, folder: str) -> Program:
        """A command that writes the folder's contents as a tar archive."""

    def unpacker(self, folder: str, staging: str) -> Program:
        """A command that merges an archive into the folder. If it is killed, it may leave the folder `staging`
        behind.
        """

    def close(self) -> None:
        """Closes the transport, and ends the commands that are under way."""
