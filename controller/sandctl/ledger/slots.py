"""A slot holds what outlives a sandbox's containers: its claim, and its private storage."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from sandctl.errors import StateError
from sandctl.ledger.disk import names_in, private_folder, read_json, remove_file, write_bytes, write_json


@dataclass(frozen=True)
class Claim:
    slot: str
    key: str
    storage: str


@dataclass(frozen=True)
class Shelved:
    """Storage whose sandbox the ledger no longer has. `keep_days` is the `workspaceDays` that it last had."""

    since: float
    keep_days: float | None


class Slots:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._folder = os.path.join(state_folder, "slots")
        self._instance_id = instance_id

    def own_part(self, root: str) -> str:
        """The folder that this instance keeps under a root that others may use too."""
        return os.path.join(root, self._instance_id)

    def sockets(self, slot: str, ipc_root: str) -> str:
        return os.path.join(self.own_part(ipc_root), slot)

    def _file(self, slot: str, name: str) -> str:
        return os.path.join(self._folder, slot, name)

    def exists(self, slot: str) -> bool:
        return os.path.exists(self._file(slot, "claim.json"))

    def find(self, slot: str) -> Claim | None:
        stored = read_json(self._file(slot, "claim.json"))
        return None if stored is None else Claim(slot, stored["key"], stored["storage"])

    def claims(self) -> Iterator[Claim]:
        yield from filter(None, map(self.find, names_in(self._folder)))

    def claim(self, slot: str, key: str, root: str) -> Claim:
        """A slot that exists stays where it is, whatever `root` now says."""
        if found := self.find(slot):
            return found
        private_folder(os.path.join(private_folder(self._folder), slot))
        with suppress(FileExistsError):
            content = {"key": key, "storage": os.path.join(self.own_part(root), slot)}
            write_json(self._file(slot, "claim.json"), content, replace=False)
        return self.claim(slot, key, root)

    def initialised(self, slot: str) -> bool:
        return os.path.exists(self._file(slot, "initialised"))

    def set_initialised(self, slot: str, done: bool) -> None:
        if done:
            write_bytes(self._file(slot, "initialised"), b"")
        else:
            remove_file(self._file(slot, "initialised"))

    def shelve(self, slot: str, shelved: Shelved) -> None:
        content = {"lastUsed": shelved.since, "workspaceDays": shelved.keep_days}
        with suppress(FileNotFoundError):
            write_json(self._file(slot, "shelved.json"), content, durable=False)

    def unshelve(self, slot: str) -> None:
        remove_file(self._file(slot, "shelved.json"))

    def shelved(self, slot: str) -> Shelved | None:
        with suppress(StateError):  # unknown means "just now", so nothing is deleted on its word
            if stored := read_json(self._file(slot, "shelved.json")):
                return Shelved(stored["lastUsed"], stored["workspaceDays"])
        return None

    def purge(self, slot: str) -> None:
        """The claim goes last, so that storage that could not be deleted is still tracked."""
        if claim := self.find(slot):
            self.set_initialised(slot, False)
            delete_tree(claim.storage)
        delete_tree(os.path.join(self._folder, slot))


def delete_tree(path: str) -> None:
    """Follows no link. Folders that a sandbox made read-only (Go's module cache) go too."""
    try:
        try:
            shutil.rmtree(path)
        except PermissionError:
            for _, folders, _, descriptor in os.fwalk(path):
                for name in folders:
                    if stat.S_ISDIR(os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_mode):
                        os.chmod(name, 0o700, dir_fd=descriptor)
            shutil.rmtree(path)
    except FileNotFoundError:
        pass
    except (OSError, RecursionError) as error:
        reason = getattr(error, "strerror", "it is nested too deeply")
        raise StateError(f"can't delete {path} ({reason}); delete it by hand, as root if need be") from None
