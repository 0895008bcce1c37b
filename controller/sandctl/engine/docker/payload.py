"""A container request in the terms of Docker's API."""

import re
from typing import Any

from sandctl.engine.docker.host import Host
from sandctl.engine.docker.volumes import volume_name
from sandctl.engine.protocol import Request
from sandctl.errors import SandboxFailed
from sandctl_policy.spec import HOME, SOCKETS, ContainerSpec, Limits, Mount

ENDLESS_SWAP = 2**60
"""Stands for unlimited swap on Podman, which reads -1 as its default of twice the memory."""


def limits_payload(limits: Limits, host: Host) -> dict[str, int]:
    return {
        "Memory": limits.memory,
        "MemorySwap": limits.swap,
        "NanoCpus": round(limits.cpus * 1e9),
        # If no limit is given, Podman sets one of its own.
        **({} if "docker.pidsLimit" in host.unenforced else {"PidsLimit": limits.pids or -1}),
    }


def create_payload(request: Request, labels: dict[str, str], *, podman: bool, host: Host) -> dict[str, Any]:
    spec = request.spec
    mounted = {mount.target for mount in request.mounts}
    tmpfs = (
        entry.partition(":")
        for entry in (*spec.tmpfs, *([f"{SOCKETS}:mode=1777,size=1m"] if spec.tunnelled else []))
    )
    ulimits = ((name, *limit.split(":")) for name, limit in sorted(spec.ulimits.items()))
    return {
        "Image": spec.image,
        "Entrypoint": spec.command[:1],
        "Cmd": spec.command[1:],
        "Healthcheck": {"Test": ["NONE"]},
        # A container's first process ignores every signal that it does not handle, except SIGKILL from outside.
        "StopSignal": "SIGTERM" if spec.browser else "SIGKILL",
        "User": spec.user,
        "WorkingDir": spec.workdir,
        "Env": [f"{name}={value}" for name, value in sorted(({"HOME": HOME} | spec.env).items())],
        "Labels": labels,
        "HostConfig": {
            **limits_payload(spec.limits, host),
            **({"MemorySwap": ENDLESS_SWAP} if podman and spec.limits.swap < 0 else {}),
            "Init": spec.browser is not None,
            **({"UsernsMode": _keep_id(spec)} if request.mapped else {}),
            "ReadonlyRootfs": spec.read_only_root,
            "NetworkMode": spec.network,
            "CapDrop": list(spec.cap_drop),
            "SecurityOpt": _security_options(spec),
            "Runtime": spec.runtime or "",
            **({"DeviceRequests": [_gpu_request(spec.gpus)]} if spec.gpus else {}),
            "Dns": list(spec.dns),
            "ExtraHosts": list(spec.extra_hosts),
            "Ulimits": [{"Name": name, "Soft": int(soft), "Hard": int(hard)} for name, soft, hard in ulimits],
            "Tmpfs": {
                path: _tmpfs_options(options, spec, podman)
                for path, _, options in tmpfs
                if path not in mounted
            },
            # `Binds` would make a missing source, owned by root; `Mounts` refuses.
            "Mounts": [_mount(one, request.volume) for one in request.mounts if not _is_relabelled(one)],
            "Binds": [
                f"{mount.source}:{mount.target}:{'rw' if mount.writable else 'ro'},{mount.relabel}"
                for mount in filter(_is_relabelled, request.mounts)
            ],
            # A sandbox can write to its main process's output, and so to the host's disk.
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
        },
    }


def _mount(mount: Mount, volume: str | None) -> dict[str, Any]:
    place = {"Target": mount.target, "ReadOnly": not mount.writable}
    if volume is None or not mount.in_volume:
        return {"Type": "bind", "Source": mount.source, **place}
    # Without NoCopy, an empty volume would get the files and the owner of the image's folder at every start.
    return {
        "Type": "volume",
        "Source": volume_name(volume, mount.source),
        "VolumeOptions": {"NoCopy": True},
        **place,
    }


def _gpu_request(text: str) -> dict[str, Any]:
    """From the text of `--gpus`, with or without the quotes that keep a list of devices together there."""
    pairs = re.findall(r"(?:(\w+)=)?([^=]+?)(?:,(?=\w+=)|$)", text.replace('"', ""))
    options = {name or "count": value for name, value in pairs}
    count = options.get("count", "0" if "device" in options else "1")
    if options.keys() - {"count", "device", "driver", "capabilities"} or not (
        count == "all" or count.isdecimal()
    ):
        raise SandboxFailed(f"docker.gpus is {text}; write all, a number, or device=0,1")
    return {
        "Driver": options.get("driver", ""),
        "Count": -1 if count == "all" else int(count),
        "DeviceIDs": options["device"].split(",") if "device" in options else None,
        "Capabilities": [
            list(dict.fromkeys([*filter(None, options.get("capabilities", "").split(",")), "gpu"]))
        ],
    }


def _keep_id(spec: ContainerSpec) -> str:
    user, _, group = (spec.user or "").partition(":")
    return f"keep-id:uid={user},gid={group}"


def _is_relabelled(mount: Mount) -> bool:
    """Only `Binds` can ask for a label, and it can't hold a path with a colon."""
    return bool(mount.relabel) and ":" not in mount.source + mount.target


def _security_options(spec: ContainerSpec) -> list[str]:
    # With no-new-privileges, Docker gives a command run as root none of the capabilities that the policy has left to
    # root.
    options = [] if spec.allows_root and "ALL" not in spec.cap_drop else ["no-new-privileges"]
    if spec.seccomp:
        options.append(f"seccomp={spec.seccomp_content or spec.seccomp}")
    if spec.apparmor:
        options.append(f"apparmor={spec.apparmor}")
    return options


def _tmpfs_options(given: str, spec: ContainerSpec, podman: bool) -> str:
    options = [option for option in given.split(",") if option]
    names = {option.split("=")[0] for option in options}
    # Compilers and installers run what they put in /tmp, and the workspace is executable anyway.
    if not names & {"exec", "noexec"}:
        options.append("exec")
    if podman:  # it takes no owner, and would give the tmpfs the mode and contents of the image's folder
        return ",".join([*options, "notmpcopyup", *([] if "mode" in names else ["mode=1777"])])
    # After a restart a tmpfs can come back with mode 755, so the user must own it.
    for name, number in zip(("uid", "gid"), (spec.user or "").split(":"), strict=False):
        if number.isdigit() and name not in names:
            options.append(f"{name}={number}")
    return ",".join(options)
