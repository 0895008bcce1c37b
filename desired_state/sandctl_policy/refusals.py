"""What a policy may not do: reach the host, the controller's state, or another sandbox."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Final

from sandctl_policy.errors import Fault
from sandctl_policy.nesting import pins, place_in, resolved, swapped_through
from sandctl_policy.paths import PathIndex, host_beneath, steps, user_state_folder
from sandctl_policy.policy import Policy
from sandctl_policy.sections import Settings
from sandctl_policy.sensitive import Sensitive, spellings
from sandctl_policy.spec import Mount
from sandctl_policy.targets import Target, Targets
from sandctl_policy.tree import Node, Source, Unresolved

OVERRIDE: Final = "docker.dangerouslyAllowHostAccess"


@dataclass(frozen=True)
class HostMount:
    """A mount of the user's own files, with the line that asks for it."""

    mount: Mount
    source: Source
    overridden: bool
    watched: bool = False
    """Whether it may lie where a sandbox can write, because any swap is noticed as it is mounted."""


def host_mounts(target: Target) -> Iterator[HostMount]:
    settings, spec = target.settings, target.spec
    lines = {Mount.parse(node.value): node for node in settings.nodes["docker.binds"].value}
    workspace = settings.nodes["workspace"]
    if not workspace.source.key:
        workspace = Node(workspace.value, settings.source("workspaceAccess"))
    for mount in spec.host_mounts:
        node = lines.get(mount, workspace)
        if not isinstance(node.value, Unresolved):
            yield HostMount(mount, node.source, bool(settings[OVERRIDE]), mount in spec.lent_mounts)


@dataclass(frozen=True)
class _Writer:
    """All of the user's files that one container mounts, resolved, and the lines that ask for them."""

    mounts: list[Mount]
    sources: dict[Mount, Source]

    @classmethod
    def of(cls, own: list[HostMount]) -> "_Writer":
        mounts = resolved([found.mount for found in own])
        return cls([*mounts, *pins(mounts)], {m: found.source for m, found in zip(mounts, own, strict=True)})


@lru_cache(maxsize=2)
def _mounts_by_container(policy: Policy) -> list[list[HostMount]]:
    """Each container's mounts.

    Links are not resolved here, so the result can be cached for as long as the policy lasts.
    """
    targets = Targets.of(policy)
    found = []
    for agent in policy.agents.values():
        target = targets.of_agent(agent)
        # The binds of an agent that is off are still checked; its workspace is never mounted.
        unmounted = None if agent.sandboxed else target.spec.workspace
        found.append([m for m in host_mounts(target) if m.mount.source != unmounted])
        found += [list(host_mounts(target.browser))] if target.browser else []
    # A thousand agents with the defaults' binds are one container here.
    return [list(own) for own in dict.fromkeys(map(tuple, found))]


