"""A download through the proxy from inside a sandbox, beside the same one on the host's loopback."""

import socket
import statistics
import subprocess
import threading

from bench import Results, instance
from sandctl import SandboxManager

SIZE = 2**30


def _serve(listener: socket.socket) -> None:
    block = bytes(2**20)
    while True:
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % SIZE)
            for _ in range(SIZE // len(block)):
                connection.sendall(block)


def measure(results: Results) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    host = f"127.0.0.1:{listener.getsockname()[1]}"
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    curl = ["curl", "-fsS", "-o", "/dev/null", "-w", "%{speed_download}", f"http://{host}/"]
    with instance() as one:
        one.write(egress={"allow": [host]})
        with SandboxManager(one.path) as manager:
            box = manager.get_or_create()
            for kind, flags in (("plain HTTP", []), ("CONNECT", ["--proxytunnel"])):
                turns = [
                    (box.exec([*curl, *flags]).stdout, subprocess.check_output([*curl, "--noproxy", "*"]))
                    for _ in range(7)
                ]
                speed, direct = (statistics.median(map(float, own)) / 1e6 for own in zip(*turns, strict=True))
                results.add(
                    f"1 GiB through the proxy, by {kind}", speed, "MB/s", "direct, on loopback", direct
                )
