"""A listening socket is the watcher's, but a process of its own serves it, so that no call ends with the watcher.

The two are joined by a line. The server sends a byte on it once it serves, and gives the socket up at the line's end.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from sandctl.forking import keep_from_children
from sandctl.reconcile.context import Context
from sandctl.store import sockets

# In the background, so that it is not the watcher's child to wait for.
_START = 'exec 3<&0; "$@" <&3 3<&- &'
_DOOR_PATIENCE = 3.0


async def _until_ended(line: socket.socket) -> bool:
    has_served = False
    line.setblocking(False)
    with suppress(OSError):
        while await asyncio.get_running_loop().sock_recv(line, 1):
            has_served = True
    return has_served


async def lend(context: Context, listener: socket.socket, module: str, arguments: list[str]) -> bool:
    """To a new server, for as long as that takes calls. False where it never did."""
    with suppress(OSError):
        ours, theirs = socket.socketpair()
        keep_from_children(ours)
        with ours:
            with theirs:
                await context.core.blocking(
                    subprocess.call,
                    ["/bin/sh", "-c", _START, "sh", sys.executable, "-P", "-m", module, *arguments],
                    stdin=theirs.fileno(),
                    stdout=listener.fileno(),
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            return await _until_ended(ours)
    return False


def borrowed() -> tuple[socket.socket, socket.socket]:
    """In a new server: the listener, and the line."""
    line, listener = socket.socket(fileno=os.dup(0)), socket.socket(fileno=os.dup(1))
    for descriptor in (0, 1):
        os.dup2(2, descriptor)
    return listener, line


async def lend_again(context: Context, listener: socket.socket, door: str, terms: dict[str, Any]) -> bool:
    """As `lend`, to a server that still runs and listens at `door`. It may decline the `terms`."""

    def offer(line: socket.socket) -> bytes:
        socket.send_fds(line, [b"."], [listener.fileno()])
        line.sendall(json.dumps(terms).encode() + b"\n")
        return line.recv(1)

    with suppress(OSError), sockets.connect(door, _DOOR_PATIENCE) as line:
        keep_from_children(line)
        if await context.core.blocking(offer, line):
            await _until_ended(line)
            return True
    return False


def offered(line: socket.socket) -> tuple[socket.socket, dict[str, Any]]:
    """In the server, for a connection to its door. Raises OSError or ValueError where the watcher has gone."""
    line.settimeout(_DOOR_PATIENCE)
    [descriptor] = socket.recv_fds(line, 1, 1)[1]
    listener = socket.socket(fileno=descriptor)
    try:
        listener.set_inheritable(False)
        with line.makefile("rb") as text:
            return listener, json.loads(text.readline())
    except BaseException:
        listener.close()
        raise
