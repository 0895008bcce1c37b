"""What the ends of an instance's sockets must agree on. The thin client imports this, so it imports nothing."""

PROTOCOL = 2

# The frames between the thin client and the command server: a kind, four bytes of length, then the bytes.
STDOUT, STDERR, HELLO, WANT_INPUT, EXIT, DECLINED, REQUEST, INPUT = range(1, 9)
HEADER_SIZE = 5
GREETING = b"%d marshal" % PROTOCOL
"""A client that is greeted otherwise runs its command itself."""


def frame(kind: int, payload: bytes = b"") -> bytes:
    return bytes([kind]) + len(payload).to_bytes(4) + payload


def socket_path(state_folder: str) -> str:
    return f"{state_folder}/locks/watcher.sock"


def api_door_path(state_folder: str) -> str:
    return f"{state_folder}/locks/api.sock"


def command_socket_path(state_folder: str) -> str:
    return f"{state_folder}/locks/commands.sock"
