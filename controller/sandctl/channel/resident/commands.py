"""Runs one command, and moves its three streams."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import struct
import subprocess
import termios
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from sandctl.channel.resident import counters, wire
from sandctl.channel.resident.sockets import is_free
from sandctl.channel.resident.sweep import carried, sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO

    from sandctl.channel.resident.call import Call, Request, Steps, Task

# How long output may still come once the command has exited. A daemon it left may never close the pipe.
_LINGER = 0.2


def _own_environment() -> dict[str, str]:
    """The environment as the container gave it. Python adds to `os.environ` as it starts."""
    with open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry)
        return {name: value for name, _, value in entries}


_ENVIRONMENT = _own_environment()
left_open: list[IO[bytes]] = []
"""Pipes of daemons that outlived their command. They are drained, since closing them would end the daemon."""


def hand_over_pipes() -> None:
    """Gives each open pipe a small reader as this program ends. The reader ends with the pipe's last writer."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for pipe in left_open:
        with suppress(OSError):
            subprocess.Popen(["wc", "-c"], 0, None, pipe, subprocess.DEVNULL, subprocess.DEVNULL)


@contextmanager
def _children_expendable() -> Iterator[None]:
    """Raises this program's OOM score while it starts a child, so that the kernel kills the child first.

    No process may lower its score below the one that it began with. Setting the score in the child would need a whole
    fork, which doubles the time of a short command.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, score := os.open("/proc/self/oom_score_adj", os.O_RDWR))
            own = os.pread(score, 16, 0)
            os.write(score, b"1000")
            stack.callback(os.write, score, own)
        yield


def _start(request: Request, argv: list[str]) -> subprocess.Popen[bytes]:
    env = {**_ENVIRONMENT, "PWD": request["cwd"], **request["env"], wire.MARKER: request["marker"]}
    stdin = subprocess.PIPE if request["stdin"] else subprocess.DEVNULL
    pipe = subprocess.DEVNULL if request["detach"] else subprocess.PIPE
    try:
        with _children_expendable() if request["expendable"] else nullcontext():
            return subprocess.Popen(
                argv, 0, None, stdin, pipe, pipe, cwd=request["cwd"], env=env, start_new_session=True
            )
    except OSError as error:
        if error.errno != errno.ENOEXEC or argv is not request["argv"]:
            raise
    # A script with no #! line, which a shell would run.
    return _start(request, ["sh", "-c", 'exec "$@"', "sh", *argv])


def run(call: Call, request: Request) -> Task:
    before = counters.read()
    result = yield from _run(call, request)
    return {**result, "before": before, "after": counters.read()}


def end(call: Call, request: Request) -> Task:
    """Ends a process tree that belongs to no call, such as that of a background process."""
    sweep(None, request["tree"])
    yield from ()
    return {}


def find(call: Call, request: Request) -> Task:
    for marker in carried(request["markers"]):
        yield from call.send_in_turn(f"{marker}\n".encode())
    return {"code": 0}


def _run(call: Call, request: Request) -> Task:
    # Listeners are checked for each command, so that one that was killed comes back.
    for port, argv in request["listeners"]:
        if is_free(port):
            with suppress(OSError, subprocess.SubprocessError):
                subprocess.run(
                    argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, timeout=10, check=False
                )
    if not os.access(workdir := request["workdir"], os.X_OK):
        with suppress(OSError):
            os.chmod(workdir, os.stat(workdir).st_mode | 0o700)
    try:
        process = _start(request, request["argv"])
    except OSError as error:
        name = "can't fork" if error.errno == errno.EAGAIN else error.filename or request["argv"][0]
        call.send(wire.STDERR, f"sandctl: {name}: {error.strerror}\n".encode(errors="replace"))
        return {"code": 127 if error.errno == errno.ENOENT and name != request["cwd"] else 126}
    if request["detach"]:
        return {"code": 0}
    assert process.stdout is not None
    assert process.stderr is not None
    outputs = {
        process.stdout.fileno(): (wire.STDOUT, process.stdout),
        process.stderr.fileno(): (wire.STDERR, process.stderr),
    }
    try:
        yield from _pump(call, process, outputs, request["marker"])
    except BaseException:
        sweep(process.pid, request["marker"])
        raise
    finally:
        left_open.extend(pipe for _, pipe in outputs.values())
        if process.stdin:
            process.stdin.close()
    return {"code": process.returncode if process.returncode >= 0 else 128 - process.returncode}


def _pump(
    call: Call, process: subprocess.Popen[bytes], outputs: dict[int, tuple[int, IO[bytes]]], marker: str
) -> Steps:
    feeder = _Feeder(call, process.stdin)
    swept, give_up_at = False, None
    while outputs or process.returncode is None:
        if call.cancelled and not swept:
            sweep(process.pid, marker)
            call.signal(wire.SWEPT)
            swept = True
        if give_up_at is None and process.poll() is not None:
            give_up_at = time.monotonic() + _LINGER
            continue
        left = None if give_up_at is None else give_up_at - time.monotonic()
        if left is not None and left <= 0:
            yield from _flush(call, outputs)
            return
        ready = yield list(outputs) if call.credit > 0 else [], feeder.feed(), left
        for descriptor in ready & outputs.keys():
            if call.credit <= 0:
                break
            if data := os.read(descriptor, wire.CHUNK):
                call.send(outputs[descriptor][0], data)
            else:
                outputs.pop(descriptor)[1].close()


def _flush(call: Call, outputs: dict[int, tuple[int, IO[bytes]]]) -> Steps:
    """What is in the pipes now includes all that the command itself wrote, however slow its reader."""
    waiting = {fd: struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, b"\0" * 4))[0] for fd in outputs}
    for descriptor, size in waiting.items():
        while size > 0:
            while call.credit <= 0:
                yield [], [], None
            data = os.read(descriptor, min(size, wire.CHUNK))
            call.send(outputs[descriptor][0], data)
            size -= len(data) or size


class _Feeder:
    def __init__(self, call: Call, pipe: IO[bytes] | None) -> None:
        self._call = call
        self._pipe = pipe
        self._unwritten = memoryview(b"")
        if pipe:
            os.set_blocking(pipe.fileno(), False)

    def feed(self) -> list[int]:
        """Writes what it can, and returns the descriptor to wait for, if any."""
        while self._unwritten or self._call.inbox:
            self._unwritten = self._unwritten or memoryview(self._call.take())
            if self._pipe is None:
                self._unwritten = memoryview(b"")
                continue
            try:
                self._unwritten = self._unwritten[os.write(self._pipe.fileno(), self._unwritten) :]
            except BlockingIOError:
                return [self._pipe.fileno()]
            except OSError:  # it reads no more, which is its own business
                self._close()
        if self._call.input_ended:
            self._close()
        return []

    def _close(self) -> None:
        if self._pipe:
            self._pipe.close()
            self._pipe = None
