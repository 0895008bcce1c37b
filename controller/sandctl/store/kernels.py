"""The kernel that last ran a cell in each of a sandbox's contexts, so that any process can notice a restart."""

import os
from contextlib import suppress

from sandctl.store.disk import DiskFull, needing_room, remove_file, write_bytes
from sandctl.store.slots import Slots
from sandctl_policy.identity import SandboxKey


class Kernels:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._slots = Slots(state_folder, instance_id)

    def _path(self, key: SandboxKey, context: str) -> str:
        return self._slots.path(key, "kernels", context)

    def is_another(self, key: SandboxKey, context: str, kernel_id: bytes) -> bool:
        """Records the kernel, and returns whether it differs from the context's last one.

        For the first, that is False.
        """
        path, last = self._path(key, context), None
        with suppress(FileNotFoundError), open(path, "rb") as file:
            last = file.read()
        if last != kernel_id:
            with suppress(FileNotFoundError, DiskFull):  # a purge or a full disk must not fail the cell
                with suppress(FileExistsError), needing_room(path):
                    os.mkdir(os.path.dirname(path), 0o700)
                write_bytes(path, kernel_id, durable=False)
        return last not in (None, kernel_id)

    def forget(self, key: SandboxKey, context: str) -> None:
        remove_file(self._path(key, context))
