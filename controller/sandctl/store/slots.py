"""Where each sandbox's own records lie. They share one folder, its slot, so they move and are purged together."""

import os

from sandctl_policy.identity import SandboxKey, file_name


class Slots:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self.folder = os.path.join(state_folder, "slots")
        self._instance_id = instance_id

    def path(self, key: SandboxKey, *names: str) -> str:
        return "/".join((self.folder, file_name(self._instance_id, key), *names))
