"""Finds a command's whole process tree, and ends it and nothing else."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from sandctl.channel.resident import wire


def sweep(leader: int | None, marker: str) -> None:
    """Kills each process that carries the marker, or descends from or shares a session with one that does."""
    mark = f"{wire.MARKER}={marker}".encode()
    found = {leader} if leader else set()
    grown = True
    # Processes are stopped as they are found, and killed at the end, so that none forks or is orphaned unseen.
    while grown:
        grown = False
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):
                if pid not in found and _belongs(pid, found, mark):
                    found.add(pid)
                    grown = True
                if pid in found:
                    os.kill(pid, signal.SIGSTOP)
    for pid in found:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def carried(markers: list[str]) -> set[str]:
    """The markers that some process still carries."""
    marks, found = {f"{wire.MARKER}={marker}".encode(): marker for marker in markers}, set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            found |= {marks[entry] for entry in marks.keys() & file.read().split(b"\0")}
    return found


def _belongs(pid: int, found: set[int], mark: bytes) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        _, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
    if int(parent) in found or int(session) in found:
        return True
    with open(f"/proc/{pid}/environ", "rb") as file:
        return mark in file.read().split(b"\0")
