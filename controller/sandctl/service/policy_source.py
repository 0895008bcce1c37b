"""Where an instance's policy comes from, read with this user's records of trust."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from sandctl.store.applied import workspace_roots
from sandctl.store.registry import Registry
from sandctl_policy.errors import PolicyError
from sandctl_policy.load import Loader, Origin
from sandctl_policy.policy import Policy
from sandctl_policy.reading.files import read_regular_file
from sandctl_policy.refusals import MountRules


@dataclass(frozen=True)
class Location:
    folder: str
    name: str

    @classmethod
    def of(cls, policy: Policy) -> "Location":
        return cls(policy.controller["stateDir"], policy.controller["name"])


def require_same_engine(before: Policy, after: Policy) -> None:
    if key := next(
        (k for k, value in after.engine_choice.items() if before.controller.plain(k) != value), None
    ):
        raise PolicyError.at(
            after.controller.source(key),
            f"controller.{key} was {before.controller.plain(key) or 'not set'}, and a running instance can't change engines; "
            "put it back, or stop the watcher and run `sandctl reconcile`",
        )


class PolicySource:
    def __init__(
        self, origin: Origin, environ: Mapping[str, str] | None = None, name: str | None = None
    ) -> None:
        """`name` stands in for the policy's `controller.name`."""
        self.name = name
        self.origin = origin
        self.path = origin if isinstance(origin, str) else None
        self.environ = os.environ if environ is None else environ
        self.registry = Registry()
        self.depends_on: set[str] = {self.path} if self.path else set()

    def load_untrusted(self) -> Policy:
        """Loads the policy without checking that it is approved. The result may be shown, but never acted on."""
        loader = Loader(self.origin, self.environ, name=self.name)
        try:
            policy = loader.policy()
        finally:
            self.depends_on = set(loader.files.seen)
        rules = MountRules(policy, None, self.registry.read().private)
        if faults := [fault for found in rules.mounts if (fault := rules.fault(found))]:
            raise PolicyError(faults)
        return policy

    def load(self) -> Policy:
        policy = self.load_untrusted()
        self.require_trust(policy.files)
        return policy

    def load_without_variables(self) -> Policy:
        """For an instance that has never run: a policy that lacks its variables declares nothing yet."""
        try:
            return self.load()
        except PolicyError:
            Loader(self.origin, self.environ, keep_unset=True).policy()
            return Loader({}, {}).policy()

    def load_controller(self) -> Policy:
        """Loads the policy for its `controller` section only. The rest may lack its variables."""
        policy = Loader(self.origin, self.environ, keep_unset=True, name=self.name).policy()
        self.require_trust(policy.files)
        return policy

    def workspace_roots(self) -> set[str]:
        """The policy's workspace roots, or an empty set if the file can't be used."""
        with suppress(PolicyError):
            return workspace_roots(self.load_controller())
        return set()

    def require_trust(self, files: Mapping[str, bytes | None]) -> None:
        self.registry.read().approvals.require(files)

    def remember(self, state_folder: str) -> None:
        self.registry.note_instance(None if self.name else self.path, state_folder)

    def locate(self) -> Location:
        """Finds the instance even where the file is broken, lacks its variables, or is not approved."""
        loader = Loader(self.origin, self.environ, name=self.name)
        folder = self.registry.read().instances.get(self.path or "")
        try:
            controller = loader.controller()
            self.require_trust(loader.files.seen)
            if folder not in (None, controller["stateDir"]):  # a misspelt `name` must not pass for a move
                self.load_controller()
        except PolicyError:
            if folder is None:
                raise
            return Location(folder, os.path.basename(folder))
        return Location(controller["stateDir"], controller["name"])

    def differs_from(self, policy: Policy) -> bool:
        """Whether the files have changed.

        Variables don't count, or two shells with different ones would take turns applying them.
        """
        if self.path is None:
            return self.load().fingerprint != policy.fingerprint
        with suppress(OSError):
            same_file = policy.path is not None and os.path.realpath(policy.path) == os.path.realpath(
                self.path
            )
            return not same_file or any(
                read_regular_file(path) != content for path, content in policy.files.items()
            )
        return True
