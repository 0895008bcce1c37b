"""Presents any engine's exec as a socket. If the engine has a socket of its own, waiting for it takes no thread.

Output comes as `framing` describes, input goes as it is, and a half-close ends the input.
"""

import socket
from contextlib import suppress
from functools import partial

from sandctl.engine.framing import HEADER, READ_SIZE
from sandctl.engine.protocol import Exec
from sandctl.errors import EngineError
from sandctl.forking import keep_from_children
from sandctl.threads import start_thread


def socket_of(process: Exec, *, tty: bool = False, has_input: bool = True) -> tuple[socket.socket, bytes]:
    """Returns the socket, and any bytes already read from it. Close the process first, and then the socket."""
    if taken := process.take_socket():
        return taken
    near, far = socket.socketpair()
    for end in (near, far):
        keep_from_children(end)
    if has_input:
        keep_from_children(own := far.dup())
        start_thread("exec-input", partial(_carry_input, own, process))
    start_thread("exec-output", partial(_carry_output, process, far, tty))
    near.setblocking(False)
    return near, b""


def _carry_input(far: socket.socket, process: Exec) -> None:
    with far, suppress(OSError):
        while data := far.recv(READ_SIZE):
            with suppress(EngineError):  # the stream has ended, which its reader is about to learn
                process.write(data)
        process.close_stdin()


def _carry_output(process: Exec, far: socket.socket, tty: bool) -> None:
    with far, suppress(OSError):
        try:
            while chunk := process.read():
                far.sendall(chunk[1] if tty else HEADER.pack(chunk[0], len(chunk[1])) + chunk[1])
        finally:
            far.shutdown(socket.SHUT_WR)
