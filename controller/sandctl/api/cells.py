"""Runs one cell on a Jupyter kernel in the sandbox. `channel/resident/kernels.py` is the other end."""

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field

from sandctl.api import arguments
from sandctl.api.code_results import CodeError, CodeResult, Happening, Printed, Shown, happening
from sandctl.api.execution import Execution, Invocation
from sandctl.api.lease import Lease
from sandctl.api.output import collect
from sandctl.api.recording import Entry, Subject
from sandctl.api.routing import Router
from sandctl.api.witness import Witness
from sandctl.channel import bootstrap
from sandctl.channel.limits import KILLED, LimitHit
from sandctl.channel.lines import Lines
from sandctl.channel.resident.wire import NO_KERNEL
from sandctl.channel.transport import NO_SUCH_PROGRAM, Running, counters_of
from sandctl.engine.protocol import STDERR
from sandctl.errors import ImageError, InvalidArgument, ProtocolError, SandboxFailed
from sandctl.text import printable
from sandctl_policy.identity import SandboxKey

PYTHON = "python3"
_SOCKETS = "/dev/shm/.sandctl-kernels"
_START_PATIENCE = 90.0
# The keeper, which is the program that runs the kernel, kills one that ignores interrupts well within this time.
_END_PATIENCE = 10.0
_TRIES = 3
# JSON may spell one character in twelve bytes.
_SPELLING, _ROOM_TO_END = 12, 64 * 1024


@dataclass(frozen=True)
class Context:
    """Names one kernel, and so one set of variables. That kernel's processes carry its `marker`."""

    name: str | None = None
    kernel: str = PYTHON
    cwd: str = "."

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and 0 < len(self.name) <= 256):
            raise InvalidArgument("context is a name of 1 to 256 characters, or None for the default one")

    @property
    def marker(self) -> str:
        return hashlib.sha256(json.dumps(self.name or "default").encode()).hexdigest()[:16]


