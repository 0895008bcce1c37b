"""The transport that speaks to the resident program."""

import asyncio
import errno
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any

from sandctl.channel import bootstrap, shortcut
from sandctl.channel.duplex import Duplex
from sandctl.channel.execs import Execs
from sandctl.channel.link import Call, Link
from sandctl.channel.plain.guard import sweep
from sandctl.channel.transport import NO_SUCH_PROGRAM, Command, Counters, Program, Running, counters_of, feed
from sandctl.errors import FileError, OutcomeUnknown, ProtocolError, file_error
from sandctl.text import printable
from sandctl_policy.spec import SOCKETS

_START_PATIENCE = 60.0
_FILE_PATIENCE = 120.0
_CANCEL_PATIENCE = 5.0
# The shortcut is set up after this delay, so that it does not slow a sandbox's first command.
_FIRST_CALLS = 0.05


class NotStarted(Exception):
    """The resident program did not greet. With `lacks_python`, the image has no Python, which is not a fault."""

    def __init__(self, complaint: str, *, lacks_python: bool) -> None:
        super().__init__(complaint)
        self.lacks_python = lacks_python


class Multiplexed:
    def __init__(self, execs: Execs, link: Link) -> None:
        self._execs = execs
        self._link = link
        self._seeking: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, execs: Execs) -> "Multiplexed":
        async def lost(calls: list[Call]) -> None:
            """The program was killed, or can't be trusted, so it has not ended its commands."""
            await sweep(execs, [call.request["marker"] for call in calls if "marker" in call.request])

        streams = await execs.start(bootstrap.ARGV)
        streams.send(bootstrap.program())
        if await (link := Link(streams, lost)).greeted(_START_PATIENCE):
            return cls(execs, link)
        has_ended = link.error is not None
        link.close()
        said = link.complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise NotStarted(
            printable(said) or "it said nothing",
            lacks_python="not found" in said or (has_ended and await streams.exit_code() == NO_SUCH_PROGRAM),
        )

    @property
    def alive(self) -> bool:
        return self._link.error is None

    @property
    def ended(self) -> asyncio.Future[None]:
        return self._link.reading

    @property
    def heard_at(self) -> float:
        return self._link.heard_at

    async def ping(self, timeout: float) -> bool:
        return await self._answers({"op": "ping"}, timeout)

    async def _answers(self, request: dict[str, Any], patience: float) -> bool:
        with suppress(OutcomeUnknown):
            return await self._link.open(request, patience).read() is None
        return False

    def seek_shortcut(self, folder: str) -> None:
        async def dial(name: str, token: str) -> bool:
            with suppress(FileError, OutcomeUnknown):
                await self._simply({"op": "dial", "path": f"{SOCKETS}/{name}", "token": token})
                return True
            return False

        async def seek() -> None:
            await asyncio.sleep(_FIRST_CALLS)
            if self.alive and (connection := await shortcut.connected(folder, dial)):
                self._link.move(Duplex(connection))

        self._seeking = self._seeking or asyncio.create_task(seek())

    async def run(self, command: Command) -> Running:
        request = {
            "argv": list(command.argv),
            "cwd": command.cwd,
            "workdir": command.workdir,
            "env": dict(command.env),
            "stdin": command.has_stdin,
            "detach": command.detached,
            "expendable": command.expendable,
            "listeners": list(command.listeners.items()),
        }
        return _Command(self._link, self._link.open({"op": "run", "marker": command.marker, **request}))

    async def find(self, markers: Sequence[str]) -> Running:
        return _Command(self._link, self._link.open({"op": "find", "markers": list(markers)}))

    async def end(self, marker: str) -> None:
        if not await self._answers({"op": "end", "tree": marker}, _CANCEL_PATIENCE):
            await sweep(self._execs, [marker])

    async def connect(self, port: int | str) -> Running | None:
        return await self._connection(self._link.open({"op": "connect", "port": port}))

    def accept(self, path: str, *, lead: bool) -> Callable[[], Awaitable[Running | None]]:
        return partial(self._connection, self._link.open({"op": "accept", "path": path, "lead": lead}))

    async def _connection(self, call: Call) -> Running | None:
        try:
            return _Command(self._link, call) if await call.read() else None
        except asyncio.CancelledError:
            await call.cancel(abandon=True, patience=_CANCEL_PATIENCE)
            raise

    async def _file_call(
        self, request: dict[str, Any], chunks: AsyncIterable[bytes] | None = None
    ) -> AsyncGenerator[bytes, None]:
        call = self._link.open(request, _FILE_PATIENCE)
        try:
            if chunks is not None and await feed(call.write, chunks):
                call.close_stdin()
            while chunk := await call.read():
                yield chunk[1]
        finally:
            await call.cancel(abandon=True, patience=_CANCEL_PATIENCE)
        if call.result and "errno" in call.result:
            raise file_error(call.result["errno"], request["path"])

    async def _simply(self, request: dict[str, Any], chunks: AsyncIterable[bytes] | None = None) -> None:
        async with aclosing(self._file_call(request, chunks)) as output:
            async for _ in output:
                raise ProtocolError("the sandbox sent output for a call that has none")

    def read_file(self, path: str, offset: int, limit: int) -> AsyncGenerator[bytes, None]:
        return self._file_call({"op": "read", "path": path, "offset": offset, "limit": limit})

    async def write_file(self, path: str, chunks: AsyncIterable[bytes], mode: int | None) -> None:
        await self._simply({"op": "write", "path": path, "mode": mode}, chunks)

    def describe(self, path: str, *, contents: bool) -> AsyncGenerator[bytes, None]:
        return self._file_call({"op": "list" if contents else "stat", "path": path})

    async def is_direct(self, path: str) -> bool:
        with suppress(FileError):
            await self._simply({"op": "direct", "path": path})
            return True
        return False

    async def make_folder(self, path: str) -> None:
        await self._simply({"op": "mkdir", "path": path})

    async def remove(self, path: str, *, recursive: bool) -> None:
        await self._simply({"op": "remove", "path": path, "recursive": recursive})

    async def rename(self, path: str, to: str) -> None:
        try:
            await self._simply({"op": "rename", "path": path, "to": to})
        except FileError as error:
            if error.errno != errno.EXDEV:
                raise
            from sandctl.channel.plain.transport import Plain

            # A copy may be long, and would hold up the program's other calls.
            with closing(await Plain.open(self._execs)) as plain:
                await plain.rename(path, to)

    def packer(self, folder: str) -> Program:
        return bootstrap.archiver("pack", folder), {}

    def unpacker(self, folder: str, staging: str) -> Program:
        return bootstrap.archiver("unpack", folder), {}

    def close(self) -> None:
        self._link.close()


class _Command:
    def __init__(self, link: Link, call: Call) -> None:
        self._link = link
        self._call = call

    async def read(self) -> tuple[int, bytes] | None:
        return await self._call.read()

    async def write(self, data: bytes) -> bool:
        return await self._call.write(data)

    def close_stdin(self) -> None:
        self._call.close_stdin()

    async def resize(self, rows: int, columns: int) -> None:
        """It has no terminal."""

    async def cancel(self, *, abandon: bool) -> None:
        if not await self._call.cancel(abandon=abandon, patience=_CANCEL_PATIENCE):
            self._link.lose(OutcomeUnknown("sandctl's program in the sandbox stopped answering"))
            await asyncio.wait([self._link.reading])

    @property
    def exit_code(self) -> int:
        result = self._call.result or {}
        if "code" not in result:
            raise OutcomeUnknown("sandctl's program in the sandbox failed while it ran the command")
        return int(result["code"])

    @property
    def counters(self) -> Counters:
        result = self._call.result or {}
        return counters_of(result.get("before", {}), result.get("after", {}))
