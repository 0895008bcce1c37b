"""The engine Protocol on Docker. A container's name gives its phase: NAME-next, NAME or NAME-old-ID."""

import hashlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cached_property
from http import HTTPStatus
from typing import Any

from sandctl.engine.docker import images
from sandctl.engine.docker.client import READ_TIMEOUT, WRITE_TIMEOUT, Client
from sandctl.engine.docker.host import Host, dockers_host, podmans_host, shared_folders
from sandctl.engine.docker.payload import ENDLESS_SWAP, create_payload, limits_payload
from sandctl.engine.docker.streams import NO_DETACHING, DockerEvents, DockerExec, demultiplex
from sandctl.engine.docker.volumes import NamedVolumes
from sandctl.engine.protocol import (
    PLAIN_BUILD,
    Build,
    Capabilities,
    Container,
    Details,
    Events,
    Exec,
    Foreign,
    Phase,
    Progress,
    Request,
    Status,
    Usage,
)
from sandctl.errors import ContainerGone, EngineError, Refused
from sandctl.ids import ContainerId
from sandctl_policy.spec import Limits

_NAME_LABEL = "sandctl.container"
_STATUSES: dict[str, Status] = {"running": "running", "paused": "paused"}
_STOP_SECONDS = 5
_KEEPS_ANY_ID_SINCE = (4, 3)
_NOT_CONTENT = ("Hostname", "Domainname", "Image")


def _names(name: str, container_id: str) -> dict[Phase, str]:
    return {"pending": f"{name}-next", "current": name, "old": f"{name}-old-{container_id[:12]}"}


@contextmanager
def _existing(container_id: ContainerId) -> Iterator[str]:
    try:
        yield f"/containers/{container_id}"
    except Refused as error:
        if error.status == 404 and "network" not in error.message:
            raise ContainerGone(f"container {container_id[:12]} no longer exists") from None
        raise