class MountRules:
    """Built afresh for each check, because links can change between one start and the next."""

    def __init__(self, policy: Policy, engine_socket: str | None, private: Iterable[str] = ()) -> None:
        """`private` adds folders that hold state, storage or sockets, of any instance."""
        self._by_container = _mounts_by_container(policy)
        self.mounts = [found for own in self._by_container for found in own]
        self._sensitive = Sensitive(engine_socket)
        self._state = [policy.controller["stateDir"], user_state_folder(), *private]
        self._policy = policy
        self._reasons: dict[tuple[str, bool, bool], str | None] = {}

    # Only on demand, since most policies mount nothing, and resolving links is most of the cost of a load.
    @cached_property
    def _private(self) -> PathIndex:
        return PathIndex(sorted(spellings(*self._state)))

    @cached_property
    def _roots(self) -> PathIndex:
        return PathIndex(spellings(self._policy.controller["ipcDir"], *self._policy.agents_roots))

    @cached_property
    def _writers(self) -> dict[str, list[int]]:
        """For each real folder, the numbers of the containers that can write it."""
        writers, real = defaultdict(list), cache(os.path.realpath)
        for number, own in enumerate(self._by_container):
            for found in own:
                if found.mount.writable:
                    writers[real(found.mount.source)].append(number)
        return writers

    @cached_property
    def _writable(self) -> PathIndex:
        return PathIndex(self._writers)

    def fault(self, found: HostMount) -> Fault | None:
        if (asked := (found.mount.source, found.overridden, found.watched)) not in self._reasons:
            self._reasons[asked] = self._reason(*asked)
        return Fault(found.source, reason) if (reason := self._reasons[asked]) else None

    def seed_fault(self, settings: Settings) -> Fault | None:
        """A seed must follow the rules for mounts, since a copy shows a sandbox just as much."""
        if not settings["seed"] or isinstance(settings.plain("seed"), Unresolved):
            return None
        reason = self._reason(settings["seed"], bool(settings[OVERRIDE]), False)
        return Fault(settings.source("seed"), re.sub(r"\bmount ", "copy ", reason)) if reason else None

    def _reason(self, path: str, overridden: bool, watched: bool) -> str | None:
        real = os.path.realpath(path)
        named = path if real == path else f"{path} (really {real})"
        if reason := self._never(real) or (None if watched else self._swappable(path, real)):
            return f"can't mount {named}: {reason}"
        if not overridden and (
            reason := next(filter(None, map(self._sensitive.reason, dict.fromkeys((path, real)))), None)
        ):
            return f"can't mount {named}: {reason}; mount something narrower, or set {OVERRIDE}: true"
        return None

    def _never(self, real: str) -> str | None:
        if held := self._private.first_overlapping(real) or min(self._roots.inside(real), default=None):
            return (
                f"it overlaps {held}, which holds sandctl's state or sandboxes' storage; mount something "
                "narrower, or move controller.stateDir, controller.ipcDir or workspaceRoot out of it"
            )
        return None

    def _swappable(self, path: str, real: str) -> str | None:
        for step, _ in steps(path):
            above = (folder for folder in self._writable.around(step) if host_beneath(step, folder))
            for number in sorted({number for folder in above for number in self._writers[folder]}):
                writer = _Writer.of(self._by_container[number])
                if outer := swapped_through(step, writer.mounts):
                    return _how_swapped(step, real, outer, writer.sources.get(outer))
        return None


def _how_swapped(step: str, real: str, outer: Mount, asked_at: Source | None) -> str:
    whose = f"{outer.source}, which a sandbox can write" + (f" ({asked_at})" if asked_at else "")
    if os.path.islink(step) or not host_beneath(real, outer.source):
        return f"{step} lies under {whose}, so it could be swapped for a link elsewhere; mount {real} instead"
    return (
        f"it lies under {whose}, so it could be swapped for a link; move it out, or hold it in place by "
        f"giving that sandbox the bind {real}:{place_in(outer, real)}:ro (or :rw)"
    )


def refusals(policy: Policy, environ: Mapping[str, str]) -> list[Fault]:
    host = environ.get("DOCKER_HOST", "")
    rules = MountRules(policy, host.removeprefix("unix://") if host.startswith("unix://") else None)
    faults = [fault for found in rules.mounts if (fault := rules.fault(found))]
    for agent in policy.agents.values():
        settings = agent.settings
        if (fault := rules.seed_fault(settings)) and fault not in faults:
            faults.append(fault)
        networks = {key: settings[key] or "" for key in ("docker.network", "browser.network")}
        may_join = agent.served and settings["docker.dangerouslyAllowContainerNamespaceJoin"]
        unsafe = {
            **{
                key: network == "host" or (network.startswith("container:") and not may_join)
                for key, network in networks.items()
            },
            "docker.seccompProfile": settings["docker.seccompProfile"] == "unconfined",
            "docker.apparmorProfile": settings["docker.apparmorProfile"] == "unconfined",
        }
        faults += [
            Fault(
                settings.source(key),
                f"{settings.plain(key)} breaks the sandbox's isolation; remove it, or set {OVERRIDE}: true",
            )
            for key, is_unsafe in unsafe.items()
            if is_unsafe and not settings[OVERRIDE]
        ]
    return faults
