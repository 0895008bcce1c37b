"""The handle that programs hold, in both its forms."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from sandctl.api import arguments, background, copying
from sandctl.api.arguments import CommandLine, Data, Path
from sandctl.api.background import AsyncProcess, Process
from sandctl.api.browsing import AsyncBrowser, Browser
from sandctl.api.calling import BlockingHandle, Handle, blocking, blocking_as, on_core
from sandctl.api.cells import Cell, Context, end_kernel, run_cell
from sandctl.api.chunks import Chunks
from sandctl.api.code_results import CodeResult
from sandctl.api.execution import Execution, Invocation
from sandctl.api.files import Files
from sandctl.api.forwarding import AsyncForward, Forward
from sandctl.api.output import MAX_OUTPUT, ExecResult, collect
from sandctl.api.recording import file_call
from sandctl.api.routing import Router
from sandctl.api.streaming import AsyncStream, Stream
from sandctl.api.terminals import AsyncTerminal, Terminal, in_terminal
from sandctl.api.watching import AsyncWatch, Watch
from sandctl.channel.entries import FileInfo
from sandctl.errors import InvalidArgument, ProcessNotFound
from sandctl.service.selection import Selection
from sandctl.service.usage import Usage, usage_of
from sandctl.trees.results import FileChange, Snapshot
from sandctl.waiting import on_own_thread
from sandctl_policy.errors import InvalidSelection
from sandctl_policy.identity import SandboxKey, container_name

if TYPE_CHECKING:
    from sandctl.api.snapshotting import Snapshotting

MAX_READ = 256 * 1024 * 1024


class AsyncSandbox(Handle):
    """A handle on one sandbox. It stays valid when the container is replaced, and any use brings back a sandbox that
    was stopped or pruned.

    Relative paths start at the workdir, and `~` is the sandbox's home.
    """

    def __init__(self, router: Router, key: SandboxKey) -> None:
        self._controller = router.controller
        self._router = router
        self._core = self._router.core
        self._key = key
        # Never read: holding it keeps the sandbox's tool list in memory.
        self._allowlist = router.state.tool_allowlists.remember(key)
        self._files = partial(Files, router, key)
        self._recorded = partial(file_call, router, key)

    @property
    def key(self) -> str:
        return str(self._key)

    @property
    def name(self) -> str:
        """The name of the container that serves it."""
        state = self._controller.state
        targets = state.applied.current().targets
        settings = targets.policy.defaults if targets.refusal(self._key) else targets.get(self._key).settings
        return container_name(settings["docker.containerPrefix"], state.storage_id(self._key))

    @on_core
    async def exec(
        self,
        command: CommandLine,
        *,
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        max_output: int = MAX_OUTPUT,
        user: str | None = None,
    ) -> ExecResult:
        """Runs a command and waits for it. A non-zero exit code is returned in the result, and is not raised.

        A list is run as it is. Text, of any length, is run by `sh -c`.
        """
        execution = Execution(
            self._router, self._key, Invocation.of(command, cwd, env, timeout, stdin, user=user)
        )
        return await collect(execution, arguments.size_of(max_output, "max_output"))

    def stream(
        self,
        command: CommandLine,
        *,
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        interactive: bool = False,
        user: str | None = None,
    ) -> AsyncStream:
        """Like `exec`, but gives output as it comes, with no size limit. `interactive` keeps stdin open for `write`."""
        invocation = partial(Invocation.of, command, cwd, env, timeout, stdin, interactive, user)
        return AsyncStream(self._router, self._key, invocation)

    @on_core
    async def spawn(
        self,
        command: CommandLine,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> AsyncProcess:
        """Starts a process that outlives this program."""
        return await background.spawn(self._router, self._key, Invocation.of(command, cwd, env, user=user))

    @on_core
    async def processes(self) -> list[AsyncProcess]:
        """Lists the processes that any program started with `spawn`, oldest first. At least the latest 50 are kept."""
        found = await self._core.blocking(self._controller.state.processes.of, self._key)
        return [AsyncProcess(self._router, self._key, spawned) for spawned in found]

    @on_core
    async def process(self, process_id: str) -> AsyncProcess:
        for found in await self.processes():
            if found.id == process_id:
                return found
        raise ProcessNotFound(f"{self._key} has no process {process_id!r}")

    @on_core
    async def read_file(self, path: Path, *, max_bytes: int = MAX_READ, user: str | None = None) -> bytes:
        with self._recorded("read", path, user=user):
            return await self._files(user=user).read(path, max_bytes)

    @on_core
    async def write_file(
        self, path: Path, data: Data, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Writes a file, and makes its parent folders. The file gets all of the data, or stays as it was.

        An existing file keeps its links, owner, attributes and mode.
        """
        await self._write(path, Chunks(data), mode, user)

    async def _write(self, path: Path, chunks: Chunks, mode: int | None, user: str | None) -> None:
        with self._recorded("write", path, user=user), closing(chunks):
            await self._files(user=user).write(path, chunks, mode)

    @on_core
    async def list_dir(self, path: Path = ".", *, user: str | None = None) -> list[FileInfo]:
        """Lists a folder, sorted by name. A link is listed as a link, and is not followed."""
        with self._recorded("list", path, user=user):
            return await self._files(user=user).list(path)

    @on_core
    async def stat(self, path: Path, *, user: str | None = None) -> FileInfo:
        """Describes a file or folder, following links. If the path is a link, `target` says where it points."""
        with self._recorded("stat", path, user=user):
            return await self._files(user=user).stat(path)

    @on_core
    async def mkdir(self, path: Path, *, user: str | None = None) -> None:
        """Makes a folder and its parents. It is not an error if the folder exists."""
        with self._recorded("mkdir", path, user=user):
            await self._files(user=user).mkdir(path)

    @on_core
    async def remove_file(self, path: Path, *, recursive: bool = False, user: str | None = None) -> None:
        """Removes a file, a link or an empty folder. With `recursive`, it removes a whole tree."""
        with self._recorded("remove", path, user=user):
            await self._files(user=user).remove(path, recursive)

    @on_core
    async def copy_to(self, source: Path, destination: Path, *, user: str | None = None) -> None:
        """Copies a file or folder from the host. A folder is merged into one that exists.

        The copy is named `destination`. It goes inside `destination` instead if that is `.` or ends in `/`, or if a
        file is copied to a folder.
        """
        with self._recorded("copy-to", source, destination, user=user):
            await copying.copy_to(self._router, self._key, source, destination, user)

    @on_core
    async def copy_from(
        self, source: Path, destination: Path, *, max_bytes: int = copying.MAX_COPY, user: str | None = None
    ) -> list[str]:
        """Copies a file or folder to the host. The copy is named in the same way as by `copy_to`.

        Returns the names that were left out: devices, pipes, links that lead outside, and names that the host's file
        system refuses or can't tell from another.
        """
        with self._recorded("copy-from", source, destination, user=user):
            return await copying.copy_from(self._router, self._key, source, destination, max_bytes, user)

    @on_core
    async def rename(self, source: Path, destination: Path, *, user: str | None = None) -> None:
        """Renames a file or folder to `destination`, replacing any file of that name. It makes parent folders."""
        with self._recorded("rename", source, destination, user=user):
            await self._files(user=user).rename(source, destination)

    def watch(self, path: Path = ".", *, recursive: bool = False, user: str | None = None) -> AsyncWatch:
        """Yields a `FileChange` for each later change in the folder. A rename shows as a removal and an addition."""
        return AsyncWatch(self._router, self._key, path, recursive, user)

    def terminal(
        self,
        command: CommandLine | None = None,
        *,
        cols: int = 80,
        rows: int = 24,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> AsyncTerminal:
        """Runs a command in a terminal. By default that is bash, or sh."""
        invocation = partial(in_terminal, command, cols, rows, cwd, env, user)
        return AsyncTerminal(AsyncStream(self._router, self._key, invocation))

    @on_core
    async def run_code(
        self,
        code: str,
        *,
        context: str | None = None,
        timeout: float | None = 300,
        max_output: int = MAX_OUTPUT,
    ) -> CodeResult:
        """Runs Python on a Jupyter kernel, which keeps its variables between calls. Each `context` has its own.

        Past `timeout` or `max_output` the cell is interrupted. An error in the code is a result, and is not raised.
        """
        if not isinstance(code, str):
            raise InvalidArgument(f"code must be text, not {type(code).__name__}")
        if re.search("[\ud800-\udfff]", code):
            raise InvalidArgument(
                "code holds half of a surrogate pair; write it as an escape, or leave it out"
            )
        limits = arguments.seconds_of(timeout), arguments.size_of(max_output, "max_output")
        return await run_cell(Cell(self._router, self._key, code, Context(context), *limits))

    @on_core
    async def end_kernel(self, context: str | None = None) -> None:
        """Ends a context's kernel, which frees its memory. The next cell in that context starts a new one."""
        await end_kernel(self._router, self._key, Context(context))

    def _snapshotting(self) -> "Snapshotting":
        from sandctl.api.snapshotting import Snapshotting

        return Snapshotting(self._router, self._key)

    @on_core
    async def snapshot(self, name: str | None = None) -> Snapshot:
        """Takes a snapshot of the workspace and home. One with a `name` is kept, whatever `snapshots.keep` says."""
        return await self._snapshotting().take(name)

    @on_core
    async def snapshots(self) -> list[Snapshot]:
        """Lists the sandbox's snapshots, oldest first."""
        return await self._snapshotting().all()

    @on_core
    async def remove_snapshot(self, snapshot: Snapshot | str) -> None:
        await self._snapshotting().remove([snapshot])

    @on_core
    async def diff(self, a: Snapshot | str, b: Snapshot | str | None = None) -> list[FileChange]:
        """Lists the changes from snapshot `a` to snapshot `b`, or to the current files if `b` is None.

        A snapshot may be given by its id or name.
        """
        return await self._snapshotting().diff(a, b)

    @on_core
    async def patch(self, a: Snapshot | str, b: Snapshot | str | None = None) -> bytes:
        """Like `diff`, but for the workspace alone, and as a patch that `git apply` takes."""
        return await self._snapshotting().patch(a, b)

    @on_core
    async def restore(self, snapshot: Snapshot | str, paths: Sequence[Path] | None = None) -> Snapshot:
        """Restores a snapshot, or only `paths` from it. It first snapshots what it replaces, and returns that."""
        return await self._snapshotting().restore(snapshot, paths)

    @on_core
    async def fork(
        self,
        user: str | None = None,
        chat: str | None = None,
        *,
        session: str | None = None,
        snapshot: Snapshot | str | None = None,
    ) -> "AsyncSandbox":
        """Makes another sandbox for the same agent, with a copy of this one's files or of `snapshot`.

        The new sandbox starts on its first use.
        """
        if user is None and chat is None and session is None:
            raise InvalidSelection("name the fork: a session, or a user and a chat")
        await self._router.follow_policy()
        targets = self._controller.state.applied.current().targets
        key = Selection(self._key.parts.agent, session, user, chat).key(targets)
        await self._snapshotting().fork(key, snapshot)
        return AsyncSandbox(self._router, key)

    @on_core
    async def usage(self) -> Usage:
        """Reports the resources that the sandbox uses now. It does not start a stopped sandbox."""
        await self._router.follow_policy()
        return await on_own_thread("usage", partial(usage_of, self._router.context, self._key))

    async def forward(self, port: int, *, local_port: int = 0) -> AsyncForward:
        """Brings a port of the sandbox's loopback to the host's. With `local_port` 0, a free one is chosen."""
        return await AsyncForward(self._router, self._key, port, local_port)._opened()

    async def browser(self) -> AsyncBrowser:
        """Opens the sandbox's companion browser, and starts it if necessary."""
        return await AsyncBrowser(self._router, self._key)._opened()

    @on_core
    async def start(self) -> None:
        await self._router.open(self._key)

    @on_core
    async def stop(self, *, now: bool = False) -> bool:
        """Stops the sandbox until its next use.

        Returns False if the stop must first wait for running work. With `now`, that work is ended instead.
        """
        self._router.require_open()
        return await self._controller.stop(self._key, now=now)

    @on_core
    async def remove(self, *, purge: bool = False, now: bool = False) -> bool:
        """Like `stop`, but also removes the container. The sandbox's files are kept, unless `purge` is true."""
        self._router.require_open()
        return await self._controller.remove(self._key, purge=purge, now=now)

    def __repr__(self) -> str:
        return f"AsyncSandbox({self._key!r})"


def as_blocking(sandbox: AsyncSandbox) -> "Sandbox":
    return Sandbox(sandbox._router, sandbox._key)


class Sandbox(BlockingHandle[AsyncSandbox]):
    """A handle on one sandbox. It stays valid when the container is replaced, and any use brings back a sandbox that
    was stopped or pruned.

    Relative paths start at the workdir, and `~` is the sandbox's home.
    """

    def __init__(self, router: Router, key: SandboxKey) -> None:
        self._stand_for(AsyncSandbox(router, key))

    @property
    def key(self) -> str:
        return self._handle.key

    @property
    def name(self) -> str:
        """The name of the container that serves it."""
        return self._handle.name

    def stream(
        self,
        command: CommandLine,
        *,
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        interactive: bool = False,
        user: str | None = None,
    ) -> Stream:
        """Like `exec`, but gives output as it comes, with no size limit. `interactive` keeps stdin open for `write`."""
        return Stream(
            self._handle.stream(
                command, timeout=timeout, cwd=cwd, env=env, stdin=stdin, interactive=interactive, user=user
            )
        )

    def watch(self, path: Path = ".", *, recursive: bool = False, user: str | None = None) -> Watch:
        """Yields a `FileChange` for each later change in the folder. A rename shows as a removal and an addition."""
        return Watch(self._handle.watch(path, recursive=recursive, user=user))

    def terminal(
        self,
        command: CommandLine | None = None,
        *,
        cols: int = 80,
        rows: int = 24,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> Terminal:
        """Runs a command in a terminal. By default that is bash, or sh."""
        return Terminal(self._handle.terminal(command, cols=cols, rows=rows, cwd=cwd, env=env, user=user))

    def write_file(self, path: Path, data: Data, *, mode: int | None = None, user: str | None = None) -> None:
        """Writes a file, and makes its parent folders. The file gets all of the data, or stays as it was.

        An existing file keeps its links, owner, attributes and mode.
        """
        chunks = Chunks(data)
        chunks.read_here(self._core, partial(self._handle._write, path, chunks, mode, user))

    exec = blocking(AsyncSandbox.exec)
    spawn = blocking_as(AsyncSandbox.spawn, Process)
    processes = blocking_as(AsyncSandbox.processes, lambda found: list(map(Process, found)))
    process = blocking_as(AsyncSandbox.process, Process)
    read_file = blocking(AsyncSandbox.read_file)
    list_dir = blocking(AsyncSandbox.list_dir)
    stat = blocking(AsyncSandbox.stat)
    mkdir = blocking(AsyncSandbox.mkdir)
    remove_file = blocking(AsyncSandbox.remove_file)
    rename = blocking(AsyncSandbox.rename)
    run_code = blocking(AsyncSandbox.run_code)
    end_kernel = blocking(AsyncSandbox.end_kernel)
    copy_to = blocking(AsyncSandbox.copy_to)
    copy_from = blocking(AsyncSandbox.copy_from)
    snapshot = blocking(AsyncSandbox.snapshot)
    snapshots = blocking(AsyncSandbox.snapshots)
    remove_snapshot = blocking(AsyncSandbox.remove_snapshot)
    diff = blocking(AsyncSandbox.diff)
    patch = blocking(AsyncSandbox.patch)
    restore = blocking(AsyncSandbox.restore)
    fork = blocking_as(AsyncSandbox.fork, as_blocking)
    usage = blocking(AsyncSandbox.usage)
    forward = blocking_as(AsyncSandbox.forward, Forward)
    browser = blocking_as(AsyncSandbox.browser, Browser)
    start = blocking(AsyncSandbox.start)
    stop = blocking(AsyncSandbox.stop)
    remove = blocking(AsyncSandbox.remove)

    def __repr__(self) -> str:
        return repr(self._handle).removeprefix("Async")
