"""The engine's long-lived responses: a process's streams, and events."""

import io
import json
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import requests

from sandctl.engine.docker.client import Client
from sandctl.engine.framing import HEADER, Splitter
from sandctl.engine.protocol import STDERR, STDOUT, Event
from sandctl.errors import EngineUnavailable, Refused
from sandctl.forking import keep_from_children

_CHUNK = 256 * 1024
_BUFFERED = io.DEFAULT_BUFFER_SIZE
_EXIT_PATIENCE = 5.0
# Detaching can't be turned off: no keys mean Ctrl-P Ctrl-Q. The engine holds the first key back until
# the next one comes, so this sequence starts with the rarest key, and goes on with keys that nobody would type.
NO_DETACHING = ",".join(["ctrl-^", "ctrl-@", *secrets.token_hex(16)])


def _take_over(response: requests.Response) -> tuple[socket.socket, Any]:
    """The response's socket, with no timeout, and its reader.

    These are private attributes. Reading the socket itself, as docker-py does, loses whatever
    arrived along with the HTTP headers and is already in the reader's buffer.
    """
    reader: Any = response.raw._fp.fp  # type: ignore[union-attr]
    connection = reader.raw._sock
    connection.settimeout(None)
    keep_from_children(connection)
    return connection, reader


def _shut(connection: socket.socket, how: int) -> None:
    with suppress(OSError):
        # Shut the raw socket, since a TLS shutdown would leave the other direction unreadable.
        socket.socket.shutdown(connection, how)


class DockerExec:
    def __init__(self, client: Client, exec_id: str, tty: bool) -> None:
        self._client = client
        self._path = f"/exec/{exec_id}"
        self._tty = tty
        upgrade = {"Connection": "Upgrade", "Upgrade": "tcp"}
        self._response = client.request(
            "POST", f"{self._path}/start", json={"Tty": tty}, headers=upgrade, stream=True
        )
        self._connection, self._reader = _take_over(self._response)

    def take_socket(self) -> tuple[socket.socket, bytes] | None:
        if type(self._connection) is not socket.socket:  # it is under TLS
            return None
        self._connection.setblocking(False)
        with suppress(OSError):
            return self._connection, self._reader.read1(_BUFFERED) or b""
        return self._connection, b""

    def read(self) -> tuple[int, bytes] | None:
        try:
            if self._tty:
                data = self._reader.read1(_CHUNK)
                return (STDOUT, data) if data else None
            while len(header := self._reader.read(HEADER.size)) == HEADER.size:
                stream, size = HEADER.unpack(header)
                if data := self._reader.read(size):
                    return (STDOUT if stream == STDOUT else STDERR), data  # a third has the engine's errors
        except (OSError, ValueError):  # closed, by either side
            pass
        return None

    def write(self, data: bytes) -> None:
        try:
            self._connection.sendall(data)
        except OSError:
            raise EngineUnavailable("the stream to the container is closed") from None

    def close_stdin(self) -> None:
        _shut(self._connection, socket.SHUT_WR)

    def resize(self, rows: int, columns: int) -> None:
        with suppress(Refused):  # the process has ended
            self._client.request("POST", f"{self._path}/resize", params={"h": rows, "w": columns})

    def exit_code(self) -> int | None:
        deadline = time.monotonic() + _EXIT_PATIENCE
        with suppress(Refused):  # its container is gone
            # The stream can end a moment before the engine records the exit.
            while (found := self._client.get(f"{self._path}/json"))["Running"] or found["ExitCode"] is None:
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.01)
            return int(found["ExitCode"])
        return None

    def close(self) -> None:
        _shut(self._connection, socket.SHUT_RDWR)
        self._response.close()


class DockerEvents:
    # Naming them keeps out the three events of every exec, which carry its command line.
    _ACTIONS = "create start die pause unpause rename update destroy remove tag untag delete pull load import"

    def __init__(self, client: Client) -> None:
        filters = json.dumps({"type": ["container", "image"], "event": self._ACTIONS.split()})
        self._response = client.request(
            "GET",
            "/events",
            params={"filters": filters},
            headers={"Accept": "application/x-ndjson"},
            stream=True,
        )
        self._connection, _ = _take_over(self._response)

    def __iter__(self) -> Iterator[Event]:
        with suppress(OSError, ValueError), self._response:
            for line in filter(None, self._response.iter_lines(chunk_size=None)):
                event = json.loads(line)
                actor = event.get("Actor") or {}
                is_container = event.get("Type") == "container"
                is_update = event.get("Action") == "update"
                yield Event(
                    actor.get("ID") if is_container else None, actor.get("Attributes") or {}, is_update
                )

    def close(self) -> None:
        _shut(self._connection, socket.SHUT_RDWR)


def demultiplex(content: bytes) -> bytes:
    """Both streams of a finished response, together."""
    return b"".join(data for _, data in Splitter().feed(content))
