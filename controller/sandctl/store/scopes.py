"""What OpenClaw last granted each of its scopes. With it, a sandbox can be replaced while OpenClaw asks for nothing."""

import os
from contextlib import suppress
from dataclasses import asdict

from sandctl.errors import StateError
from sandctl.store.disk import private_folder, read_json, remove_file, write_json
from sandctl_policy.identity import SandboxKey, file_name
from sandctl_policy.openclaw.scopes import Grant


class Scopes:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._folder = os.path.join(state_folder, "scopes")
        self._instance_id = instance_id

    def _path(self, key: SandboxKey) -> str:
        return os.path.join(self._folder, file_name(self._instance_id, key))

    def of(self, key: SandboxKey) -> Grant | None:
        """A damaged record grants nothing, and the scope's next turn writes it again."""
        with suppress(StateError, KeyError, TypeError):
            if stored := read_json(self._path(key)):
                fields = stored["grant"]
                return Grant(**fields | {"read_only": tuple(map(tuple, fields["read_only"]))})
        return None

    def give(self, key: SandboxKey, grant: Grant) -> bool:
        """Stores the grant. Returns whether it differs from the last."""
        if differs := self.of(key) != grant:
            private_folder(self._folder)
            write_json(self._path(key), {"key": key, "grant": asdict(grant)})
        return differs

    def drop(self, key: SandboxKey) -> None:
        remove_file(self._path(key))
