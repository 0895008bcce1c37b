"""Runs a program on the host to its end. If the call is cancelled, all that the program started is killed."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE
from contextlib import suppress

from sandctl.gateway.tools.launching import Launch

MOST_OUTPUT = 4 * 1024 * 1024
_LINGER = 0.2


async def run_program(launch: Launch, stdin: bytes) -> tuple[int, bytes, bytes]:
    """Its exit code, stdout and stderr. One byte past `MOST_OUTPUT` tells that a stream was cut."""
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *launch.argv,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=launch.cwd,
            env=launch.env,
            start_new_session=True,
        )
    )
    try:
        # Cancelled here, asyncio would kill only the first process, and wait on pipes that its children hold.
        process = await asyncio.shield(starting)
    except asyncio.CancelledError:
        starting.add_done_callback(_end_if_started)
        raise
    kept = bytearray(), bytearray()
    pumps = asyncio.gather(
        _feed(process, stdin), _drain(process.stdout, kept[0]), _drain(process.stderr, kept[1])
    )
    ended = asyncio.gather(pumps, process.wait())
    try:
        # A daemon that it leaves may never close the pipes.
        while not ended.done() and process.returncode is None:
            await asyncio.wait([ended], timeout=_LINGER)
        await asyncio.wait([ended], timeout=_LINGER)
    except asyncio.CancelledError:
        _end_if_started(starting)
        raise
    return process.returncode or 0, bytes(kept[0]), bytes(kept[1])


def _end_if_started(starting: asyncio.Future[asyncio.subprocess.Process]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter if only zombies remain
            os.killpg(starting.result().pid, signal.SIGKILL)


async def _feed(process: asyncio.subprocess.Process, data: bytes) -> None:
    assert process.stdin is not None
    with suppress(ConnectionError):  # it need not read it
        process.stdin.write(data)
        await process.stdin.drain()
    process.stdin.close()


async def _drain(pipe: asyncio.StreamReader | None, kept: bytearray) -> None:
    while pipe and (data := await pipe.read(256 * 1024)):
        kept += data[: MOST_OUTPUT + 1 - len(kept)]