@dataclass
class Cell:
    """Its `restarted`, `timed_out`, `truncated` and `limits` are known once `run` has ended."""

    router: Router
    key: SandboxKey
    code: str
    context: Context
    timeout: float | None
    max_output: int
    env: Mapping[str, str] = field(default_factory=dict)
    restarted: bool = False
    timed_out: bool = False
    truncated: bool = False
    limits: tuple[LimitHit, ...] = ()
    _deadline: float | None = None

    async def run(self) -> AsyncGenerator[Happening, None]:
        """Yields what the cell does. Closing the generator early interrupts the cell."""
        entry = Entry(self.router, self.key, Subject("command", ["run_code", self.code]), self.env)
        has_failed = False
        try:
            async with await self.router.lease(self.key) as lease, aclosing(self._run(lease)) as happenings:
                entry.note_if_long()
                async for one in happenings:
                    has_failed |= isinstance(one, CodeError)
                    yield one
        except BaseException as error:
            entry.note_error(error)
            raise
        entry.note("timeout" if self.timed_out else "failed" if has_failed else "ok")

    async def _run(self, lease: Lease) -> AsyncGenerator[Happening, None]:
        quota, witness = await lease.quota(), Witness(lease.spec, lease.transport, ())
        await lease.listen()
        env = {**lease.route.loopback.env, **self.env}
        request = json.dumps({"code": self.code, "env": env, "room": self.max_output}).encode() + b"\n"
        for _ in range(_TRIES):  # a kernel that has died takes no cell, and its keeper then goes too
            running = await self._connect(lease)
            try:
                await running.write(request)
                self._deadline = self.timeout and asyncio.get_running_loop().time() + self.timeout
                lines = Lines(running.read, self.max_output * _SPELLING + _ROOM_TO_END)
                if not await self._begin(lines):
                    if self.timed_out:
                        yield CodeError(
                            "TimeoutError", "it was not run, since an earlier cell was still running", ""
                        )
                        return
                    continue
                room = self.max_output + _ROOM_TO_END
                while (line := await self._next(lease, running, lines)) and line[0] != "end":
                    if line[0] == "truncated":
                        self.truncated = True
                        continue
                    if (room := room - _weight(one := happening(*line))) < 0:
                        raise ProtocolError("the sandbox's kernel sent more than it was asked for")
                    if isinstance(one, CodeError):
                        witness.saw(STDERR, one.value.encode(errors="replace"))
                    yield one
                ending = line[1] if line and isinstance(line[1], dict) else {"code": -9}
            finally:
                await running.cancel(abandon=True)
            code = KILLED if ending.get("code") is not None else 0
            if code and (cause := self.router.cut_off(self.key, lease.route.container_id)):
                raise cause
            before, after = (
                part if isinstance(part := ending.get(name), dict) else {} for name in ("before", "after")
            )
            over_disk = quota is not None and await quota.was_hit(code)
            self.limits = witness.limits(code, counters_of(before, after), over_disk)
            if code:
                why = (
                    "it did not stop when it was interrupted"
                    if (self.timed_out or self.truncated) and not self.limits
                    else "it ended while it ran the cell"
                )
                yield CodeError(
                    "KernelDied",
                    " ".join([f"The kernel's variables are lost: {why}.", *map(str, self.limits)]),
                    "",
                )
            return
        raise SandboxFailed(f"the kernel in {self.key} does not stay up")

    async def _begin(self, lines: Lines) -> bool:
        try:
            async with asyncio.timeout_at(self._deadline):
                line = await lines.next()
        except TimeoutError:
            self.timed_out = True
            return False
        if line:
            self.restarted = self.router.state.kernels.is_another(
                self.key, self.context.marker, ascii(line[1])[:64].encode()
            )
        return line is not None

    async def _next(self, lease: Lease, running: Running, lines: Lines) -> tuple[str, object] | None:
        while True:
            try:
                async with asyncio.timeout_at(self._deadline):
                    return await lines.next()
            except TimeoutError:
                if self.timed_out:
                    await lease.transport.end(self.context.marker)
                    return None
                self.timed_out, self._deadline = True, asyncio.get_running_loop().time() + _END_PATIENCE
                running.close_stdin()

    async def _connect(self, lease: Lease) -> Running:
        context, spec = self.context, lease.spec
        if running := await lease.transport.connect(path := f"{_SOCKETS}/{context.marker}"):
            return running
        argv = bootstrap.kernel_keeper(path, context.kernel, arguments.inside(context.cwd, spec.workdir))
        starting = Invocation(argv, "/", timeout=_START_PATIENCE, expendable=False, marker=context.marker)
        # This is shielded, since cancelling it would kill a kernel that another caller has just started under the
        # same marker.
        result = await asyncio.shield(
            collect(Execution(self.router, self.key, starting, lease), _ROOM_TO_END)
        )
        if result.exit_code in (NO_KERNEL, NO_SUCH_PROGRAM):
            raise ImageError(
                f"the image {spec.image} has no Jupyter kernel; set docker.image to sandctl-data, "
                "or add `packages: {pip: [ipykernel]}` to the sandbox's policy"
                if context.kernel == PYTHON
                else f"the image {spec.image} has no Jupyter kernel named {context.kernel}; add one to it"
            )
        if result.exit_code == 0 and (running := await lease.transport.connect(path)):
            return running
        said = printable(result.stderr.strip().rpartition("\n")[2][:300]) or "it said nothing"
        raise SandboxFailed(
            " ".join([f"can't start a kernel in {self.key}: {said}.", *map(str, result.limits)])
        )


def _weight(one: Happening) -> int:
    """How much of `max_output` this uses up. It must never be more than the keeper counts for it."""
    if isinstance(one, Printed):
        return max(len(one.text), 1)
    return len(json.dumps(one.data)) if isinstance(one, Shown) else 1


async def run_cell(cell: Cell) -> CodeResult:
    printed: dict[str, list[str]] = {"stdout": [], "stderr": []}
    results, text, error = [], None, None
    async with aclosing(cell.run()) as happenings:
        async for one in happenings:
            if isinstance(one, Printed):
                printed[one.stream].append(one.text)
            elif isinstance(one, Shown):
                results.append(one.data)
                text = str(one.data["text/plain"]) if one.is_main and "text/plain" in one.data else text
            elif isinstance(one, CodeError):
                error = one
    if cell.truncated and error is None:
        error = CodeError(
            "OutputTooLarge", f"its output passed {cell.max_output} characters, so it was interrupted", ""
        )
    out, err = map("".join, printed.values())
    return CodeResult(
        text, out, err, results, error, cell.restarted, cell.timed_out, cell.truncated, cell.limits
    )


async def end_kernel(router: Router, key: SandboxKey, context: Context) -> None:
    router.state.kernels.forget(key, context.marker)
    async with await router.lease(key) as lease:
        await lease.transport.end(context.marker)
