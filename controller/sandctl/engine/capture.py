"""Runs one short command through an engine, for the controller's own needs."""

import re
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from secrets import token_hex

from sandctl.engine.exec_socket import socket_of
from sandctl.engine.framing import READ_SIZE, Splitter
from sandctl.engine.protocol import Engine
from sandctl.ids import ContainerId

_TICK = 0.1
_KEPT_BYTES = 64 * 1024
# The engine closes the output pipe when this shell ends, and a daemon that then wrote to it would die. So once the
# caller has disconnected, the shell leaves a reader on the pipe. If memory runs out, the command is killed first.
# The shell's own "Killed" goes to stdout too, since on stderr it could arrive after the end.
_TELL_END = """
exec 2>&1
trap : TERM
({ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null; exec "$@") </dev/null
code=$?
[ ! -p /proc/$$/fd/1 ] || [ ! -r /proc/$$/fd/1 ] || exec 4</proc/$$/fd/1
echo "$0 $code."
trap '' HUP INT QUIT TERM
read -r _
wc -c <&4 >/dev/null 2>&1 &
"""
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class Captured:
    """`output` is the end of both streams together."""

    exit_code: int | None
    output: str
    timed_out: bool


def capture(
    engine: Engine,
    container_id: ContainerId,
    argv: Sequence[str],
    timeout: float,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    user: str | None = None,
    tick: Callable[[float], None] = lambda elapsed: None,
    leaves_daemons: bool = False,
) -> Captured:
    """`tick` is called while it waits, and may raise to give up. The process is not ended.

    A daemon can hold the output open, and some engines wait for it. With `leaves_daemons`, a shell reports the exit.
    """
    token = token_hex(12)
    ending = re.compile(rb"%s (\d+)\.\n" % token.encode())
    process = engine.exec(
        container_id,
        ["sh", "-c", _TELL_END, token, *argv] if leaves_daemons else argv,
        env=env,
        cwd=cwd,
        user=user,
    )
    started, splitter, tail = time.monotonic(), Splitter(), bytearray()
    with ExitStack() as stack:
        sockets = stack.enter_context(ExitStack())
        stack.callback(process.close)
        if not leaves_daemons:
            process.close_stdin()
        connection, early = socket_of(process, has_input=False)
        sockets.enter_context(connection)
        data: bytes | None = early
        ticked_at = 0.0
        while data is not None:
            tail += b"".join(piece for _, piece in splitter.feed(data))
            if ended := ending.search(bytes(tail)):
                return Captured(int(ended[1]), _text(tail[: ended.start()]), False)
            del tail[:-_KEPT_BYTES]
            if (elapsed := time.monotonic() - started) >= timeout:
                return Captured(None, _text(tail), True)
            if elapsed >= ticked_at + _TICK:
                tick(ticked_at := elapsed)
            data = _receive(connection, min(_TICK, timeout - elapsed))
        return Captured(process.exit_code(), _text(tail), False)


def _receive(connection: socket.socket, patience: float) -> bytes | None:
    """Returns b"" if nothing came in time, and None at the end of the stream."""
    connection.settimeout(patience)
    try:
        return connection.recv(READ_SIZE) or None
    except TimeoutError:
        return b""
    except OSError:
        return None


def _text(tail: bytearray) -> str:
    # Its start may have been cut off in the middle of a character.
    return bytes(tail).lstrip(_CONTINUATION_BYTES).decode(errors="replace")
