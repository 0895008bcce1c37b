"""The engine Protocol on Pods. A container's id is its Pod's name, and its phase is a label."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from sandctl.engine.capture import capture
from sandctl.engine.kubernetes import execs, manifests, pods, trial
from sandctl.engine.kubernetes.client import Client, Json
from sandctl.engine.kubernetes.events import PodEvents
from sandctl.engine.kubernetes.fence import Breach, Fence
from sandctl.engine.kubernetes.scout import Scout
from sandctl.engine.kubernetes.volumes import Claims
from sandctl.engine.protocol import (
    INSTANCE,
    PLAIN_BUILD,
    Build,
    Capabilities,
    Container,
    Details,
    Events,
    Exec,
    Foreign,
    Owner,
    Phase,
    Progress,
    Request,
    Usage,
)
from sandctl.errors import ContainerGone, EngineError, ImageError, NoRoom, Refused
from sandctl.ids import ContainerId
from sandctl_policy.changes import shown
from sandctl_policy.sections import ControllerSettings
from sandctl_policy.spec import STAND_IN_USER, ContainerSpec, Limits

_CAPABILITIES = Capabilities(
    updates_limits=False,
    mounts_sockets=False,
    user=STAND_IN_USER,
    limits_pids=False,
    restarts=False,
    queues=True,
    holds_images=False,
    shared=(),
)


@contextmanager
def _hinted() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if pods.lacks_only_room(error.message):
            raise NoRoom(error.message) from None
        if "limit to request ratio" in error.message:
            raise EngineError(f"{error.message}; raise controller.kubernetes.reserve") from None
        # A quota needs a limit, or a LimitRange gave one that is under the request.
        if re.search(r"must specify limits\.|must be less than or equal to \w+ limit", error.message):
            raise EngineError(f"{error.message}; give docker.memory and docker.cpus a limit") from None
        raise


def _require_as_asked(pod: Json, asked: Limits) -> None:
    """Raises if the cluster's admission control has added a token or a limit to the Pod."""
    if pods.has_token(pod):
        raise EngineError(
            "its Pod was given a token; take the cloud role from the namespace's default service account"
        )
    given = pods.details_of(pod).limits.fields()
    for key, limit in asked.fields().items():
        if limit == 0 and given[key]:
            raise EngineError(
                f"{key} is unlimited, but the namespace gives its Pods a limit of {shown(key, given[key])}; "
                f"give {key} a limit, or take the default from the namespace's LimitRange"
            )


_USAGE_PATIENCE = 5.0
_USAGE = """cd /sys/fs/cgroup; exec 2>/dev/null; cat cpu.stat
for f in memory.current memory/memory.usage_in_bytes cpuacct/cpuacct.usage pids.current pids/pids.current; do
  read -r n <$f && echo "${f##*/} $n"
done"""


