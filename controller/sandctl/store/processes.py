"""Background processes. Each has a record in its sandbox's slot, and a mark under its container while it may still run."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass

from sandctl.ids import ContainerId
from sandctl.store.disk import names_in, private_folder, read_json, remove_file, write_bytes, write_json
from sandctl.store.slots import Slots
from sandctl_policy.identity import SandboxKey

# A listing may be older than a container, so a mark is only taken for a leftover after this long.
_SETTLING = 600


@dataclass(frozen=True)
class Spawned:
    id: str
    container_id: ContainerId
    command: list[str]
    started_at: float
    user: str | None = None


class Processes:
    def __init__(self, state_folder: str, instance_id: str, *, writable: bool) -> None:
        self._slots = Slots(state_folder, instance_id)
        self._marks = os.path.join(state_folder, "running")
        self._writable = writable

    def _records(self, key: SandboxKey) -> str:
        return self._slots.path(key, "processes")

    def add(self, key: SandboxKey, process: Spawned) -> None:
        write_json(
            os.path.join(private_folder(self._records(key)), process.id), asdict(process), durable=False
        )
        folder = private_folder(os.path.join(private_folder(self._marks), process.container_id))
        write_bytes(os.path.join(folder, process.id), (process.user or "").encode(), durable=False)

    def of(self, key: SandboxKey) -> list[Spawned]:
        """Oldest first."""
        folder = self._records(key)
        stored = filter(None, (read_json(os.path.join(folder, name)) for name in names_in(folder)))
        found = [
            Spawned(s["id"], s["container_id"], s["command"], s["started_at"], s.get("user")) for s in stored
        ]
        return sorted(found, key=lambda process: process.started_at)

    def count(self, key: SandboxKey) -> int:
        return len(names_in(self._records(key)))

    def drop(self, key: SandboxKey, process_id: str) -> None:
        remove_file(os.path.join(self._records(key), process_id))

    def marked(self, container_id: ContainerId) -> list[str]:
        return names_in(os.path.join(self._marks, container_id))

    def by_user(self, container_id: ContainerId, marked: Iterable[str]) -> dict[str | None, list[str]]:
        """Only its own user can see a process's marker."""
        found: dict[str | None, list[str]] = {}
        for process_id in marked:
            with (
                suppress(FileNotFoundError),
                open(os.path.join(self._marks, container_id, process_id)) as mark,
            ):
                found.setdefault(mark.read() or None, []).append(process_id)
        return found

    def unmark(self, container_id: ContainerId, process_id: str) -> None:
        if self._writable:
            remove_file(os.path.join(self._marks, container_id, process_id))

    def clear(self, container_id: ContainerId) -> None:
        shutil.rmtree(os.path.join(self._marks, container_id), ignore_errors=True)

    def tidy(self, existing: set[ContainerId]) -> None:
        for container_id in set(map(ContainerId, names_in(self._marks))) - existing:
            with suppress(FileNotFoundError):
                if os.stat(os.path.join(self._marks, container_id)).st_mtime < time.time() - _SETTLING:
                    self.clear(container_id)

    def containers(self) -> list[ContainerId]:
        """Those in which a process may still run."""
        return [found for found in map(ContainerId, names_in(self._marks)) if self.marked(found)]
