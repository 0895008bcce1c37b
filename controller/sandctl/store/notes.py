"""What was last seen of a sandbox's snapshots and of its disk, so that a plan need open neither. They lie beside its claim."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TypeVar

from sandctl.errors import StateError
from sandctl.store.disk import DiskFull, read_json, write_json
from sandctl.store.slots import Slots
from sandctl_policy.identity import SandboxKey

T = TypeVar("T")


@dataclass(frozen=True)
class SnapshotNote:
    """`expendable` is how many count toward `keep`. `looked_at` is when a snapshot was last taken, skipped or tried."""

    count: int = 0
    expendable: int = 0
    size: int = 0
    looked_at: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class DiskNote:
    """`ended_at` is when work was last ended for going over its limit, by the wall's clock."""

    used: int
    ended_at: float = 0
    strikes: int = 0
    """How often work has been ended since it was last within its limit."""
    least: int | None = None
    """While it is over its limit, the least that it has held since it went over or since work was last ended."""


NO_SNAPSHOTS = SnapshotNote()


class Notes:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._slots = Slots(state_folder, instance_id)

    def store_of(self, key: SandboxKey) -> str:
        """The file that holds its snapshots."""
        return self._slots.path(key, "snapshots.db")

    def _read(self, key: SandboxKey, name: str, kind: Callable[..., T]) -> T | None:
        with suppress(StateError):  # it is then worked out afresh
            if stored := read_json(self._slots.path(key, name)):
                return kind(**stored["note"])
        return None

    def snapshots(self, key: SandboxKey) -> SnapshotNote:
        return self._read(key, "snapshots.json", SnapshotNote) or NO_SNAPSHOTS

    def disk(self, key: SandboxKey) -> DiskNote | None:
        return self._read(key, "disk.json", DiskNote)

    def write(self, key: SandboxKey, note: SnapshotNote | DiskNote) -> None:
        """Does nothing if the sandbox has been purged, or the disk is full."""
        name = "disk.json" if isinstance(note, DiskNote) else "snapshots.json"
        with suppress(FileNotFoundError, DiskFull):
            write_json(self._slots.path(key, name), {"note": asdict(note)}, durable=False)
