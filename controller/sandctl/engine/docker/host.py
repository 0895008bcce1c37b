"""What an engine's machine lets it do, from what the engine says of itself."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from sandctl.engine.docker.client import Client
from sandctl.errors import Refused

_DOCKER_FLAGS = {
    "docker.memory": "MemoryLimit",
    "docker.cpus": "CpuCfsQuota",
    "docker.pidsLimit": "PidsLimit",
}
_CONTROLLERS = {"docker.memory": "memory", "docker.cpus": "cpu", "docker.pidsLimit": "pids"}
_SELINUX = "/sys/fs/selinux/enforce"
_MOUNTS = "/proc/self/mountinfo"
# An engine mounts this file from a folder that is named for the container.
_OWN_CONTAINER = re.compile(rb"/([0-9a-f]{64})/(?:userdata/)?hostname /etc/hostname ")


@dataclass(frozen=True)
class Host:
    rootless: bool = False
    selinux: bool = False
    unenforced: frozenset[str] = frozenset()

    @property
    def to_enforce(self) -> str:
        names = ", ".join(name for key, name in _CONTROLLERS.items() if key in self.unenforced)
        if self.rootless:
            return f"a rootless engine needs cgroup v2, with systemd delegating these controllers to you: {names}"
        return f"enable these cgroup controllers in its machine's kernel: {names}"


def dockers_host(client: Client) -> Host:
    info = client.get("/info")
    options = {option.partition(",")[0] for option in info.get("SecurityOptions") or ()}
    # With no cgroup driver, Docker still accepts limits and reports them as set.
    lacking = (
        key
        for key, flag in _DOCKER_FLAGS.items()
        if info.get("CgroupDriver") == "none" or info.get(flag) is False
    )
    return Host("name=rootless" in options, "name=selinux" in options, frozenset(lacking))


def podmans_host(client: Client) -> Host:
    # Podman takes a third of a second to answer, and one that runs as root without SELinux has nothing to tell.
    with suppress(OSError):
        if os.stat(client.address.removeprefix("unix://")).st_uid == 0 and not os.path.exists(_SELINUX):
            return Host()
    # Its imitation of Docker's answer describes the machine's cgroups, not those that this user may use.
    host = client.get("/libpod/info")["host"]
    rootless = host["security"]["rootless"]
    usable = host.get("cgroupControllers") or () if host["cgroupVersion"] == "v2" else ()
    lacking = (key for key, name in _CONTROLLERS.items() if rootless and name not in usable)
    return Host(rootless, host["security"]["selinuxEnabled"], frozenset(lacking))


def shared_folders(client: Client) -> tuple[str, ...]:
    """The folders that the engine sees at the same paths as we do.

    Over a network there are none. If this process runs in one of the engine's containers, they are the folders mounted
    there at their own paths.
    """
    if not client.address.startswith("unix://"):
        return ()
    with suppress(OSError, Refused), open(_MOUNTS, "rb") as file:
        if own := _OWN_CONTAINER.search(file.read()):
            mounts = client.get(f"/containers/{own[1].decode()}/json")["Mounts"]
            # Docker Desktop puts a prefix on the host's paths.
            return tuple(
                one["Destination"]
                for one in mounts
                if one["Source"].removeprefix("/host_mnt") == one["Destination"]
            )
    return ("/",)
