"""One command from its start to its end: its lease, its input, its deadline, and why it stopped."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sandctl.api import arguments, cancellation
from sandctl.api.arguments import CommandLine, Data, Path
from sandctl.api.chunks import chunks_of
from sandctl.api.routing import Lease, Router
from sandctl.channel.transport import Command, Running
from sandctl.errors import OutcomeUnknown, WorkInterrupted

TIMED_OUT = 124
_KILLED = 137
# Any pipe takes this much at once, so it needs no thread to write it.
_SMALL_INPUT = 16 * 1024


@dataclass(frozen=True)
class Invocation:
    argv: Sequence[str]
    cwd: str = "."
    env: Mapping[str, str] | None = None
    timeout: float | None = None
    stdin: Iterator[bytes] | None = None
    small_stdin: bool = False
    interactive: bool = False
    over: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def of(
        cls,
        command: CommandLine,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: Data | None = None,
        interactive: bool = False,
    ) -> "Invocation":
        over = threading.Event()
        return cls(
            arguments.argv_of(command),
            arguments.path_text("." if cwd is None else cwd),
            arguments.env_of(env),
            arguments.seconds_of(timeout),
            None if stdin is None else chunks_of(stdin, over),
            isinstance(stdin, bytes | str) and len(stdin) <= _SMALL_INPUT // 4,
            interactive,
            over,
        )

    def command(self, lease: Lease, **more: Any) -> Command:
        cwd = arguments.inside(self.cwd, lease.route.target.spec.workdir)
        loopback, has_stdin = lease.route.loopback, self.stdin is not None or self.interactive
        return Command(
            self.argv,
            cwd,
            {**loopback.env, **(self.env or {})},
            has_stdin,
            listeners=loopback.listeners,
            **more,
        )


class Execution:
    """It owns `lease`. One thread may read while another writes, and any may close."""

    def __init__(
        self,
        router: Router,
        lease: Lease,
        invocation: Invocation,
        start: Callable[[Command], Running] | None = None,
    ) -> None:
        self.exit_code: int | None = None
        self.timed_out = False
        self.lease = lease
        self.takes_input = invocation.interactive
        self._over = invocation.over
        self._router = router
        self._expired = False
        self._closed = False
        self._closing = threading.Lock()
        self._input_error: Exception | None = None
        self._timer: threading.Timer | None = None
        try:
            cancellation.check()
            self.running = (start or lease.transport.run)(invocation.command(lease))
        except BaseException:
            with lease:
                raise
        if invocation.timeout is not None:
            self._timer = threading.Timer(min(invocation.timeout, threading.TIMEOUT_MAX), self._expire)
            self._timer.daemon = True
            self._timer.start()
        if invocation.stdin is not None and invocation.small_stdin:
            self._feed(invocation.stdin, invocation.interactive)
        elif invocation.stdin is not None:
            feeding = (invocation.stdin, invocation.interactive)
            threading.Thread(target=self._feed, args=feeding, name="sandctl-stdin", daemon=True).start()
        if scope := cancellation.current.get():
            scope.on_cancel(self.close)

    def _feed(self, chunks: Iterator[bytes], keep_open: bool) -> None:
        try:
            if all(map(self.running.write, chunks)) and not keep_open and not self._over.is_set():
                self.running.close_stdin()
        except Exception as error:
            # Ending its input here would pass a part off as the whole.
            self._input_error = error
            self.running.cancel(abandon=False)

    def _expire(self) -> None:
        self._expired = True
        self.running.cancel(abandon=False)
        # Nothing of it runs now, and its reader may never come back.
        self.lease.release()

    def read(self) -> tuple[int, bytes] | None:
        """None at the end, and once closed."""
        if self._closed:
            return None
        try:
            if chunk := self.running.read():
                return chunk
            if not self._closed:
                self._conclude(self.running.exit_code)
        except OutcomeUnknown as error:
            if self._closed:
                return None
            self.close()
            raise self.lease.explained(error) from None
        except BaseException:
            self.close()
            raise
        self.close()
        return None

    def _conclude(self, code: int) -> None:
        if self._input_error is not None:
            raise self._input_error
        route = self.lease.route
        # A container's removal can kill the command an instant before it ends the stream.
        if (
            code == _KILLED
            and not self._expired
            and (cause := self._router.cut_off(route.key, route.container_id))
        ):
            raise cause
        self.timed_out = self._expired and code == _KILLED
        self.exit_code = TIMED_OUT if self.timed_out else code

    def close(self) -> None:
        """Ends the command's whole tree, if it still runs."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._over.set()
            if self._timer:
                self._timer.cancel()
            try:
                with suppress(WorkInterrupted):
                    self.running.cancel(abandon=True)
            finally:
                self.lease.release()
