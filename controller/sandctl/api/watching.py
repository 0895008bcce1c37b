"""The changes in a sandbox's folder, as they happen."""

import asyncio
import posixpath
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Literal, Self

from sandctl.api import arguments
from sandctl.api.arguments import Path
from sandctl.api.calling import AsyncClosing, BlockingClosing
from sandctl.api.execution import Execution, Invocation
from sandctl.api.recording import Subject
from sandctl.api.routing import Router
from sandctl.channel import bootstrap
from sandctl.channel.lines import Lines
from sandctl.channel.transport import NO_SUCH_PROGRAM
from sandctl.errors import ImageError, ManagerClosed, ProtocolError, WorkInterrupted, file_error
from sandctl.trees.results import FileChange
from sandctl.waiting import KeptRead
from sandctl_policy.identity import SandboxKey

_CHANGES: dict[str, Literal["added", "changed", "removed"]] = {
    "created": "added",
    "written": "changed",
    "described": "changed",
    "removed": "removed",
    "renamed": "removed",
}
_LONGEST_LINE = 64 * 1024
_LIMITS = {
    "ENOSPC": "it has more folders than can be watched; raise the host's fs.inotify.max_user_watches",
    "EMFILE": "no more can be watched at once; raise the host's fs.inotify.max_user_instances",
    "EOVERFLOW": "it changed faster than the changes were read, so some were lost; list it, and watch again",
}


class AsyncWatch(AsyncClosing):
    """A watch on a folder, which begins when it is awaited or entered. Iterate over it for each `FileChange`.

    It ends when it is closed or the folder is removed. Until then, the sandbox counts as busy.
    """

    _execution: Execution | None = None
    _lines: Lines | None = None

    def __init__(
        self, router: Router, key: SandboxKey, path: Path, recursive: bool, user: str | None
    ) -> None:
        self._core = router.core
        self._router, self._key, self._user = router, key, user
        self._path, self._recursive = arguments.path_text(path), recursive
        self._opening = asyncio.Lock()
        self._read = KeptRead[FileChange | None]()

    async def _open(self) -> None:
        async with self._opening:
            if self._execution:
                return
            await self._router.follow_policy()
            workdir = self._router.state.applied.current().targets.get(self._key).spec.workdir
            self._path = arguments.inside(self._path, workdir)
            argv = bootstrap.resident("watching", self._path, "recursive" * self._recursive)
            subject = Subject("file", ["watch", self._path])
            invocation = Invocation(argv, "/", expendable=False, recorded_as=subject, user=self._user)
            self._execution = Execution(self._router, self._key, invocation)
            await self._execution.start()
            self._lines = Lines(self._execution.read, _LONGEST_LINE)
            if await self._line() is None:
                raise ProtocolError("the sandbox did not begin to watch")

    async def _line(self) -> tuple[str, str] | None:
        """The kind of a change, and its path within the folder."""
        if not (self._lines and self._execution):
            return None
        try:
            if (line := await self._lines.next()) is None:
                if self._execution.exit_code == NO_SUCH_PROGRAM:
                    raise ImageError("to watch a folder, the sandbox's image needs python3")
                if self._execution.exit_code:
                    raise WorkInterrupted(f"the watch on {self._path} was ended from inside the sandbox")
                return None
            kind, text = line
            if kind == "failed":
                raise file_error(str(text), self._path, _LIMITS.get(str(text), ""))
            if kind != "ready" and not (kind in _CHANGES and isinstance(text, str) and _is_within(text)):
                raise ProtocolError("the sandbox reported a change that is not valid")
        except Exception:
            await self._close()
            raise
        return line

    async def _next(self) -> FileChange | None:
        await self._open()
        line = await self._line()
        return line and FileChange(posixpath.join(self._path, line[1]), _CHANGES.get(line[0], "changed"))

    async def _close(self) -> None:
        self._lines = None
        if self._execution:
            await self._execution.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._opened().__await__()

    async def __aenter__(self) -> Self:
        return await self._opened()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileChange:
        with suppress(ManagerClosed):
            if change := await self._core.awaited(self._read.next(self._next)):
                return change
        raise StopAsyncIteration


def _is_within(path: str) -> bool:
    return not {"", ".", ".."} & set(path.split("/"))


class Watch(BlockingClosing[AsyncWatch]):
    """A watch on a folder. Iterate over it for each `FileChange`.

    It ends when it is closed or the folder is removed. Until then, the sandbox counts as busy.
    """

    def __init__(self, watch: AsyncWatch) -> None:
        self._stand_for(watch)
        self._core.run(watch._opened())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileChange:
        with suppress(ManagerClosed):
            if change := self._core.run(self._handle._next()):
                return change
        raise StopIteration
