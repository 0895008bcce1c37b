"""A listening socket is the watcher's, but a process of its own serves it, so that no call ends with the watcher."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import suppress

from sandctl.forking import keep_from_children
from sandctl.reconcile.context import Context

# In the background, so that it is not the watcher's child to wait for.
_START = 'exec 3<&0; "$@" <&3 3<&- &'


async def lend(context: Context, listener: socket.socket, module: str, arguments: list[str]) -> bool:
    """For as long as a server takes calls. False where it never did."""
    loop, has_served = asyncio.get_running_loop(), False
    with suppress(OSError):
        ours, theirs = socket.socketpair()
        keep_from_children(ours)
        with ours:
            with theirs:
                await context.core.blocking(
                    subprocess.call,
                    [
                        "/bin/sh",
                        "-c",
                        _START,
                        "sh",
                        sys.executable,
                        "-P",
                        "-m",
                        module,
                        *arguments,
                    ],
                    stdin=theirs.fileno(),
                    stdout=listener.fileno(),
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            ours.setblocking(False)
            while await loop.sock_recv(ours, 1):
                has_served = True
    return has_served


def borrowed() -> tuple[socket.socket, socket.socket]:
    """In the server: the listener, and the line to the watcher. It sends a byte once it serves, and stops at its end."""
    watcher, listener = socket.socket(fileno=os.dup(0)), socket.socket(fileno=os.dup(1))
    for descriptor in (0, 1):
        os.dup2(2, descriptor)
    return listener, watcher
