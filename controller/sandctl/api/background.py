"""Processes that outlive their caller. Their output is in files in the sandbox's home, which outlives them."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal

from sandctl.api import arguments
from sandctl.api.calling import BlockingHandle, Handle, blocking, on_core
from sandctl.api.chunks import Chunks
from sandctl.api.execution import Execution, Invocation
from sandctl.api.files import Files
from sandctl.api.output import MAX_OUTPUT, collect
from sandctl.api.routing import Router
from sandctl.api.witness import KEPT_END, Witness
from sandctl.channel.limits import KILLED, LimitHit
from sandctl.channel.plain.processes import PATIENCE
from sandctl.channel.plain.scripts import COUNT, EXPENDABLE, SHIELD_SELF, parse_counts, unseen
from sandctl.channel.signalling import send_signal
from sandctl.channel.transport import Transport, whole
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.errors import (
    EngineError,
    FileError,
    FileMissing,
    InvalidArgument,
    SandboxFailed,
    UserRefused,
    WorkInterrupted,
)
from sandctl.ids import ContainerId
from sandctl.store.processes import Spawned
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import HOME

_FOLDER = f"{HOME}/.sandctl/processes"
# Dropping an old record means reading all the records, so several are dropped at once.
_KEPT, _DROPPED_AT_ONCE = 50, 10
_KEPT_COMPLAINT = 1024
_KILLED = b"137\n"
_LOOK_EVERY = 2.0
# The sandbox's own user owns /tmp, and so could swap another's folder there for links.
_RUN = f"""{SHIELD_SELF}{COUNT}
cd -P "$1" || exit
case $1 in /tmp/*) [ -O . ] && [ "$PWD" = "$1" ] || exit;; esac
count
(
  exec >>stdout 2>>stderr; {EXPENDABLE}
  [ ! -e text ] || exec <text
  cd "$2" || exit 126; shift 2; exec "$@"
)
code=$?
count
printf %s "$_sandctl_counts" >counts
echo $code >code
"""


def _folder_of(process_id: str, user: str | None) -> str:
    """Where the process's output goes. Another user's goes in /tmp, since that user may not write in the home."""
    return f"/tmp/.sandctl-{process_id}" if user else f"{_FOLDER}/{process_id}"


class AsyncProcess(Handle):
    """A background process. While it runs, its sandbox counts as busy."""

    def __init__(self, router: Router, key: SandboxKey, spawned: Spawned) -> None:
        self.id = spawned.id
        self.command = spawned.command
        self.started_at = spawned.started_at
        self._core = router.core
        self._router = router
        self._key = key
        self._container_id = spawned.container_id
        self._files = Files(router, key, lets_sleep=True)
        self._user = spawned.user
        self._folder = _folder_of(spawned.id, spawned.user)
        self._seen_alive_at = float("-inf")

    async def _code(self) -> int | None:
        return int(text) if re.fullmatch(rb"\d{1,3}\n", text := await self._read("code", 0, 8)) else None

    async def _alive(self) -> bool:
        if self.id not in await _running(self._router, self._container_id, {self.id}):
            return False
        self._seen_alive_at = time.monotonic()
        return True

    @on_core
    async def poll(self) -> int | None:
        """Returns the exit code, or None while the process runs. Raises WorkInterrupted if it was cut off."""
        if (code := await self._code()) is not None:
            return code
        if time.monotonic() < self._seen_alive_at + _LOOK_EVERY or await self._alive():
            return None
        if (code := await self._code()) is not None:
            return code
        raise self._router.cut_off(self._key, self._container_id) or WorkInterrupted(
            f"process {self.id} in {self._key} left no exit code: it was killed, or its container was stopped"
        )

    @on_core
    async def wait(self, timeout: float | None = None) -> int | None:
        """Waits for the process to end, and returns its exit code, or None if it still runs after `timeout` seconds."""
        patience = arguments.seconds_of(timeout)
        give_up_at, pause = time.monotonic() + (patience or float("inf")), 0.005
        while (code := await self.poll()) is None and (left := give_up_at - time.monotonic()) > 0:
            await asyncio.sleep(min(pause := min(pause * 2, 0.25), left))
        if code is not None:
            await self._alive()  # so that its sandbox is at once no longer busy
        return code

    @on_core
    async def read(
        self, stream: Literal["stdout", "stderr"] = "stdout", *, offset: int = 0, max_bytes: int = MAX_OUTPUT
    ) -> bytes:
        """Returns what the process has written to `stream` so far, from byte `offset` on."""
        if stream not in ("stdout", "stderr"):
            raise InvalidArgument('stream is "stdout" or "stderr"')
        limits = arguments.size_of(offset, "offset"), arguments.size_of(max_bytes, "max_bytes")
        return await self._read(stream, *limits)

    @on_core
    async def limits(self) -> tuple[LimitHit, ...]:
        """The sandbox's limits that the process ran into. A kill for lack of memory shows only after it has ended."""
        code, counters = await self._code(), parse_counts(await self._read("counts", 0, KEPT_END))
        ends = {STDOUT: await self._end_of("stdout"), STDERR: await self._end_of("stderr")}
        if not (code or counters or any(ends.values())):
            return ()
        witness = Witness(
            self._router.state.applied.current().targets.get(self._key).spec, None, self.command
        )
        for stream, data in ends.items():
            witness.saw(stream, data)
        note = self._router.state.notes.disk(self._key)
        was_ended = code == KILLED and note is not None and note.ended_at >= self.started_at
        return witness.limits(code or 0, counters, was_ended)

    async def _end_of(self, name: str) -> bytes:
        if not await self._read(name, 0, 1):
            return b""
        size = (await self._files.stat(f"{self._folder}/{name}")).size
        return await self._read(name, max(size - KEPT_END, 0), KEPT_END)

    async def _read(self, name: str, offset: int, most: int) -> bytes:
        # Asking a sandbox that was purged would make it anew.
        with suppress(FileMissing):
            if self._router.state.claims.exists(self._key):
                return await self._files.read_part(f"{self._folder}/{name}", offset, most)
        return b""

    @on_core
    async def kill(self) -> None:
        """Kills the process and everything that it started. Its exit code is then 137."""
        if await self._alive():
            if self._user:  # only its supervisor can write down how it ended
                await self.send_signal("KILL")
                await self.wait(_LOOK_EVERY)
            with suppress(EngineError):  # if its container has stopped or gone, it has ended too
                async with self._reached() as transport:
                    await transport.end(self.id)
            if await self._code() is None and not self._user:
                await self._files.write(f"{self._folder}/code", Chunks(_KILLED), None)
            await self._alive()

    @on_core
    async def send_signal(self, signal: int | str) -> None:
        """Sends a signal to the process and everything that it started. Does nothing if the process has ended."""
        number = arguments.signal_of(signal)
        if await self._alive():
            with suppress(EngineError):
                async with self._reached() as transport:
                    await send_signal(transport, self.id, number)

    @asynccontextmanager
    async def _reached(self) -> AsyncIterator[Transport]:
        """A transport to the process's container. It takes no lease, since that would lead to a successor."""
        connections, container_id = self._router.context.connections, self._container_id
        transport = await (
            connections.as_user(container_id, self._user) if self._user else connections.to(container_id)
        )
        try:
            yield transport
        finally:
            if self._user and not connections.is_kept(container_id, transport):
                transport.close()

    def __repr__(self) -> str:
        return f"AsyncProcess(id={self.id!r}, sandbox={self._key!r})"


class Process(BlockingHandle[AsyncProcess]):
    """A background process. While it runs, its sandbox counts as busy."""

    def __init__(self, process: AsyncProcess) -> None:
        self._stand_for(process)
        self.id = process.id
        self.command = process.command
        self.started_at = process.started_at

    poll = blocking(AsyncProcess.poll)
    wait = blocking(AsyncProcess.wait)
    read = blocking(AsyncProcess.read)
    limits = blocking(AsyncProcess.limits)
    kill = blocking(AsyncProcess.kill)
    send_signal = blocking(AsyncProcess.send_signal)

    def __repr__(self) -> str:
        return repr(self._handle).removeprefix("Async")


async def _running(router: Router, container_id: ContainerId, ids: set[str]) -> set[str]:
    """Returns those of `ids` that still run. It takes no lease, since the container may have been replaced."""
    marks = router.state.processes
    if not (marked := ids.intersection(marks.marked(container_id))):
        return marked
    transport, alive = router.context.connections.live(container_id), None
    if transport and set(marks.by_user(container_id, marked)) == {None} and await transport.ping(_LOOK_EVERY):
        with suppress(EngineError, WorkInterrupted, TimeoutError):
            async with asyncio.timeout(PATIENCE):
                alive = await _find(transport, marked)
    if alive is None:  # it may have stopped, which only the engine can tell
        return marked & await router.core.blocking(router.context.work.background, container_id)
    for ended in marked - alive:
        marks.unmark(container_id, ended)
    return alive


async def _find(transport: Transport, markers: set[str]) -> set[str] | None:
    running, said = await transport.find(sorted(markers)), b""
    try:
        while chunk := await running.read():
            said = (said + chunk[1])[-_KEPT_COMPLAINT * len(markers) :]
    finally:
        await running.cancel(abandon=True)
    return None if running.exit_code else markers.intersection(said.decode(errors="replace").split())


async def spawn(router: Router, key: SandboxKey, invocation: Invocation) -> AsyncProcess:
    entry = invocation.entry(router, key)
    try:
        spawned = await _start(router, key, invocation)
    except BaseException as error:
        entry.note_error(error)
        raise
    entry.note("started", reason=f"as process {spawned.id}")
    await _drop_oldest(router, key)
    return AsyncProcess(router, key, spawned)


async def _start(router: Router, key: SandboxKey, invocation: Invocation) -> Spawned:
    process_id = invocation.marker
    async with await router.lease(key, invocation.user) as lease:
        await lease.transport.make_folder(folder := _folder_of(process_id, lease.user))
        command, text = invocation.command(lease, await lease.quota())
        if text:
            await lease.transport.write_file(f"{folder}/text", whole(text), 0o600)
        argv, env = unseen(_RUN, [folder, command.cwd, *command.argv])
        supervisor = Invocation(
            argv, "/", {**command.env, **env}, expendable=False, detached=True, marker=process_id
        )
        try:
            result = await collect(Execution(router, key, supervisor, lease), _KEPT_COMPLAINT)
            if result.exit_code:
                said = (result.stdout + result.stderr).strip()
                raise SandboxFailed(
                    " ".join([f"can't start a process in {key}: {said!r}", *map(str, result.limits)])
                )
            # The process is recorded while the lease is held, so that the sandbox never looks idle in between.
            spawned = Spawned(
                process_id, lease.route.container_id, list(invocation.argv), time.time(), lease.user
            )
            router.controller.attendant.expect_background_work()
            await router.core.blocking(router.state.processes.add, key, spawned)
        except BaseException:
            await lease.transport.end(process_id)
            raise
    return spawned


async def _drop_oldest(router: Router, key: SandboxKey) -> None:
    if router.state.processes.count(key) < _KEPT + _DROPPED_AT_ONCE:
        return
    oldest, alive = (await router.core.blocking(router.state.processes.of, key))[:-_KEPT], set[str]()
    for container_id in {spawned.container_id for spawned in oldest}:
        alive |= await _running(router, container_id, {spawned.id for spawned in oldest})
    for spawned in oldest:
        if spawned.id not in alive:
            with suppress(FileError, UserRefused):
                await Files(router, key, user=spawned.user).remove(_folder_of(spawned.id, spawned.user), True)
            router.state.processes.drop(key, spawned.id)
