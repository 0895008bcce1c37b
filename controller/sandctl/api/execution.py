"""One command from its start to its end: its lease, its input, its deadline, and why it stopped."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from secrets import token_hex
from typing import TYPE_CHECKING

from sandctl.api import arguments
from sandctl.api.arguments import CommandLine, Data, Path
from sandctl.api.chunks import Chunks
from sandctl.api.lease import Lease
from sandctl.api.recording import Entry, Subject
from sandctl.api.routing import Router
from sandctl.api.witness import Witness
from sandctl.channel.limits import KILLED, LimitHit
from sandctl.channel.shell_text import deliver
from sandctl.channel.signalling import send_signal
from sandctl.channel.transport import Command, Running, feed
from sandctl.errors import OutcomeUnknown
from sandctl_policy.identity import SandboxKey

if TYPE_CHECKING:
    from sandctl.api.quota import Quota

TIMED_OUT = 124
_STARVED = {("docker.memory", KILLED), ("docker.memory", 126), ("docker.pidsLimit", 126)}


@dataclass(frozen=True)
class Invocation:
    argv: Sequence[str]
    cwd: str = "."
    env: Mapping[str, str] | None = None
    timeout: float | None = None
    stdin: Chunks | None = None
    interactive: bool = False
    prefers_bash: bool = False
    expendable: bool = True
    terminal: bool = False
    detached: bool = False
    recorded_as: Subject | None = None
    user: str | None = None
    marker: str = field(default_factory=lambda: token_hex(8))

    @classmethod
    def of(
        cls,
        command: CommandLine,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: Data | None = None,
        interactive: bool = False,
        user: str | None = None,
    ) -> "Invocation":
        return cls(
            arguments.argv_of(command),
            arguments.path_text("." if cwd is None else cwd),
            arguments.env_of(env),
            arguments.seconds_of(timeout),
            None if stdin is None else Chunks(stdin, shared=True),
            interactive,
            isinstance(command, arguments.BashText),
            user=user,
        )

    def entry(self, router: Router, key: SandboxKey) -> Entry:
        return Entry(router, key, self.recorded_as or Subject("command", self.argv), self.env, self.user)

    def command(self, lease: Lease, quota: "Quota | None") -> tuple[Command, bytes]:
        """Returns the command to run, and the bytes that must be its first input."""
        loopback, has_stdin = lease.route.loopback, self.stdin is not None or self.interactive
        delivery = deliver(self.argv, has_stdin=has_stdin, prefers_bash=self.prefers_bash)
        workdir = lease.route.target.spec.workdir
        command = Command(
            quota.confine(delivery.argv) if quota else delivery.argv,
            arguments.inside(self.cwd, workdir),
            {**loopback.env, **(self.env or {}), **delivery.env},
            has_stdin or bool(delivery.preamble),
            self.marker,
            self.detached,
            self.expendable,
            {} if lease.user else loopback.listeners,
            self.terminal,
            workdir,
        )
        return command, delivery.preamble


class Execution:
    """The one way to run a command. One task may read while another writes, and any may close.

    It takes a lease of its own and goes on record, unless it is part of a longer call that does both.
    """

    _running: Running
    _witness: Witness

    def __init__(
        self, router: Router, key: SandboxKey, invocation: Invocation, lease: Lease | None = None
    ) -> None:
        self.exit_code: int | None = None
        self.timed_out = False
        self.limits: tuple[LimitHit, ...] = ()
        self.invocation = invocation
        self.lease = lease
        self.closed = False
        self._own_lease: Lease | None = None
        self._entry = None if lease else invocation.entry(router, key)
        self._error: BaseException | None = None
        self._router = router
        self._key = key
        self._started = False
        self._quota: Quota | None = None
        self._closing = asyncio.Lock()
        self._takes_input = asyncio.Event()
        self._input_error: Exception | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._feeding: asyncio.Task[None] | None = None
        self._expiring: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Starts the command. If the timeout passes before the sandbox is up, the command is never run."""
        loop, timeout = asyncio.get_running_loop(), self.invocation.timeout
        deadline = None if timeout is None else loop.time() + timeout
        try:
            if lease := self.lease or await self._take_lease(deadline):
                await self._run(lease)
                if self._entry:
                    self._entry.note_if_long()
                self._timer = None if deadline is None else loop.call_at(deadline, self._expire)
            else:
                self.exit_code, self.timed_out = TIMED_OUT, True
                await self.close()
        except BaseException as error:
            await self._fail(error)
            raise

    async def _take_lease(self, deadline: float | None) -> Lease | None:
        try:
            async with asyncio.timeout_at(deadline) as limit:
                self.lease = self._own_lease = await self._router.lease(self._key, self.invocation.user)
        except TimeoutError:
            if not limit.expired():
                raise
        return self.lease

    async def _run(self, lease: Lease) -> None:
        self._quota = await lease.quota() if self.invocation.expendable else None
        (command, preamble), transport = self.invocation.command(lease, self._quota), lease.transport
        if command.terminal or lease.user:
            await lease.listen()
        transport = await lease.for_terminal() if command.terminal else transport
        self._witness = Witness(lease.spec, lease.transport, self.invocation.argv)
        self._running, self._started = await transport.run(command), True
        if preamble or self.invocation.stdin is not None:
            self._feeding = asyncio.create_task(self._feed(preamble))
        else:
            self._takes_input.set()

    async def _feed(self, preamble: bytes) -> None:
        running, stdin = self._running, self.invocation.stdin
        try:
            is_open = await running.write(preamble)
            self._takes_input.set()
            if (
                is_open
                and (stdin is None or await feed(running.write, stdin))
                and not self.invocation.interactive
            ):
                running.close_stdin()
        except Exception as error:
            # Kill the command, since closing its stdin would make partial input look complete.
            self._input_error = error
            await running.cancel(abandon=False)

    async def write(self, data: bytes) -> bool:
        await self._takes_input.wait()
        return not self.closed and await self._running.write(data)

    async def close_stdin(self) -> None:
        await self._takes_input.wait()
        if not self.closed:
            self._running.close_stdin()

    async def send_signal(self, number: int) -> None:
        if self._started and self.lease and not self.closed:
            await send_signal(self.lease.transport, self.invocation.marker, number)

    async def resize(self, rows: int, columns: int) -> None:
        if self._started and not self.closed:
            await self._running.resize(rows, columns)

    def _expire(self) -> None:
        async def end() -> None:
            await self._running.cancel(abandon=False)
            await self._release()  # the command has ended, and its reader may never come back

        self._expiring = asyncio.create_task(end())

    async def read(self) -> tuple[int, bytes] | None:
        """Returns the next output and its stream, or None at the end or after `close`."""
        if self.closed or self.lease is None:
            return None
        try:
            if chunk := await self._running.read():
                self._witness.saw(*chunk)
                return chunk
            if not self.closed:
                code = self._running.exit_code
                over_disk = self._quota is not None and await self._quota.was_hit(code)
                self._conclude(self.lease, code, over_disk)
        except BaseException as error:
            if self.closed and isinstance(error, OutcomeUnknown):
                return None
            await self._fail(error)
            raise
        await self.close()
        if self._own_lease and any((hit.key, self.exit_code) in _STARVED for hit in self.limits):
            await self._router.see_to(self._own_lease.route)
        return None

    def _conclude(self, lease: Lease, code: int, over_disk: bool) -> None:
        if self._input_error is not None:
            raise self._input_error
        self.timed_out = self._expiring is not None and code == KILLED
        # A container's removal can kill the command an instant before it ends the stream.
        if (
            code == KILLED
            and not self.timed_out
            and (cause := self._router.cut_off(self._key, lease.route.container_id))
        ):
            raise cause
        self.limits = self._witness.limits(
            None if self.timed_out else code, self._running.counters, over_disk
        )
        self.exit_code = TIMED_OUT if self.timed_out else code

    async def _fail(self, error: BaseException) -> None:
        self._error = error
        await self.close()
        if self._own_lease:
            self._own_lease.explain(error)

    async def close(self) -> None:
        """Ends the command's whole tree, if it still runs."""
        async with self._closing:
            if self.closed:
                return
            self.closed = True
            self._record()
            self._takes_input.set()
            for pending in (self._timer, self._feeding):
                if pending:
                    pending.cancel()
            if self.invocation.stdin is not None:
                self.invocation.stdin.close()
            try:
                if self._started:
                    await self._running.cancel(abandon=True)
                if self._expiring:
                    await self._expiring
            finally:
                await self._release()

    def _record(self) -> None:
        if self._entry is None:
            return
        if self._error:
            self._entry.note_error(self._error)
        elif self.exit_code is None:
            self._entry.note("timeout" if self._expiring else "cancelled")
        else:
            self._entry.note(
                "timeout" if self.timed_out else "failed" if self.exit_code else "ok", self.exit_code
            )

    async def _release(self) -> None:
        if self._own_lease:
            await self._own_lease.release()
