"""What a sandbox finds at /run/sandctl, beside its sockets."""

import json
import os
import re
import zlib
from functools import cache
from pathlib import Path

from sandctl import process_name
from sandctl.store.disk import remove_file, write_bytes
from sandctl_policy.spec import HOME, SOCKETS

MCP_SOCKET, EGRESS_SOCKET, BROWSER_SOCKET = SOCKET_NAMES = ("mcp.sock", "egress.sock", "browser.sock")
_BRIDGE = """#!/bin/sh
if ! command -v python3 >/dev/null; then
  echo "sandctl-bridge: this image has no python3; add it, or connect to ${0%/*}/mcp.sock directly" >&2
  exit 127
fi
exec python3 -I -S "${0%/*}/process_name.py" sandctl-bridge bridge.py
"""
_CLIENT_CONFIG = {"mcpServers": {"sandctl": {"type": "stdio", "command": f"{SOCKETS}/bridge", "args": []}}}
_IN_EVERY_VERSION = ("bridge", "bridge.py", "mcp.json")
_STAMP = re.compile(r"\.[0-9a-f]{8}")


@cache
def contents() -> dict[str, bytes]:
    files = {
        path.name: path.read_bytes() for path in sorted(Path(__file__).with_name("inside").glob("[a-z]*.py"))
    }
    files["process_name.py"] = Path(process_name.__file__).read_bytes()
    files |= {"bridge": _BRIDGE.encode(), "mcp.json": json.dumps(_CLIENT_CONFIG, indent=2).encode() + b"\n"}
    # The stamp is written last, and named for the other files' content, so that one listing tells whether an upgrade
    # has changed them.
    return files | {f".{zlib.crc32(b''.join(files.values())):08x}": b""}


def mode_of(name: str) -> int:
    return 0o755 if name == "bridge" else 0o644


def names_for(user: str | None) -> dict[str, bytes]:
    """The passwd and group files for a numeric user, whom the image may not know. sandctl's own images read them."""
    uid, _, gid = (user or "").partition(":")
    if not (uid.isdigit() and gid.isdigit()):
        return {}
    return {
        "passwd": f"agent:x:{uid}:{gid}::{HOME}:/bin/bash\n".encode(),
        "group": f"agent:x:{gid}:\n".encode(),
    }


def is_whole(folder: str) -> bool:
    """Another version's files count as whole: they still work, and the next use or watcher replaces them."""
    try:
        names = set(os.listdir(folder))
    except OSError:
        return False
    *files, stamp = contents()
    return names.issuperset(files if stamp in names else _IN_EVERY_VERSION)


def furnish(folder: str, user: str | None = None) -> None:
    names = set(os.listdir(folder))
    outdated = {} if names.issuperset(contents()) else contents()
    # Remove old stamps, or a downgrade to that version would mistake these files for its own.
    for stamp in filter(_STAMP.fullmatch, names.difference(contents())):
        remove_file(os.path.join(folder, stamp))
    for name, content in (names_for(user) | outdated).items():
        write_bytes(os.path.join(folder, name), content, durable=False, mode=mode_of(name))
