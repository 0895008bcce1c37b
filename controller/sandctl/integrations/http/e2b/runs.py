"""Commands that outlive the request that started them, and that any later one may join."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import suppress

from sandctl.api.streaming import AsyncStream
from sandctl.errors import InvalidArgument, ProcessNotFound, SandboxFailed, WorkInterrupted
from sandctl.integrations.http.e2b.connect import DeadlinePassed, Json
from sandctl.waiting import Changes
from sandctl_policy.errors import SandctlError

# Programs use the pid inside the sandbox too, so it is the real one.
TELL_PID = ["/bin/sh", "-c", 'echo $$; cd "$0" || exit 126; exec "$@"']
_MOST_UNREAD, _LONGEST_PID, _SIGNALLED = 8, 32, 128
_LONGEST_WARNING = 1024 * 1024


class Run:
    """Output that nobody listens to is dropped, and the slowest listener sets the pace."""

    pid: int

    def __init__(self, stream: AsyncStream, config: Json, tag: str | None, *, has_terminal: bool) -> None:
        self.stream, self.config, self.tag = stream, config, tag
        self.was_signalled = False
        self.has_terminal = has_terminal
        self._listeners: dict[object, list[Json | SandctlError]] = {}
        self._changes = Changes()
        self._early: list[Json] = []

    def _data(self, name: str, data: bytes) -> Json:
        return {"data": {"pty" if self.has_terminal else name: base64.b64encode(data).decode()}}

    async def start(self) -> None:
        said, warned = b"", b""
        async for output in self.stream:
            if output.stream == "stderr":  # the loader may warn before the shell runs
                warned += output.data
            else:
                said += output.data
            if b"\n" in said or len(said) > _LONGEST_PID or len(warned) > _LONGEST_WARNING:
                break
        first, _, rest = said.partition(b"\n")
        if not (first.strip().isdigit() and len(first) < _LONGEST_PID):
            await self.stream.close()
            if self.stream.timed_out:
                raise DeadlinePassed("the command ran out of time before it started")
            raise SandboxFailed(
                f"the command did not start: {(warned + said)[:200].decode(errors='replace')!r}"
            )
        self.pid = int(first)
        self._early = [
            self._data(name, data) for name, data in (("stderr", warned), ("stdout", rest)) if data
        ]

    def join(self) -> AsyncGenerator[Json, None]:
        """It hears all from this moment on. It must be iterated at once."""
        unread: list[Json | SandctlError] = [{"start": {"pid": self.pid}}, *self._early]
        self._listeners[name := object()], self._early = unread, []

        async def events() -> AsyncGenerator[Json, None]:
            try:
                while True:
                    await self._changes.until(lambda: unread)
                    event = unread.pop(0)
                    self._changes.notify()
                    if isinstance(event, SandctlError):
                        raise event
                    yield {"event": event}
                    if "end" in event:
                        return
            finally:
                del self._listeners[name]
                self._changes.notify()

        return events()

    def _tell(self, event: Json | SandctlError) -> None:
        for unread in self._listeners.values():
            unread.append(event)
        self._changes.notify()

    async def follow(self) -> None:
        try:
            async for output in self.stream:
                self._tell(self._data(output.stream, output.data))
                await self._changes.until(
                    lambda: all(len(one) < _MOST_UNREAD for one in self._listeners.values())
                )
            if self.stream.timed_out:
                raise DeadlinePassed("the command ran out of time")
            if (code := self.stream.exit_code) is None:
                raise WorkInterrupted("the command was cut off")
            is_signal = self.was_signalled and code > _SIGNALLED
            status = f"signal {code - _SIGNALLED}" if is_signal else f"exit status {code}"
            why = {"error": " ".join([status, *map(str, self.stream.limits)])} if code else {}
            self._tell(
                {
                    "end": {
                        "exitCode": -1 if is_signal else code,
                        "exited": not is_signal,
                        "status": status,
                        **why,
                    }
                }
            )
        except SandctlError as error:
            self._tell(error)
        finally:
            with suppress(SandctlError):
                await self.stream.close()


class Runs:
    MOST = 256

    def __init__(self) -> None:
        self._running: dict[str, dict[Run, asyncio.Task[None]]] = {}

    def of(self, sandbox: str) -> list[Run]:
        return list(self._running.get(sandbox, ()))

    def find(self, sandbox: str, pid: int | None, tag: str | None) -> Run:
        for run in reversed(self.of(sandbox)):
            if run.pid == pid or (tag and run.tag == tag):
                return run
        raise ProcessNotFound(f"process with pid {pid} not found")

    async def start(self, sandbox: str, run: Run) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self._running[sandbox][run]
            if not self._running[sandbox]:
                del self._running[sandbox]

        if len(self.of(sandbox)) >= self.MOST:
            raise InvalidArgument(f"a sandbox may run {self.MOST} commands at once")
        await run.start()
        self._running.setdefault(sandbox, {})[run] = task = asyncio.create_task(run.follow())
        task.add_done_callback(forget)

    async def ended(self, sandbox: str, run: Run, patience: float) -> None:
        if task := self._running.get(sandbox, {}).get(run):
            await asyncio.wait([task], timeout=patience)

    def __bool__(self) -> bool:
        return bool(self._running)
