"""Joins this process's three streams, or its terminal, to a command in a sandbox."""

import asyncio
import os
import signal
import termios
import tty as terminal_modes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from sandctl.api.chunks import Chunks
from sandctl.api.execution import Execution, Invocation
from sandctl.api.routing import Router
from sandctl.cli import thin
from sandctl.cli.console import tell
from sandctl.cli.invoker import invoker
from sandctl.cli.refused_hosts import refusal_hint
from sandctl.text import printable
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.units import format_duration

_WARNING_POLL = 0.5
_END_OF_INPUT = b"\x04"


def _typed(pieces: Iterator[bytes]) -> Iterator[bytes]:
    yield from pieces
    yield _END_OF_INPUT * 2  # the first may only finish a line


def attach(router: Router, key: SandboxKey, invocation: Invocation, *, stdin: bool, tty: bool) -> int:
    """The exit status to give."""
    asker = invoker.get()
    if stdin:
        invocation = replace(invocation, stdin=Chunks(_typed(asker.stdin()) if tty else asker.stdin()))
    if tty:
        env = {"TERM": os.environ.get("TERM") or "xterm", **(invocation.env or {})}
        invocation = replace(invocation, env=env, interactive=True, terminal=True)
    core, execution, began = router.core, Execution(router, key, invocation), router.context.clock.now()

    async def pass_output_on() -> None:
        while chunk := await execution.read():
            await asker.write(core, *chunk)

    try:
        with ExitStack() as stack:
            stack.callback(lambda: core.run(execution.close()))
            asker.wait(core, execution.start())
            if tty:
                _join_terminal(stack, router, execution, stdin)
            asker.wait(core, pass_output_on())
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    # In a terminal session, a limit may have been hit long before the end, so it is reported only on failure.
    messages = {hit.key: hit.message for hit in execution.limits if execution.exit_code or not tty}
    if (
        execution.exit_code
        and execution.lease
        and (hint := refusal_hint(router, execution.lease.route, began))
    ):
        messages["egress.allow"] = hint
    for message in messages.values():
        tell("limit", "yellow", message)
    if execution.timed_out:
        tell(
            "error",
            "red",
            f"the command was ended after {format_duration(invocation.timeout or 0)} (--timeout)",
        )
    return execution.exit_code or 0


def _join_terminal(stack: ExitStack, router: Router, execution: Execution, stdin: bool) -> None:
    def resize(*_: object) -> None:
        with suppress(OSError):
            columns, rows = os.get_terminal_size(1)
            router.core.start(execution.resize(rows, columns))

    # Unwinding puts the terminal back as it was.
    for number in (signal.SIGTERM, signal.SIGHUP):
        stack.callback(signal.signal, number, signal.signal(number, _leave))
    if stdin and os.isatty(0):
        stack.enter_context(_raw())
    stack.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resize))
    resize()
    router.core.start(_warn(router, execution))


def _leave(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    terminal_modes.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # it has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, before)


async def _warn(router: Router, execution: Execution) -> None:
    """Tells the person at the terminal that its container is on its way out."""
    told = None
    with suppress(SandctlError, OSError):
        while execution.lease and not execution.closed:
            retirement = router.state.records.retirement(execution.lease.route.container_id)
            if retirement is not None and retirement != told:
                told, now = retirement, router.context.clock.now()
                ending = "keeps the old container until you leave"
                if retirement.deadline is not None:
                    ending = f"ends in {format_duration(max(round(retirement.deadline - now), 0))}"
                notice = f"\r\nsandctl: {printable(retirement.reason)}; this terminal {ending}.\r\n"
                await router.core.blocking(thin.write, 2, notice.encode())
            await asyncio.sleep(_WARNING_POLL)
