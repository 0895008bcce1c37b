"""Hands the commands that scripts run most to a watcher's command server, which has everything loaded.

Agents run these for every step, so this imports almost nothing. It only guesses at the instance: the server
reads the same arguments in full, and declines if the guess is wrong. The command then runs in this process.
"""

# `json` and `socket` bring `re` and `enum`, which would be a third of the whole command's time.
import _json
import _socket
import marshal
import os
import select
import sys

from sandctl.service import wire

COMMANDS = ("exec", "list", "status", "reconcile", "snapshot")
OWN_FAILURE = 125
_INTERRUPTED, _NO_READER = 130, 141
# How long to wait for the server, which the watcher starts on first need. A frozen watcher never starts it.
_GREETING_PATIENCE = 3.0
_CHUNK = 128 * 1024


def command_of(words: list[str]) -> str | None:
    return next(iter(words[2:] if words[:1] in (["-c"], ["--config"]) else words), None)


def run(words: list[str]) -> int | None:
    """The exit status, or None where nothing was done."""
    if (command := command_of(words)) not in COMMANDS:
        return None
    server = _socket.socket(_socket.AF_UNIX)
    try:
        return _call(server, words, command)
    finally:
        server.close()


def _call(server: _socket.socket, words: list[str], command: str | None) -> int | None:
    try:
        if server.fileno() <= wire.STDERR or not _send_request(server, words):
            return None
    except Exception:  # whatever is wrong, such as a damaged registry, the full program will report it
        return None
    try:
        return _relay(server)
    except (EOFError, ConnectionResetError):
        write(2, b"error: sandctl's command server was ended, so the outcome is unknown\n")
        return OWN_FAILURE if command == "exec" else 1
    except KeyboardInterrupt:
        return _give_up(server, _INTERRUPTED)
    except BrokenPipeError:
        return _give_up(server, _NO_READER if command == "exec" else 1)
    except OSError as error:
        write(2, f"error: can't write the output: {error.strerror}\n".encode())
        return _give_up(server, OWN_FAILURE if command == "exec" else 1)


def _likely_policy(words: list[str]) -> str | None:
    named = os.environ.get("SANDCTL_CONFIG")
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "--":
            break
        if word in ("-c", "--config") or word.startswith("--config="):
            # Or it is the program's own flag, as in `exec sh -c TEXT`.
            if os.path.isfile(value := word.partition("=")[2] or following):
                named = value
            break
    if named := named or next(filter(os.path.lexists, ("sandctl.yaml", "sandctl.yml", "sandctl.json")), None):
        return os.path.abspath(os.path.expanduser(named))
    from sandctl_policy.reading.discovery import find_policy

    return find_policy(None, os.environ)


def registry_path() -> str:
    usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    return f"{os.environ.get('XDG_STATE_HOME') or os.path.expanduser(usual)}/sandctl/.user/registry.json"


class _PlainJson:
    """The settings of `json.loads`, for the scanner that lies under it."""

    strict, object_hook, object_pairs_hook, parse_float, parse_int, parse_constant = (
        True,
        None,
        None,
        float,
        int,
        float,
    )


def _send_request(server: _socket.socket, words: list[str]) -> bool:
    with open(registry_path(), "rb") as registry:
        known, _ = _json.make_scanner(_PlainJson)(registry.read().decode(), 0)  # type: ignore[arg-type]
    path = wire.command_socket_path(known["instances"][_likely_policy(words)])
    cwd = os.getcwd()
    server.settimeout(_GREETING_PATIENCE)
    os.chdir(os.path.dirname(path))  # the whole path may not fit in an address
    try:
        server.connect(os.path.basename(path))
    finally:
        os.chdir(cwd)
    # Nothing is sent before the greeting, so a server that wakes too late can't run the command a second time.
    if _receive(server) != (wire.HELLO, wire.GREETING):
        return False
    server.settimeout(None)
    streams = [(stream.encoding, stream.isatty()) for stream in (sys.stdout, sys.stderr)]
    request = {"words": words, "cwd": cwd, "environ": dict(os.environ), "streams": streams}
    server.sendall(wire.frame(wire.REQUEST, marshal.dumps(request, 2)))
    return True


def _relay(server: _socket.socket) -> int | None:
    watched = [server.fileno()]
    while True:
        if 0 in select.select(watched, [], [])[0]:
            watched.remove(0)
            try:  # noqa: SIM105  (contextlib is slow to import)
                server.sendall(wire.frame(wire.INPUT, read_stdin()))
            except OSError:  # the command has ended, and its status is still to be read
                pass
            continue
        kind, payload = _receive(server)
        if kind == wire.WANT_INPUT:
            watched.append(0)
        elif kind in (wire.STDOUT, wire.STDERR):
            write(kind, payload)
        else:
            return payload[0] if kind == wire.EXIT else None


def _give_up(server: _socket.socket, status: int) -> int:
    """The server ends the command and all that it started, and then hangs up."""
    try:
        server.shutdown(_socket.SHUT_WR)
        while server.recv(_CHUNK):
            pass
    except OSError:
        pass
    return status


def _receive(server: _socket.socket) -> tuple[int, bytes]:
    header = _exactly(server, wire.HEADER_SIZE)
    return header[0], _exactly(server, int.from_bytes(header[1:]))


def _exactly(server: _socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := server.recv(size - len(data))):
            raise EOFError
        data += more
    return data


def read_stdin() -> bytes:
    """Returns b"" at the end of input.

    It avoids `sys.stdin`, whose lock a waiting thread would hold while Python exits.
    """
    try:
        select.select([0], [], [])
        return os.read(0, _CHUNK)
    except OSError:
        return b""


def write(descriptor: int, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        try:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