class DockerEngine:
    mounts_folders = True

    def __init__(self, address: str | None = None, read_timeout: float = READ_TIMEOUT) -> None:
        self._client = Client(address, read_timeout)
        self._contents: dict[str, str] = {}
        self._mapping = threading.Lock()
        self.volumes = NamedVolumes(self._client)

    @property
    def address(self) -> str:
        return self._client.address

    @property
    def _is_podman(self) -> bool:
        return self._client.is_podman

    @cached_property
    def _host(self) -> Host:
        return podmans_host(self._client) if self._is_podman else dockers_host(self._client)

    def describe(self) -> str:
        return f"{'rootless ' * self._host.rootless}{'Podman' if self._is_podman else 'Docker'} {self._client.version['Version']}"

    def foreign(self, label: str) -> list[Foreign]:
        found = []
        for entry in self._client.get("/containers/json", all=1, filters=json.dumps({"label": [label]})):
            # Once its tag has moved on, the listing names the image only by id.
            with suppress(ContainerGone), _existing(entry["Id"]) as path:
                image = self._client.get(f"{path}/json")["Config"]["Image"]
                found.append(Foreign(entry["Names"][0].lstrip("/"), image, entry["ImageID"]))
        return found

    @cached_property
    def _limits_swap(self) -> bool:
        return bool(self._client.get("/info").get("SwapLimit"))

    @cached_property
    def _shared(self) -> tuple[str, ...]:
        return shared_folders(self._client)

    def capabilities(self) -> Capabilities:
        version, host = self._client.version, self._host
        in_a_vm = sys.platform != "linux" or "Desktop" in (version.get("Platform") or {}).get("Name", "")
        release = tuple(map(int, re.findall(r"\d+", version["Version"])[:2]))
        return Capabilities(
            updates_limits=not self._is_podman,
            counts_files=not self._is_podman,
            mounts_sockets=not in_a_vm,
            # A rootless engine maps its user to the container's root, and every other id to one that nobody has.
            user="0:0" if host.rootless else None,
            maps_user=host.rootless and self._is_podman and release >= _KEEPS_ANY_ID_SINCE,
            selinux=host.selinux,
            shares_kernel=version.get("KernelVersion") in (None, os.uname().release),
            unenforced=host.unenforced,
            to_enforce=host.to_enforce,
            shared=self._shared,
        )

    def containers(self, labels: Mapping[str, str | None], *, stopped: bool = True) -> list[Container]:
        wanted = [name if value is None else f"{name}={value}" for name, value in labels.items()]
        found, filters = [], {"label": wanted} | ({} if stopped else {"status": ["running", "paused"]})
        for entry in self._client.get("/containers/json", all=1, filters=json.dumps(filters)):
            name = entry["Labels"].get(_NAME_LABEL, "")
            # Labels are inherited, so a container run from a committed sandbox has ours; it lacks the name.
            phases = [
                phase for phase, called in _names(name, entry["Id"]).items() if f"/{called}" in entry["Names"]
            ]
            if phases:
                status = _STATUSES.get(entry["State"], "stopped")
                phase = "old" if entry["State"] in ("removing", "dead") else phases[0]
                found.append(
                    Container(
                        entry["Id"], name, phase, status, entry["ImageID"], entry["Created"], entry["Labels"]
                    )
                )
        return found

    def inspect(self, container_id: ContainerId) -> Details:
        with _existing(container_id) as path:
            entry = self._client.get(f"{path}/json")
        host, state = entry["HostConfig"], entry["State"]
        memory, swap = host.get("Memory") or 0, host.get("MemorySwap") or 0
        swap = -1 if swap >= ENDLESS_SWAP else swap
        # A kernel that can't account for swap drops that limit, and no policy could then be met.
        if swap <= 0 and not self._limits_swap:
            swap = memory
        limits = Limits(memory, swap, (host.get("NanoCpus") or 0) / 1e9, max(host.get("PidsLimit") or 0, 0))
        if state["Status"] not in ("exited", "stopped"):  # Podman says "stopped" until it has cleaned up
            return Details(_STATUSES.get(state["Status"], "stopped"), limits)
        ran_for = datetime.fromisoformat(state["FinishedAt"]) - datetime.fromisoformat(state["StartedAt"])
        return Details("stopped", limits, state["ExitCode"], ran_for.total_seconds())

    def logs(self, container_id: ContainerId) -> str:
        with _existing(container_id) as path:
            response = self._client.request(
                "GET", f"{path}/logs", params={"stdout": 1, "stderr": 1, "tail": 20}
            )
        return demultiplex(response.content).decode(errors="replace")

    def create(self, request: Request) -> Container:
        # Docker refuses these itself; Podman would make them.
        for mount in request.mounts:
            if not mount.in_volume and not os.path.exists(mount.source):
                raise EngineError(f"can't mount {mount.source}, which does not exist")
        self.volumes.provide(request)
        labels = {**request.labels, _NAME_LABEL: request.name}
        # Podman 5.4 can crash when it looks up the ids of two such containers at once.
        turn = self._mapping if request.mapped else nullcontext()
        with turn, images.on_platform(self._client, request.spec.image, request.spec.platform):
            made = self._client.call(
                "POST",
                "/containers/create",
                create_payload(request, labels, podman=self._is_podman, host=self._host),
                name=_names(request.name, "")["pending"],
                **({"platform": request.spec.platform} if request.spec.platform else {}),
            )
        with _existing(made["Id"]) as path:
            entry = self._client.get(f"{path}/json")
        created = datetime.fromisoformat(entry["Created"]).timestamp()
        return Container(
            entry["Id"],
            request.name,
            "pending",
            "stopped",
            entry["Image"],
            int(created),
            entry["Config"]["Labels"],
        )

    def promote(self, container: Container) -> None:
        self._post(container.id, "rename", name=_names(container.name, container.id)["current"])

    def demote(self, container: Container) -> None:
        self._post(container.id, "rename", name=_names(container.name, container.id)["old"])

    def start(self, container: Container) -> None:
        self._post(container.id, "unpause" if container.status == "paused" else "start")

    def stop(self, container: Container) -> None:
        self._post(container.id, "stop", t=_STOP_SECONDS)

    def update(self, container_id: ContainerId, limits: Limits) -> None:
        self._post(container_id, "update", limits_payload(limits, self._host))

    def remove(self, container_id: ContainerId) -> None:
        deadline = time.monotonic() + WRITE_TIMEOUT
        while True:
            try:
                with suppress(ContainerGone), _existing(container_id) as path:
                    self._client.call("DELETE", path, force=1, v=1)
                return
            except Refused as error:
                # Someone else is removing it, and its name stays taken until they are done.
                if "already in progress" not in error.message or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def exec(
        self,
        container_id: ContainerId,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        tty: bool = False,
        user: str | None = None,
    ) -> Exec:
        payload = {
            **dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True),
            "Cmd": list(argv),
            "Env": [f"{name}={value}" for name, value in (env or {}).items()],
            "WorkingDir": cwd or "",
            "Tty": tty,
            "DetachKeys": NO_DETACHING,
            # An id that the image does not know would be put in root's group.
            **({"User": f"{user}:{user}" if user.isdigit() else user} if user else {}),
        }
        return DockerExec(self._client, self._post(container_id, "exec", payload)["Id"], tty)

    def events(self) -> Events:
        vars(self).pop("_host", None)  # it may have been restarted, with other settings
        return DockerEvents(self._client)

    def image_id(self, name: str) -> str | None:
        return str(image["Id"]) if (image := self._image(name)) else None

    def _image(self, name: str) -> Any:
        try:
            return self._client.get(f"/images/{name}/json")
        except Refused as error:
            # 400: a name that the engine can't parse is one that it doesn't have.
            if error.status in (400, 404):
                return None
            raise

    def image_content(self, image_id: str) -> str | None:
        if known := self._contents.get(image_id):  # an id's content never changes
            return known
        # On the containerd store an id also covers the build's attestation, which differs every time.
        image = self._image(image_id) or {}
        if not (layers := (image.get("RootFS") or {}).get("Layers")):
            return None
        # Only what is set, since each version of the API leaves out other empty keys.
        config = {
            name: value for name, value in image["Config"].items() if value and name not in _NOT_CONTENT
        }
        content = json.dumps([layers, config, image.get("Created") or None], sort_keys=True)
        self._contents[image_id] = hashlib.sha256(content.encode()).hexdigest()
        return self._contents[image_id]

    def pull(self, name: str, progress: Progress, platform: str | None = None) -> None:
        images.pull(self._client, name, progress, platform)

    def build(self, folder: str, tag: str, progress: Progress, how: Build = PLAIN_BUILD) -> None:
        images.build(self._client, folder, tag, progress, how)

    def tag(self, image_id: str, name: str) -> None:
        repository, _, tag = name.rpartition(":")
        self._client.call("POST", f"/images/{image_id}/tag", repo=repository, tag=tag)

    def untag(self, name: str) -> bool:
        try:
            self._client.call("DELETE", f"/images/{name}")
        except Refused as error:
            return error.status == HTTPStatus.NOT_FOUND
        return True

    def usage(self, container_id: ContainerId) -> Usage:
        with _existing(container_id) as path:
            stats = self._client.get(f"{path}/stats", stream="false", **{"one-shot": "true"})
        memory, cpu = stats.get("memory_stats") or {}, (stats.get("cpu_stats") or {}).get("cpu_usage") or {}
        # As `docker stats`: cached files that the kernel can drop don't count.
        parts = memory.get("stats") or {}
        cached = parts.get("total_inactive_file", parts.get("inactive_file", 0))
        return Usage(
            cpu["total_usage"] / 1e9 if cpu.get("total_usage") else None,
            max(memory["usage"] - cached, 0) if memory.get("usage") else None,
            (stats.get("pids_stats") or {}).get("current") or None,
        )

    def audit(self, *, mend: bool) -> None:
        """There is nothing to audit, since containers on Docker share nothing."""

    def release(self, instance_id: str) -> bool:
        return False

    def close(self) -> None:
        self._client.close()

    def _post(self, container_id: ContainerId, verb: str, body: Any = None, **params: Any) -> Any:
        with _existing(container_id) as path:
            return self._client.call("POST", f"{path}/{verb}", body, **params)
