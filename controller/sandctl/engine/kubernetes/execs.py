"""A process in a Pod, over the cluster's exec WebSocket.

That call takes no variables or folder, and puts its arguments in a URL, which audit logs keep. So a
fixed script is run, and reads all three from its input.
"""

import json
import re
import select
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any
from weakref import WeakMethod

from websocket import ABNF, WebSocketException

from sandctl.engine.kubernetes import manifests
from sandctl.engine.kubernetes.client import Client
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.errors import EngineError, EngineUnavailable
from sandctl.forking import keep_from_children

_STDIN, _OUTCOME, _RESIZE, _CLOSE = 0, 3, 4, 255
_CHUNK = 256 * 1024
_PING_AFTER, _MOST_UNANSWERED = 15.0, 3
# Past this much, input that its process has not read can hold up a ping.
_NEVER_BLOCKS = 32 * 1024
_NOT_STARTED = 126
# A line's first character says what it is. It forks nothing, evaluates nothing, and runs nothing cut short.
_SCRIPT = """
[ "$KUBERNETES_SERVICE_HOST" ] || unset %(blank)s
_w= _l=
while IFS= read -r _l; do
  _w=$_w${_l#?}
  case $_l in
    +*) _w="$_w
"; continue;;
    a*) set -- "$@" "$_w";;
    e*) command export "$_w";;
    d*) cd "$_w" || exit 126;;
    *) break;;
  esac
  _w=
done %(source)s
[ "$_l" = . ] && exec "$@"
exit 126
"""


def _script(source: str) -> list[str]:
    text = _SCRIPT % {"blank": " ".join(manifests.SERVICE_VARIABLES), "source": source}
    return ["/bin/sh", "-c", re.sub(r"\b_([wl])\b", r"_sandctl_\1", text), "sh"]


def _lines(argv: Sequence[str], env: Mapping[str, str], cwd: str | None) -> Iterator[str]:
    # A shell passes on no other name.
    variables = (f"e{name}={value}" for name, value in env.items() if name.isidentifier() and name.isascii())
    for word in (*([f"d{cwd}"] if cwd else []), *variables, *(f"a{word}" for word in argv), "."):
        *first, last = word[1:].split("\n")
        yield from (f"+{line}\n" for line in first)
        yield f"{word[0]}{last}\n"


def start(
    client: Client, pod: str, argv: Sequence[str], env: Mapping[str, str], cwd: str | None, tty: bool
) -> "PodExec":
    words = "".join(_lines(argv, env, cwd)).encode(errors="surrogateescape")
    if not tty:
        process = PodExec(client, pod, _script(""), tty=False)
        with suppress(EngineError):  # it has ended already, and its output says why
            process.write(words)
        return process
    # A terminal would echo the arguments and variables, so they are sent ahead in a file in the Pod's memory.
    path = f"/dev/shm/.sandctl-{token_hex(8)}"
    ahead = start(client, pod, ["/bin/sh", "-c", f"cat >{path}"], {}, None, False)
    try:
        ahead.write(words)
        ahead.close_stdin()
        while ahead.read():
            pass
    finally:
        ahead.close()
    return PodExec(client, pod, _script(f"<{path}; rm {path}"), tty=True)


