"""A claim ties a key to its private storage, which outlives the sandbox's containers."""

import os
import shutil
import stat
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from sandctl.errors import StateError
from sandctl.ids import StorageId
from sandctl.store.disk import names_in, private_folder, read_json, remove_file, write_bytes, write_json
from sandctl.store.slots import Slots
from sandctl_policy.identity import SandboxKey, file_name
from sandctl_policy.paths import within

_OPTIONAL = ("engine", "owner", "awaits")


@dataclass(frozen=True)
class Storage:
    """One set of private files. It knows no key or container, and keeps its id wherever its root is moved."""

    id: StorageId
    root: str
    instance_id: str

    @property
    def part(self) -> str:
        """The instance's own folder under a root that others may use too."""
        return os.path.join(self.root, self.instance_id)

    @property
    def path(self) -> str:
        return os.path.join(self.part, self.id)

    def under(self, root: str) -> "Storage":
        return replace(self, root=root)


@dataclass(frozen=True)
class Claim:
    """It is `missing` where the state folder was moved, and its storage has not been found since."""

    key: SandboxKey
    storage: Storage
    missing: bool = False
    engine: str | None = None
    """The address of the Docker or Podman that keeps the storage as volumes, in place of this machine."""
    owner: str | None = None
    """The user to whom those volumes were last given."""
    awaits: Literal["seed", "copy"] | None = None
    """What must be put in the storage before it serves: the policy's seed, or the rest of a fork or an import."""


@dataclass(frozen=True)
class Shelved:
    """Storage whose sandbox the ledger no longer has. `keep_days` is the `workspaceDays` that it last had."""

    since: float
    keep_days: float | None


