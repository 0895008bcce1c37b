"""The host's paths that give a sandbox the machine, or the user's credentials."""

import os
from functools import cached_property

from sandctl_policy.paths import (
    PathIndex,
    from_the_root,
    host_beneath,
    host_within,
    on_mac,
    user_config_folder,
)

_SYSTEM = (
    *("/etc", "/private/etc", "/proc", "/sys", "/dev", "/boot", "/run", "/var/run", "/private/var/run"),
    *("/var/lib/docker", "/var/lib/containerd", "/var/lib/containers"),
    *("/private/var/db", "/private/var/root", "/private/var/vm", "/private/var/at", "/.vol"),
)
_MAC_SYSTEM = (
    "/System",
    *(
        f"/Library/{name}"
        for name in ("Keychains", "LaunchAgents", "LaunchDaemons", "Preferences", "PrivilegedHelperTools")
    ),
)
_CREDENTIALS = (".aws", ".cargo", ".config", ".docker", ".gnupg", ".kube", ".netrc", ".npm", ".ssh")
_MAC_CREDENTIALS = tuple(
    f"Library/{name}"
    for name in (
        *("Keychains", "Accounts", "Application Support", "Containers", "Cookies", "Group Containers"),
        *("HTTPStorages", "LaunchAgents", "Mail", "Messages", "Preferences", "Safari"),
    )
)
# Colima, Lima, OrbStack and Rancher Desktop keep their sockets here, and the keys to their virtual machines.
_ENGINES = (".colima", ".lima", ".orbstack", ".rd")
_MAC_ENGINES = (".local/share/containers", "OrbStack/docker", "OrbStack/containers", "OrbStack/volumes")
_ENGINE_SOCKETS = (
    *("docker.sock", "podman.sock", "containerd.sock"),
    *("docker.raw.sock", "docker-cli.sock", "podman-machine-default-api.sock"),
)


def spellings(*paths: str) -> set[str]:
    """Each path as written and with its links resolved. One that still starts with an unset variable is left out."""
    return {spelling for path in paths if os.path.isabs(path) for spelling in (path, os.path.realpath(path))}


def _in_homes(names: tuple[str, ...]) -> PathIndex:
    homes = {os.path.expanduser("~"), "/root"}
    return PathIndex(sorted(spellings(*(f"{home}/{name}" for home in homes for name in names))))


class Sensitive:
    """Its lists are made on demand, since most policies mount nothing, and resolving links is slow."""

    def __init__(self, engine_socket: str | None) -> None:
        self._engine_socket = spellings(os.path.abspath(engine_socket)) if engine_socket else set()
        self._system = PathIndex([*_SYSTEM, *(_MAC_SYSTEM if on_mac() else ())])

    @cached_property
    def _engines(self) -> PathIndex:
        return _in_homes((*_ENGINES, *(_MAC_ENGINES if on_mac() else ())))

    @cached_property
    def _credentials(self) -> PathIndex:
        # On other systems `~/Library` may be an ordinary folder. It counts only if it has a keychain, as a Mac's
        # shared home does.
        has_library = on_mac() or os.path.isdir(os.path.expanduser("~/Library/Keychains"))
        return _in_homes((*_CREDENTIALS, *(_MAC_CREDENTIALS if has_library else ())))

    @cached_property
    def _own_config(self) -> set[str]:
        return spellings(user_config_folder())

    def reason(self, path: str) -> str | None:
        if path.lower().endswith(_ENGINE_SOCKETS) or any(host_within(s, path) for s in self._engine_socket):
            return "it gives the engine's socket, and so the whole host"
        if system := self._system.first_overlapping(from_the_root(path)):
            return f"it overlaps the system folder {system}"
        # A policy kept in the user's config folder has its default workspaces beside it.
        if (held := self._credentials.first_overlapping(path)) and not any(
            host_beneath(path, own) for own in self._own_config
        ):
            return f"it overlaps {held}, where credentials are kept"
        if engine := self._engines.first_overlapping(path):
            return f"it overlaps {engine}, which holds an engine's socket or data"
        return None
