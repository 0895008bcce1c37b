"""What a policy may not do: reach the host, the controller's state, or another sandbox."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from sandctl_policy.errors import Fault
from sandctl_policy.paths import beneath, overlap, steps, user_config_folder, user_state_folder, within
from sandctl_policy.policy import Policy
from sandctl_policy.spec import Mount
from sandctl_policy.targets import Target, Targets
from sandctl_policy.tree import Node, Source, Unresolved

OVERRIDE = "docker.dangerouslyAllowHostAccess"
_SYSTEM = (
    *("/etc", "/private/etc", "/proc", "/sys", "/dev", "/boot", "/run", "/var/run", "/private/var/run"),
    *("/var/lib/docker", "/var/lib/containerd", "/var/lib/containers"),
)
_CREDENTIALS = (".aws", ".cargo", ".config", ".docker", ".gnupg", ".kube", ".netrc", ".npm", ".ssh")
_ENGINE_SOCKETS = ("docker.sock", "podman.sock", "containerd.sock")


@dataclass(frozen=True)
class HostMount:
    """A mount of the user's own files, with the line that asks for it."""

    mount: Mount
    source: Source
    overridden: bool


def host_mounts(target: Target) -> Iterator[HostMount]:
    settings, spec = target.settings, target.spec
    lines = {Mount.parse(node.value): node for node in settings.nodes["docker.binds"].value}
    workspace = settings.nodes["workspace"]
    if not workspace.source.key:
        workspace = Node(workspace.value, settings.source("workspaceAccess"))
    for mount in spec.host_mounts:
        node = lines.get(mount, workspace)
        if not isinstance(node.value, Unresolved):
            yield HostMount(mount, node.source, bool(settings[OVERRIDE]))


def _spellings(*paths: str) -> set[str]:
    """None for a path that still starts with an unset variable."""
    return {spelling for path in paths if os.path.isabs(path) for spelling in (path, os.path.realpath(path))}


class MountRules:
    """Built afresh for each check, because links can change between one start and the next."""

    def __init__(self, policy: Policy, engine_socket: str | None, private: Iterable[str] = ()) -> None:
        """`private` adds folders that hold state, storage or sockets, of any instance."""
        targets = Targets(policy)
        self.mounts: list[HostMount] = []
        for agent in policy.agents.values():
            target = targets.of_agent(agent)
            # The binds of an agent that is off are still checked; its workspace is never mounted.
            unmounted = None if agent.sandboxed else target.spec.workspace
            self.mounts += [found for found in host_mounts(target) if found.mount.source != unmounted]
            self.mounts += host_mounts(target.browser) if target.browser else []
        self._writable = {os.path.realpath(m.mount.source): m for m in self.mounts if m.mount.writable}
        self._engine_socket = _spellings(os.path.abspath(engine_socket)) if engine_socket else set()
        self._state = [policy.controller["stateDir"], user_state_folder(), *private]
        self._policy = policy

    # Only on demand, since most policies mount nothing, and resolving links is most of the cost of a load.
    @cached_property
    def _private(self) -> set[str]:
        return _spellings(*self._state)

    @cached_property
    def _roots(self) -> set[str]:
        agents = self._policy.agents.values()
        return _spellings(
            self._policy.controller["ipcDir"], *{agent.settings["workspaceRoot"] for agent in agents}
        )

    @cached_property
    def _credentials(self) -> set[str]:
        return _spellings(
            *(f"{home}/{name}" for home in {os.path.expanduser("~"), "/root"} for name in _CREDENTIALS)
        )

    def fault(self, found: HostMount) -> Fault | None:
        path = found.mount.source
        real = os.path.realpath(path)
        named = path if real == path else f"{path} (really {real})"
        if reason := self._never(path, real):
            return Fault(found.source, f"can't mount {named}: {reason}")
        reason = self._host_access(path) or self._host_access(real)
        if reason and not found.overridden:
            return Fault(
                found.source,
                f"can't mount {named}: {reason}; mount something narrower, or set {OVERRIDE}: true",
            )
        return None

    def _never(self, path: str, real: str) -> str | None:
        held = [folder for folder in self._private if overlap(real, folder)]
        if held := held or [root for root in self._roots if within(root, real)]:
            return (
                f"it overlaps {min(held)}, which holds sandctl's state or sandboxes' storage; mount something "
                "narrower, or move controller.stateDir, controller.ipcDir or workspaceRoot out of it"
            )
        for step, _ in steps(path):
            for folder, writer in self._writable.items():
                if beneath(step, folder):
                    return (
                        f"it lies under {folder}, which a sandbox can write ({writer.source}), so it could be "
                        "swapped for a link; move it out, or mount that folder read-only"
                    )
        return None

    def _host_access(self, path: str) -> str | None:
        if any(within(socket, path) for socket in self._engine_socket) or path.endswith(_ENGINE_SOCKETS):
            return "it gives the engine's socket, and so the whole host"
        if system := next((folder for folder in _SYSTEM if overlap(path, folder)), None):
            return f"it overlaps the system folder {system}"
        # A policy kept in the user's config folder has its default workspaces beside it.
        if not any(beneath(path, own) for own in _spellings(user_config_folder())):
            held = sorted(folder for folder in self._credentials if overlap(path, folder))
            return f"it overlaps {held[0]}, where credentials are kept" if held else None
        return None


def refusals(policy: Policy, environ: Mapping[str, str]) -> list[Fault]:
    host = environ.get("DOCKER_HOST", "")
    rules = MountRules(policy, host.removeprefix("unix://") if host.startswith("unix://") else None)
    faults = [fault for found in rules.mounts if (fault := rules.fault(found))]
    for agent in policy.agents.values():
        settings = agent.settings
        networks = {key: settings[key] or "" for key in ("docker.network", "browser.network")}
        unsafe = {
            **{
                key: network == "host" or network.startswith("container:")
                for key, network in networks.items()
            },
            "docker.seccompProfile": settings["docker.seccompProfile"] == "unconfined",
            "docker.apparmorProfile": settings["docker.apparmorProfile"] == "unconfined",
        }
        faults += [
            Fault(
                settings.source(key),
                f"{settings[key]} breaks the sandbox's isolation; remove it, or set {OVERRIDE}: true",
            )
            for key, is_unsafe in unsafe.items()
            if is_unsafe and not settings[OVERRIDE]
        ]
    return faults