class Claims:
    def __init__(self, state_folder: str, instance_id: str) -> None:
        self._state_folder = state_folder
        self._slots = Slots(state_folder, instance_id)
        self._spent = os.path.join(state_folder, "spent")
        self._place = os.path.join(state_folder, "place.json")
        self._default_root = os.path.join(state_folder, "sandboxes")
        self._instance_id = instance_id

    def own_part(self, root: str) -> str:
        """The folder that this instance keeps under a root that others may use too."""
        return os.path.join(root, self._instance_id)

    def _name(self, key: SandboxKey) -> str:
        return file_name(self._instance_id, key)

    def exists(self, key: SandboxKey) -> bool:
        return os.path.exists(self._slots.path(key, "claim.json"))

    def is_untouched(self, key: SandboxKey) -> bool:
        """Whether the key has no slot at all, not even one left by an interrupted purge."""
        return not os.path.lexists(self._slots.path(key))

    def find(self, key: SandboxKey) -> Claim | None:
        return self._read(self._name(key))

    def _read(self, name: str) -> Claim | None:
        stored = read_json(os.path.join(self._slots.folder, name, "claim.json"))
        if stored is None:
            return None
        key = stored["key"]
        if self._name(key) != name:  # a hand-over that was cut short, so it is still the spare's
            key = (read_json(os.path.join(self._spent, name)) or {}).get("spare", key)
        if "id" in stored:
            storage_id, root = stored["id"], os.path.join(self._state_folder, stored["root"])
        else:  # the first release recorded only a path
            part, storage_id = os.path.split(stored["storage"])
            root = os.path.dirname(part)
        storage = Storage(storage_id, os.path.normpath(root), self._instance_id)
        return Claim(SandboxKey(key), storage, stored.get("missing", False), *map(stored.get, _OPTIONAL))

    def _write(self, filed_under: SandboxKey, claim: Claim, *, replace: bool = True) -> None:
        root = claim.storage.root
        content = {
            "key": claim.key,
            "id": claim.storage.id,
            "root": os.path.relpath(root, self._state_folder) if within(root, self._state_folder) else root,
            "missing": claim.missing,
            "storage": claim.storage.path,  # only for the first release, whose programs may share the folder
        }
        content |= {name: value for name in _OPTIONAL if (value := getattr(claim, name))}
        write_json(self._slots.path(filed_under, "claim.json"), content, replace=replace)

    def all(self) -> Iterator[Claim]:
        """Every claim, except those that a separation has given to another instance."""
        for name in names_in(self._slots.folder):
            if (claim := self._read(name)) and self._name(claim.key) == name:
                yield claim

    def store(self, claim: Claim) -> Claim:
        self._write(claim.key, claim)
        return claim

    def parts(self) -> set[str]:
        return {claim.storage.part for claim in self.all()}

    def parts_under(self, roots: Set[str]) -> list[str]:
        return [self.own_part(root) for root in dict.fromkeys((*sorted(roots), self._default_root))]

    def places_for(self, storage: Storage, roots: Set[str]) -> list[Storage]:
        """The places where the storage may be, since people move a workspace root and then edit the policy to match."""
        return list(map(storage.under, dict.fromkeys((storage.root, *sorted(roots), self._default_root))))

    @property
    def place(self) -> str | None:
        """The address of the engine that keeps the storage, where that is not this machine's folders."""
        return (read_json(self._place) or {}).get("address")

    @property
    def in_use(self) -> bool:
        return bool(names_in(self._slots.folder))

    def require_at(self, place: str | None) -> bool:
        """Raises if the storage is at another place, since sandboxes would start empty.

        Returns False if there is no storage yet, and this place is still to be recorded.
        """
        # In this order, since the place is written before the first claim.
        in_use, known = self.in_use, self.place
        if known != place and in_use:
            there, here = (f"at {address}" if address else "on this machine" for address in (known, place))
            moved = f" If that cluster only has a new address, correct it in {self._place}." * bool(
                known and place
            )
            raise StateError(
                f"this instance's files are {there}, not {here}; put controller.backend and controller.kubernetes (or "
                f"your current context) back, or use another controller.name. `sandctl down --purge` there frees it.{moved}"
            )
        return known == place

    def settle(self, place: str | None) -> None:
        if not self.require_at(place):
            write_json(self._place, {"address": place})

    def hand_over(self, spare: SandboxKey, key: SandboxKey) -> None:
        """Makes a spare's storage the key's. The caller holds both locks.

        The spare is marked as spent first, so that no crash lets it be given twice. The rename commits the claim.
        """
        claim = self.find(spare)
        if claim is None:
            raise StateError(f"{spare} has lost its storage")
        mark = {"spare": spare, "key": key}
        write_json(os.path.join(private_folder(self._spent), self._name(spare)), mark, replace=False)
        self._write(spare, replace(claim, key=key))
        os.rename(self._slots.path(spare), self._slots.path(key))
        write_json(os.path.join(self._spent, ".latest"), {"spare": spare}, durable=False)

    def is_spent(self, spare: SandboxKey) -> bool:
        return os.path.exists(os.path.join(self._spent, self._name(spare)))

    def taker(self, spare: SandboxKey) -> SandboxKey | None:
        """The key that the spare was given to."""
        claim = self._taken(StorageId(self._name(spare)))
        return claim.key if claim else None

    def _taken(self, storage_id: StorageId) -> Claim | None:
        mark = read_json(os.path.join(self._spent, storage_id))
        claim = self.find(mark["key"]) if mark else None
        return claim if claim and claim.storage.id == storage_id else None

    def by_id(self, storage_id: StorageId) -> Claim | None:
        return self._read(storage_id) or self._taken(storage_id)

    def latest_spare_number(self) -> int:
        """The number of the last spare that was given out. It is only a hint for finding a free one."""
        with suppress(StateError):
            return int(
                (read_json(os.path.join(self._spent, ".latest")) or {}).get("spare", "0").rpartition(":")[2]
            )
        return 0

    def claim(
        self,
        key: SandboxKey,
        root: str,
        engine: str | None = None,
        awaits: Literal["seed", "copy"] | None = None,
    ) -> Claim:
        """Returns the key's claim, and makes one if there is none.

        An existing claim is not changed to match the arguments.
        """
        if found := self.find(key):
            return found
        if self.is_spent(key):
            raise StateError(f"{key} has been given out already")
        private_folder(os.path.join(private_folder(self._slots.folder), self._name(key)))
        with suppress(FileExistsError):
            storage = Storage(StorageId(self._name(key)), root, self._instance_id)
            self._write(key, Claim(key, storage, engine=engine, awaits=awaits), replace=False)
        return self.claim(key, root)

    def initialised(self, key: SandboxKey) -> str | None:
        """The digest of the `initCommand` that has run, if one has."""
        with suppress(FileNotFoundError), open(self._slots.path(key, "initialised")) as file:
            return file.read()
        return None

    def set_initialised(self, key: SandboxKey, digest: str | None) -> None:
        if digest is None:
            remove_file(self._slots.path(key, "initialised"))
        else:
            write_bytes(self._slots.path(key, "initialised"), digest.encode())

    def shelve(self, key: SandboxKey, shelved: Shelved) -> None:
        content = {"lastUsed": shelved.since, "workspaceDays": shelved.keep_days}
        with suppress(FileNotFoundError):
            write_json(self._slots.path(key, "shelved.json"), content, durable=False)

    def unshelve(self, key: SandboxKey) -> None:
        remove_file(self._slots.path(key, "shelved.json"))

    def shelved(self, key: SandboxKey) -> Shelved | None:
        with suppress(StateError):  # a damaged file counts as "used just now", so it causes no purge
            if stored := read_json(self._slots.path(key, "shelved.json")):
                return Shelved(stored["lastUsed"], stored["workspaceDays"])
        return None

    def drop(self, key: SandboxKey) -> None:
        """The caller must delete the storage first, so that none is left untracked."""
        claim = self.find(key)
        delete_tree(self._slots.path(key))
        if claim:
            remove_file(os.path.join(self._spent, claim.storage.id))

    def give(self, claim: Claim, other: "Claims") -> None:
        """Hands the claim to another instance in the same folder, without the records of this one's containers."""
        for of_containers in ("processes", "grants"):
            delete_tree(self._slots.path(claim.key, of_containers))
        self.store(claim)
        os.rename(self._slots.path(claim.key), other._slots.path(claim.key))


def delete_tree(path: str) -> None:
    """Follows no link. Folders that a sandbox made read-only (Go's module cache) go too."""
    if os.path.islink(path):
        raise StateError(
            f"can't delete {path}, which is a link to {os.path.realpath(path)}; delete both by hand, and try again"
        )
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
        reason = (error.strerror or error) if isinstance(error, OSError) else "it is nested too deeply"
        raise StateError(f"can't delete {path} ({reason}); delete it by hand, as root if need be") from None
