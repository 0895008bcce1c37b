"""What a sandbox finds at /run/sandctl, beside its sockets."""

import json
import os
import zlib
from functools import cache
from pathlib import Path

from sandctl.ledger.disk import write_bytes
from sandctl_policy.spec import SOCKETS

MCP_SOCKET = "mcp.sock"
_BRIDGE = """#!/bin/sh
if ! command -v python3 >/dev/null; then
  echo "sandctl-bridge: this image has no python3; add it, or connect to ${0%/*}/mcp.sock directly" >&2
  exit 127
fi
exec python3 -I -S "${0%/*}/bridge.py"
"""
_CLIENT_CONFIG = {"mcpServers": {"sandctl": {"type": "stdio", "command": f"{SOCKETS}/bridge", "args": []}}}


@cache
def contents() -> dict[str, bytes]:
    files = {
        path.name: path.read_bytes() for path in sorted(Path(__file__).with_name("inside").glob("[a-z]*.py"))
    }
    files |= {"bridge": _BRIDGE.encode(), "mcp.json": json.dumps(_CLIENT_CONFIG, indent=2).encode() + b"\n"}
    # Last, and named for the rest, so that one listing tells whether an upgrade has changed them.
    return files | {f".{zlib.crc32(b''.join(files.values())):08x}": b""}


def mode_of(name: str) -> int:
    return 0o644 if "." in name else 0o755


def is_furnished(folder: str) -> bool:
    try:
        return contents().keys() <= set(os.listdir(folder))
    except OSError:
        return False


def furnish(folder: str) -> None:
    if not is_furnished(folder):
        for name, content in contents().items():
            write_bytes(os.path.join(folder, name), content, durable=False, mode=mode_of(name))
