"""A port that leads to a socket. The API's own port would be anyone's to take between two watchers."""

import socket
import socketserver
import threading
from contextlib import suppress
from pathlib import Path


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class _Handler(socketserver.BaseRequestHandler):
    server: "Relay"

    def handle(self) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as onward:
            onward.connect(str(self.server.path))
            (back := threading.Thread(target=_copy, args=(onward, self.request), daemon=True)).start()
            _copy(self.request, onward)
            back.join()


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, path: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.path, self.address = path, f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()
