"""The frames that both ends speak: a header of kind, call number and length, then the bytes.

Each call has a window in each direction. A sender goes on only while it has credit, and the
receiver gives credit back as it consumes, so that a slow reader holds up its own call alone.
"""

from __future__ import annotations

import struct

HEADER = struct.Struct(">BII")
AMOUNT = struct.Struct(">I")

# From the sandbox.
STDOUT, STDERR, HELLO, END, SWEPT = 1, 2, 3, 4, 5
# From the host. ABANDON is a CANCEL whose output is not wanted.
OPEN, INPUT, INPUT_END, CANCEL, ABANDON = 6, 7, 8, 9, 10
# Either way. After MOVE, its sender's frames come by the shortcut.
CREDIT, MOVE = 11, 12

MARSHAL = 2
"""The host's requests are in this version of `marshal`, which every Python 3 reads, and which needs no import."""

CHUNK = 128 * 1024
WINDOW = 1024 * 1024
# Charged on top of a frame's bytes, so that a window of tiny frames is small too.
FRAME_COST = 128
REFUND_AT = WINDOW // 4

NO_KERNEL = 3
"""The exit status of a kernel's keeper, where that kernel is not installed."""

MARKER = "SANDCTL_COMMAND"
"""Set for each command, and inherited: it finds a child that has left the process group."""

COUNTERS = {
    "memory": ("oom_kill", "/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"),
    "pids": ("max", "/sys/fs/cgroup/pids.events", "/sys/fs/cgroup/pids/pids.events"),
}
"""For each counter: the word that starts its line, and its file under cgroup v2 and v1."""


def frame(kind: int, call: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, call, len(payload)) + payload
