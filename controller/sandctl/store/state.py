"""One instance's state folder, opened."""

import os
import time
from functools import partial

from sandctl.errors import StateError
from sandctl.ids import StorageId
from sandctl.store.applied import AppliedPolicy
from sandctl.store.claims import Claims
from sandctl.store.database import Database
from sandctl.store.events import Events
from sandctl.store.grants import Grants
from sandctl.store.health import Healths
from sandctl.store.home import require_original
from sandctl.store.instance import Instance
from sandctl.store.kernels import Kernels
from sandctl.store.locks import Locks
from sandctl.store.notes import Notes
from sandctl.store.processes import Processes
from sandctl.store.records import Records
from sandctl.store.registry import Registry
from sandctl.store.rentals import Rentals
from sandctl.store.rollouts import Rollouts
from sandctl.store.scopes import Scopes
from sandctl.store.tool_allowlists import ToolAllowlists
from sandctl_policy.identity import SandboxKey, file_name
from sandctl_policy.policy import Policy
from sandctl_policy.targets import Targets


class State:
    """Without `writable` nothing is made on disk, and an instance that does not exist reads as empty."""

    def __init__(self, folder: str, name: str, *, writable: bool) -> None:
        found = Instance.read(folder)
        if found:
            require_original(folder, found.id)
        fresh = Instance.fresh(name)
        self.instance = found or (fresh.store(folder) if writable else fresh)
        self.is_new = self.instance == fresh
        self.folder = folder
        self.locks = Locks(folder)
        self.scopes = Scopes(folder, self.instance.id)
        self.targets_of = partial(Targets, grant_of=self.scopes.of)
        self.applied = AppliedPolicy(folder, self.locks, self.targets_of)
        self.rollouts = Rollouts(folder, self.targets_of)
        self.healths = Healths(folder, self.instance.id)
        self.notes = Notes(folder, self.instance.id)
        self.kernels = Kernels(folder, self.instance.id)
        self.rentals = Rentals(folder, self.instance.id)
        self.claims = Claims(folder, self.instance.id)
        self.processes = Processes(folder, self.instance.id, writable=writable)
        self.grants = Grants(folder, self.instance.id)
        self.registry = Registry()
        self.database = Database(os.path.join(folder, "ledger.db"), writable=writable)
        self.records = Records(self.database)
        self.events = Events(self.database)
        self.tool_allowlists = ToolAllowlists(folder, self.instance.id)

    def require_present(self) -> None:
        """Without its identity on disk, no later process could know this one's containers for its own."""
        if not os.path.exists(os.path.join(self.folder, "instance.json")):
            raise StateError(f"the state folder {self.folder} was deleted while in use; start sandctl again")

    def file_name(self, key: SandboxKey) -> str:
        """The key as a name that is safe for a file, such as its lock."""
        return file_name(self.instance.id, key)

    def storage_id(self, key: SandboxKey) -> StorageId:
        """The id of the storage that the key has, or would be given. It names the key's containers too."""
        claim = self.claims.find(key)
        return claim.storage.id if claim else StorageId(self.file_name(key))

    def key_of(self, labelled: SandboxKey) -> SandboxKey:
        """The key that a container belongs to. A spare keeps its label once it is given out, so the claim decides."""
        return (labelled.is_spare and self.claims.taker(labelled)) or labelled

    def put_in_force(self, policy: Policy) -> bool:
        """Returns whether the policy differed from the one in force."""
        if changed := self.applied.apply(policy):
            self.events.add(
                time.time(),
                "policy",
                "",
                "reload",
                "done",
                reason=f"revision {(revision := self.applied.current().revision)}",
                revision=revision,
            )
        return changed

    def close(self) -> None:
        self.database.close()
