"""The tools that a program has narrowed a sandbox to. They are in files, so that losing the ledger widens nothing."""

import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sandctl.store.disk import names_in, private_folder, read_json, remove_file, write_json
from sandctl_policy.identity import SandboxKey, file_name


@dataclass
class Remembered:
    """A purge drops a sandbox's list. A handle that brings the sandbox back must bring its list back too."""

    tools: list[str] | None = None


class ToolAllowlists:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._folder = os.path.join(state_folder, "narrowed")
        self._instance_id = instance_id
        self._remembered = weakref.WeakValueDictionary[SandboxKey, Remembered]()

    def _path(self, key: SandboxKey) -> str:
        return os.path.join(self._folder, file_name(self._instance_id, key))

    def of(self, key: SandboxKey) -> list[str] | None:
        stored = read_json(self._path(key))
        return None if stored is None else list(stored["tools"])

    def set(self, key: SandboxKey, tools: list[str]) -> bool:
        """Returns whether the list changed."""
        if remembered := self._remembered.get(key):
            remembered.tools = tools
        if is_new := self.of(key) != tools:
            private_folder(self._folder)
            write_json(self._path(key), {"tools": tools})
        return is_new

    def remember(self, key: SandboxKey) -> Remembered:
        """Keeps the sandbox's list in memory for as long as the caller keeps the result."""
        remembered = self._remembered.setdefault(key, Remembered())
        self.remembered(key)
        return remembered

    def remembered(self, key: SandboxKey) -> list[str] | None:
        """The last list that this process saw, where it has a handle on the sandbox."""
        if (remembered := self._remembered.get(key)) is None:
            return None
        if (tools := self.of(key)) is not None:
            remembered.tools = tools
        return remembered.tools

    def restore(self, key: SandboxKey, tools: Sequence[str] | None) -> None:
        """Puts a list back, unless the sandbox has been given another since."""
        if tools is not None and self.of(key) is None:
            private_folder(self._folder)
            with suppress(FileExistsError):
                write_json(self._path(key), {"tools": list(tools)}, replace=False)

    def drop(self, key: SandboxKey) -> None:
        remove_file(self._path(key))

    def keep_only(self, keys: Iterable[SandboxKey]) -> None:
        for name in {*names_in(self._folder)} - {file_name(self._instance_id, key) for key in keys}:
            remove_file(os.path.join(self._folder, name))
