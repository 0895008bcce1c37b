"""Joins a socket on the host to a connection in a sandbox."""

import socket
import threading
from contextlib import suppress

from sandctl.channel.resident import wire
from sandctl.channel.transport import Running
from sandctl.engine.protocol import STDOUT
from sandctl_policy.errors import SandctlError


def join(near: socket.socket, far: Running) -> None:
    """Returns when the sandbox's side has ended, with both closed."""

    def inward() -> None:
        try:
            while (data := near.recv(wire.CHUNK)) and far.write(data):
                pass
            far.close_stdin()
        except OSError:
            far.cancel(abandon=True)

    with near:
        (reader := threading.Thread(target=inward, name="sandctl-port-inward", daemon=True)).start()
        with suppress(OSError, SandctlError):
            while chunk := far.read():
                if chunk[0] == STDOUT:
                    near.sendall(chunk[1]) if chunk[1] else near.shutdown(socket.SHUT_WR)
        far.cancel(abandon=True)
        with suppress(OSError):
            near.shutdown(socket.SHUT_RDWR)
        reader.join()
