"""Where a sandbox's home and workspace are, for this machine and for the sandbox, and what is mounted over them."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from sandctl.errors import InvalidArgument
from sandctl.store.claims import Claim
from sandctl.store.state import State
from sandctl.trees.inside.entries import Rules
from sandctl.trees.tree import HOME_ROOT, WORKSPACE, Roots
from sandctl_policy.identity import SandboxKey
from sandctl_policy.paths import beneath, steps, within
from sandctl_policy.snapshots import patterns_for
from sandctl_policy.spec import HOME, SOCKETS, Mount
from sandctl_policy.targets import Target

# This holds background processes' output. It is left alone, since it must match sandctl's present records of them.
_OWN = f"{HOME}/.sandctl"


def way_to(state: State, path: str) -> list[str]:
    """The path in the form of `Roots`. It is trusted only up to the first step that a sandbox could turn into a link."""
    exposed = state.registry.read().exposed_steps(path)
    for step, rest in steps(path):
        if step in exposed:
            return [*os.path.split(step), *filter(None, rest)]
    return [path]


@dataclass(frozen=True)
class Layout:
    """`project` is the agent's own folder, where that is the workspace."""

    target: Target
    project: str | None

    @classmethod
    def of(cls, state: State, key: SandboxKey) -> "Layout":
        """A sandbox that has left the policy still has files.

        It gets the default agent's layout, with a private workspace.
        """
        targets = state.applied.current().targets
        if targets.refusal(key):
            return cls(targets.of_agent(targets.policy.default_agent), None)
        spec = (target := targets.get(key)).spec
        return cls(target, spec.workspace if spec.workspace_access == "rw" else None)

    @cached_property
    def inside(self) -> dict[str, str]:
        return {HOME_ROOT: HOME, WORKSPACE: self.target.spec.workdir}

    @property
    def private(self) -> list[str]:
        return [HOME_ROOT] if self.project else [HOME_ROOT, WORKSPACE]

    @property
    def borrowed(self) -> str | None:
        """The workspace, where it is a folder outside the storage."""
        return self.project or ((loan := self.target.spec.loan) and loan.path) or None

    def on_host(self, state: State, claim: Claim, names: list[str]) -> Roots:
        return {
            name: way_to(state, self.borrowed)
            if name == WORKSPACE and self.borrowed
            else [os.path.join(claim.storage.path, name)]
            for name in names
        }

    @cached_property
    def _mounts(self) -> list[str]:
        spec = self.target.spec
        targets = [
            *(_OWN, SOCKETS, *self.inside.values()),
            *(entry.partition(":")[0] for entry in spec.tmpfs),
            *(mount.target for mount in (*map(Mount.parse, spec.binds), *spec.lent_mounts)),
        ]
        return [
            name + target.removeprefix(folder)
            for name, folder in self.inside.items()
            for target in targets
            if beneath(target, folder)
        ]

    @cached_property
    def whole(self) -> Rules:
        """Rules that leave out only what is mounted over the sandbox's own files."""
        return Rules({}, self._mounts)

    @cached_property
    def for_snapshots(self) -> Rules:
        lines, workdir = self.target.settings["snapshots.exclude"], self.target.spec.workdir
        return Rules({name: patterns_for(name, lines, workdir) for name in self.inside}, self._mounts)

    def is_private(self, absolute: str) -> bool:
        """Whether the path lies in the sandbox's own storage. Links are not followed."""
        with suppress(InvalidArgument):
            path = self.listed(absolute)
            return path.partition("/")[0] in self.private and not any(
                within(path, one) for one in self._mounts
            )
        return False

    def absolute(self, path: str) -> str:
        """Turns a path in a listing into the path that the sandbox sees."""
        name, slash, rest = path.partition("/")
        return self.inside[name] + slash + rest

    def listed(self, absolute: str) -> str:
        """Turns a path that the sandbox sees into a path in a listing."""
        path = posixpath.normpath(absolute)
        for name, folder in sorted(self.inside.items(), key=lambda root: -len(root[1])):
            if within(path, folder):
                return name + path.removeprefix(folder)
        raise InvalidArgument(
            f"{path} is in no snapshot, which holds only {' and '.join(self.inside.values())}"
        )