class KubernetesEngine:
    mounts_folders = False

    def __init__(self, owner: Owner, settings: Callable[[], ControllerSettings]) -> None:
        """`settings` returns the controller's current settings."""
        self._settings = settings
        self._client = Client(settings()["kubernetes.context"], settings()["kubernetes.namespace"])
        self._fence = Fence(self._client, owner)
        self._scout = Scout(self._client)
        self.volumes = Claims(self._client)

    @property
    def address(self) -> str:
        return self._client.address

    def describe(self) -> str:
        return f"Kubernetes {self._client.call('GET', '/version')['gitVersion']}"

    def foreign(self, label: str) -> list[Foreign]:
        found = self._client.all("pods", label)
        images = {pod["metadata"]["name"]: pod["spec"]["containers"][0]["image"] for pod in found}
        return [Foreign(name, image, image) for name, image in images.items()]

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def _listed(self, labels: Mapping[str, str | None]) -> list[tuple[Json, Container]]:
        selector = ",".join(filter(None, (manifests.READY, manifests.selector(labels))))
        return [
            (pod, found)
            for pod in self._client.all("pods", selector)
            if (found := pods.container_of(pod))
            and all(
                name in found.labels and value in (None, found.labels[name]) for name, value in labels.items()
            )
        ]

    def containers(self, labels: Mapping[str, str | None], *, stopped: bool = True) -> list[Container]:
        return [
            container for _, container in self._listed(labels) if stopped or container.status != "stopped"
        ]

    def _pod(self, method: str, container_id: ContainerId, body: Json | None = None) -> Json:
        if (pod := self._client.find(method, f"pods/{container_id}", body)) is None:
            raise ContainerGone(f"the Pod {container_id} no longer exists")
        return pod

    def inspect(self, container_id: ContainerId) -> Details:
        return pods.details_of(self._pod("GET", container_id))

    def logs(self, container_id: ContainerId) -> str:
        path = f"pods/{container_id}/log"
        try:
            with self._client.translated():
                response = self._client.open(
                    "GET", path, container=manifests.CONTAINER, tailLines=20, limitBytes=65536
                )
                return str(response.data.decode(errors="replace"))
        except Refused:  # it never ran
            return ""

    def create(self, request: Request) -> Container:
        spec, settings = request.spec, self._settings()
        others = self._listed({manifests.NAME: request.name})
        if any(other.phase == "pending" for _, other in others):
            raise EngineError(f"{request.name} has a pending Pod already")
        name = manifests.pod_name(request.name)
        marks = {**request.labels, manifests.NAME: request.name}
        labels = manifests.selectable(marks) | {manifests.READY: manifests.READINESS["pending"]}
        labels |= self._fence.labels if spec.network == "none" else {}
        live = [pod for pod, other in others if other.status != "stopped"]
        # The volume attaches to one node at a time.
        node = next((pod["spec"].get("nodeName") for pod in live), None)
        with _hinted():
            fence = self._fence.put_up()
            self._admit(spec, labels, fence, live)
            claim = self.volumes.provide(request.volume, request, settings) if request.volume else None
            volume = claim["metadata"]["name"] if claim else None
            body = manifests.sandbox_pod(
                name, spec, list(request.mounts), volume, node, settings["kubernetes.reserve"]
            )
            meta = {
                "name": name,
                "labels": labels,
                "annotations": marks | manifests.NOTES | {manifests.NODES: manifests.choice_of_nodes(body)},
                # Amazon's network plugin may ignore a Pod with no owner. With two owners, deleting either one leaves
                # the Pod alone.
                "ownerReferences": manifests.owned_by(*filter(None, (claim, fence))),
            }
            pod = self._client.call("POST", "pods", {"metadata": meta, "spec": body})
            try:
                _require_as_asked(pod, spec.limits)
                if spec.env:
                    self._client.call("POST", "secrets", manifests.secret(pod, spec.env))
            except EngineError:
                self.remove(ContainerId(name))
                raise
        container = pods.container_of(pod)
        assert container is not None
        return container

    def _admit(
        self, spec: ContainerSpec, labels: dict[str, str], fence: Json, predecessors: list[Json]
    ) -> None:
        bare, patience = manifests.bare_pod(spec, 0), self._settings()["rollout.startTimeout"]
        nodes = manifests.choice_of_nodes(bare)
        # Check for a node first, or the predecessors would be drained to make way for a Pod that no node takes.
        if any(pod["metadata"]["annotations"].get(manifests.NODES, "") != nodes for pod in predecessors):
            self._scout.require_a_node(bare, fence, patience)

        def is_enforced(found: Json) -> bool:
            if nodes:
                self._scout.require_a_node(bare, found, patience)
            return trial.is_enforced(self, self._client, bare, found)

        if spec.network == "none" and not spec.unfenced:
            self._fence.require_no_hole([labels])
            self._fence.require_enforced(fence, nodes, is_enforced)

    def _adopt(self, pod: Json, fence: Json) -> None:
        """Gives a Pod of an earlier release the owners that a new one has."""
        if (name := pods.claim_of(pod)) and (claim := self.volumes.named(name)):
            owned = {"metadata": {"ownerReferences": manifests.owned_by(claim, fence)}}
            with suppress(Refused):  # it has gone, or the cluster lets no owner change; it runs as it did
                self._client.call("PATCH", f"pods/{pod['metadata']['name']}", owned)

    def _mark(self, container: Container, phase: Phase) -> None:
        self._pod(
            "PATCH", container.id, {"metadata": {"labels": {manifests.READY: manifests.READINESS[phase]}}}
        )

    def promote(self, container: Container) -> None:
        others = self.containers({manifests.NAME: container.name})
        if any(other.phase == "current" and other.id != container.id for other in others):
            raise EngineError(f"{container.name} has a ready Pod already")
        self._mark(container, "current")

    def demote(self, container: Container) -> None:
        self._mark(container, "old")

    def start(self, container: Container) -> None:
        gates = self._pod("GET", container.id)["spec"].get("schedulingGates", [])
        kept = [gate for gate in gates if gate["name"] != manifests.GATE]
        self._pod("PATCH", container.id, {"spec": {"schedulingGates": kept}})

    def stop(self, container: Container) -> None:
        self.remove(container.id)

    def update(self, container_id: ContainerId, limits: Limits) -> None:
        raise EngineError("a Pod's limits are fixed")

    def remove(self, container_id: ContainerId) -> None:
        stuck = f"if its node is gone for good, run `kubectl delete pod --force {container_id}`"
        self._client.remove(f"pods/{container_id}", stuck)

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
        if user:
            raise EngineError("every command in a Pod runs as the Pod's own user")
        # The cluster would accept the stream first, and only then say so.
        if self.inspect(container_id).status != "running":
            raise EngineError(f"the Pod {container_id} is not running")
        return execs.start(self._client, container_id, argv, env or {}, cwd, tty)

    def events(self) -> Events:
        return PodEvents(self._client)

    def image_id(self, name: str) -> str:
        """Each node has images of its own, so the name is all that can be compared."""
        return name

    def image_content(self, image_id: str) -> None:
        """The content is unknown, since each node has images of its own."""

    def pull(self, name: str, progress: Progress, platform: str | None = None) -> None:
        raise ImageError("a cluster's nodes pull their own images")

    def build(self, folder: str, tag: str, progress: Progress, how: Build = PLAIN_BUILD) -> None:
        raise ImageError("a cluster builds no images; build it with Docker, and push it to a registry")

    def tag(self, image_id: str, name: str) -> None:
        raise ImageError("a cluster's images are in their registries, which sandctl does not change")

    def untag(self, name: str) -> bool:
        return True

    def usage(self, container_id: ContainerId) -> Usage:
        """From the Pod's own cgroup, since a cluster need not have a metrics server."""
        lines = capture(self, container_id, ["/bin/sh", "-c", _USAGE], _USAGE_PATIENCE).output.splitlines()
        found = {
            name: int(value)
            for name, _, value in (line.partition(" ") for line in lines)
            if value.isdecimal()
        }
        cpu = found.get("usage_usec", 0) / 1e6 or found.get("cpuacct.usage", 0) / 1e9
        return Usage(
            cpu or None,
            found.get("memory.current", found.get("memory.usage_in_bytes")),
            found.get("pids.current"),
        )

    def audit(self, *, mend: bool) -> str | None:
        own = self._client.all("pods", manifests.selector({INSTANCE: self._fence.labels[INSTANCE]}))
        sandboxes = [pod for pod in own if pods.container_of(pod)]
        labelled = [pod["metadata"]["labels"] for pod in sandboxes]
        try:
            if mend:
                trial.clear_leftovers(self._client, own)
            if sandboxes and mend:
                fence = self._fence.put_up()
                for pod in sandboxes:
                    if not pod["metadata"].get("ownerReferences"):
                        self._adopt(pod, fence)
            elif sandboxes:
                self._fence.require_in_place()
            if not self._settings()["kubernetes.allowUnenforcedNetworkPolicy"]:
                self._fence.require_no_hole(labels for labels in labelled if manifests.NETWORK in labels)
        except Breach as breach:
            return str(breach)
        return None

    def release(self, instance_id: str) -> bool:
        selector = manifests.selector({INSTANCE: instance_id})
        if not selector or self.containers({INSTANCE: instance_id}):
            return False
        # Any Pods that remain were left by a NetworkPolicy trial that was cut short.
        found = [
            (kind, one) for kind in ("pods", "networkpolicies") for one in self._client.all(kind, selector)
        ]
        for kind, one in found:
            self._client.find("DELETE", f"{kind}/{one['metadata']['name']}")
        return bool(found)

    def close(self) -> None:
        self._client.close()
