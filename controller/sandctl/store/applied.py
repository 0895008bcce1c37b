"""The one policy that every process of an instance acts on."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sandctl.errors import StateError
from sandctl.store.disk import keep_blank, read_json, write_vital_json
from sandctl.store.locks import Locks
from sandctl_policy.policy import Policy
from sandctl_policy.targets import Targets


@dataclass(frozen=True)
class Undo:
    """An earlier revision stands in for the `declared` policy, until that or an image changes."""

    to: int
    declared: Policy
    pins: Mapping[str, tuple[str | None, str | None]]


@dataclass(frozen=True)
class Applied:
    revision: int
    policy: Policy
    targets: Targets
    undo: Undo | None = None

    @property
    def declared(self) -> Policy:
        """The policy as its files last declared it, even while an undo is in force."""
        return self.undo.declared if self.undo else self.policy

    @property
    def roots(self) -> set[str]:
        return workspace_roots(self.policy)


def workspace_roots(policy: Policy) -> set[str]:
    return {policy.storage_root(policy.defaults), *policy.agents_roots}


class AppliedPolicy:
    """It has its own file, so checking for a new revision takes one `stat`, and losing the ledger does not lose it."""

    def __init__(self, folder: str, locks: Locks, targets_of: Callable[..., Targets] = Targets) -> None:
        self._targets_of = targets_of
        self.path = os.path.join(folder, "applied.json")
        self._locks = locks
        self._cached: tuple[tuple[int, ...], Applied] | None = None

    def find(self) -> Applied | None:
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            return None
        stamp, cached = (found.st_ino, found.st_mtime_ns, found.st_size), self._cached
        if cached is None or cached[0] != stamp:
            if (stored := read_json(self.path)) is None:
                return None
            policy = Policy.restore(stored["policy"])
            kept = stored.get("undo")
            undo = Undo(kept["to"], Policy.restore(kept["declared"]), kept["pins"]) if kept else None
            targets = self._targets_of(policy, pins=undo and undo.pins)
            cached = self._cached = stamp, Applied(stored["revision"], policy, targets, undo)
        return cached[1]

    def current(self) -> Applied:
        if (applied := self.find()) is None:
            raise StateError(f"{self.path} is missing; run `sandctl reconcile` to apply the policy")
        return applied

    def apply(self, policy: Policy) -> bool:
        """Puts the policy in force. Returns whether it differed from the one before."""
        with self._locks.policy():
            before = self.find()
            if before and before.declared.fingerprint == policy.fingerprint:
                keep_blank(self.path)
                return False
            self.succeed(policy)
            return True

    def succeed(self, policy: Policy, undo: Undo | None = None) -> None:
        """Stores the next revision. The caller holds the policy's lock."""
        content = {"revision": before.revision + 1 if (before := self.find()) else 1, "policy": policy.dump()}
        if undo:
            content["undo"] = {"to": undo.to, "declared": undo.declared.dump(), "pins": undo.pins}
        write_vital_json(self.path, content)
        self._cached = None
