"""Keeps a forked child from holding this process's sockets open, which would hide its death from the far end."""

import os
import socket
import weakref

_private: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def keep_from_children(connection: socket.socket) -> None:
    _private.add(connection)


def _let_go() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    # They are replaced and not closed, since the child's socket object would later close whatever had that number by
    # then.
    for descriptor in (connection.fileno() for connection in _private):
        if descriptor >= 0:
            os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
    _private.clear()


os.register_at_fork(after_in_child=_let_go)
