"""A socket straight from the program in a sandbox to this process, through the folder that the sandbox mounts.

The engine copies an exec's stream through two processes of its own, which doubles the time of a small call.
"""

import hmac
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from secrets import token_hex

from sandctl.channel.resident import wire
from sandctl.forking import keep_from_children
from sandctl.store import sockets
from sandctl.store.disk import remove_file

# Any process in the sandbox may connect too, any number of times, so only this many connections are checked.
_MOST_STRANGERS = 8


async def connected(folder: str, dial: Callable[[str, str], Awaitable[bool]]) -> socket.socket | None:
    """Returns a socket to the resident program, or None if it can't connect.

    `dial` asks the program to connect to a name in the folder, and to send a token that proves who it is.
    """
    # The watcher ignores the removal of a name of this form.
    name, token = f".new-{token_hex(8)}", token_hex(16)
    try:
        with suppress(OSError), sockets.listen(os.path.join(folder, name), 0o666) as listener:
            listener.setblocking(False)
            if not await dial(name, token):
                return None
            for _ in range(_MOST_STRANGERS):
                if _says(connection := listener.accept()[0], token):
                    keep_from_children(connection)
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.WINDOW)
                    return connection
                connection.close()
    finally:
        with suppress(OSError):
            remove_file(os.path.join(folder, name))
    return None


def _says(connection: socket.socket, token: str) -> bool:
    connection.setblocking(False)
    with suppress(OSError):
        return hmac.compare_digest(connection.recv(len(token)), token.encode())
    return False