class _Duplex:
    """A socket that one thread reads while another writes. TLS allows only one call at a time."""

    def __init__(self, connection: socket.socket, on_silence: "WeakMethod[Callable[[], None]]") -> None:
        connection.setblocking(False)
        self._connection = connection
        self._on_silence = on_silence
        self._lock = threading.Lock()

    def gettimeout(self) -> None:
        return None

    def recv(self, size: int) -> Any:
        return self._when_ready(self._connection.recv, size, select.POLLIN)

    def send(self, data: bytes) -> Any:
        return self._when_ready(self._connection.send, data, select.POLLOUT)

    def _when_ready(self, call: Callable[[Any], Any], argument: Any, usual: int) -> Any:
        while True:
            try:
                with self._lock:
                    return call(argument)
            except ssl.SSLWantReadError:
                wanted = select.POLLIN
            except ssl.SSLWantWriteError:
                wanted = select.POLLOUT
            except BlockingIOError:
                wanted = usual
            if (
                not self.is_ready(wanted, _PING_AFTER)
                and usual == select.POLLIN
                and (tell := self._on_silence())
            ):
                tell()

    def is_ready(self, wanted: int, seconds: float) -> bool:
        waiting = select.poll()
        waiting.register(self._connection, wanted)
        return bool(waiting.poll(seconds * 1000))

    def close(self) -> None:
        """Wakes both threads.

        The descriptor is closed only when both have let go, so that neither uses a recycled one.
        """
        with suppress(OSError):
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._connection.close()


class PodExec:
    def __init__(self, client: Client, pod: str, command: list[str], *, tty: bool) -> None:
        wanted = {"stdin": True, "stdout": True, "stderr": not tty, "tty": tty}
        flags = {name: str(value).lower() for name, value in wanted.items()}
        stream = client.upgrade(f"pods/{pod}/exec", container=manifests.CONTAINER, command=command, **flags)
        keep_from_children(stream.sock)
        self._stream = stream
        self._duplex = stream.sock = _Duplex(stream.sock, WeakMethod(self._ping))
        self._unanswered = self._unconfirmed = 0
        self._code: int | None = None

    def _ping(self) -> None:
        """Proxies end a quiet connection. The reader must never wait here, or both directions could stall."""
        if self._unanswered >= _MOST_UNANSWERED and self._unconfirmed < _NEVER_BLOCKS:
            self.close()
        elif not self._stream.lock.locked() and self._duplex.is_ready(select.POLLOUT, 0):
            self._unanswered += 1
            self._stream.ping()

    def take_socket(self) -> None:
        return None

    def read(self) -> tuple[int, bytes] | None:
        with suppress(WebSocketException, OSError, ValueError):
            while (frame := self._stream.recv_data(control_frame=True))[0] != ABNF.OPCODE_CLOSE:
                self._unanswered = 0
                if frame[0] == ABNF.OPCODE_PONG:
                    self._unconfirmed = 0
                channel, data = frame[1][:1], frame[1][1:] if frame[0] == ABNF.OPCODE_BINARY else b""
                if data and channel[0] in (STDOUT, STDERR):
                    return channel[0], data
                if data and channel[0] == _OUTCOME and (problem := self._ended(json.loads(data))):
                    return STDERR, problem
        return None

    def _ended(self, outcome: dict[str, Any]) -> bytes | None:
        """Records the exit code. Returns the runtime's message if it could not start the process."""
        causes = {c.get("reason"): c.get("message") for c in outcome.get("details", {}).get("causes", ())}
        if outcome.get("status") == "Success" or "ExitCode" in causes:
            self._code = int(causes.get("ExitCode", 0))
        elif "unable to start container process" in (message := outcome.get("message", "")):
            self._code = _NOT_STARTED
            return f"{message}\n".encode()
        return None

    def _send(self, channel: int, data: bytes) -> None:
        self._unconfirmed += len(data)
        try:
            self._stream.send_binary(bytes([channel]) + data)
        except (WebSocketException, OSError, ValueError):
            raise EngineUnavailable("the stream to the container is closed") from None

    def write(self, data: bytes) -> None:
        for at in range(0, len(data), _CHUNK):
            self._send(_STDIN, data[at : at + _CHUNK])

    def close_stdin(self) -> None:
        with suppress(EngineError):
            self._send(_CLOSE, bytes([_STDIN]))

    def resize(self, rows: int, columns: int) -> None:
        self._send(_RESIZE, json.dumps({"Height": rows, "Width": columns}).encode())

    def exit_code(self) -> int | None:
        return self._code

    def close(self) -> None:
        self._duplex.close()
