"""What a Pod's status means."""

import re
from datetime import datetime
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from sandctl.engine.kubernetes import manifests
from sandctl.engine.kubernetes.client import Json
from sandctl.engine.protocol import Container, Details, Outlook, Phase, Status
from sandctl_policy.spec import Limits

_PHASES = {value: phase for phase, value in manifests.READINESS.items()}
# The kubelet keeps trying these, but the loop's own backoff is the one that users can see and reset.
_HOPELESS = (
    *("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"),
    *("CreateContainerConfigError", "CreateContainerError", "RunContainerError"),
)
_FIXES = {
    "ErrImageNeverPull": "sandctl-* names are never pulled, so push it to a registry, and name that in docker.image",
    "Image": "correct docker.image, or name a pull secret in controller.kubernetes.imagePullSecrets",
    "PersistentVolumeClaim": "if that lasts, check controller.kubernetes.storageClass against `kubectl get storageclass`",
    "untolerated taint": "if that lasts, check controller.kubernetes.tolerations and nodeSelector",
    "node affinity/selector": "if that lasts, check controller.kubernetes.nodeSelector and docker.platform",
}


def labels_of(pod: Json) -> dict[str, str]:
    annotations = pod["metadata"].get("annotations") or {}
    return {name: value for name, value in annotations.items() if name.startswith("sandctl.")}


def container_of(pod: Json) -> Container | None:
    """None for one that is not a sandbox, such as a copy made for debugging."""
    meta, labels = pod["metadata"], labels_of(pod)
    name, ready = labels.get(manifests.NAME, ""), (meta.get("labels") or {}).get(manifests.READY, "")
    if ready not in _PHASES or not manifests.is_pod_name(meta["name"], name):
        return None
    phase: Phase = "old" if meta.get("deletionTimestamp") else _PHASES[ready]
    status, reason, _ = _condition(pod)
    # Prefer the image's name as it was asked for, since a cluster's admission may rewrite it for a mirror.
    image = labels.get("sandctl.image") or _own(pod["spec"]["containers"])["image"]
    return Container(meta["name"], name, phase, status, image, created_at(meta), labels, reason)


def details_of(pod: Json) -> Details:
    asked = _own(pod["spec"]["containers"]).get("resources", {}).get("limits", {})
    memory, cpus = (parse_quantity(asked.get(name, 0)) for name in ("memory", "cpu"))
    status, reason, outlook = _condition(pod)
    code = ran_for = None
    if ended := _state(pod).get("terminated"):
        code = ended["exitCode"]
        if ended.get("startedAt") and ended.get("finishedAt"):
            ran_for = _time(ended["finishedAt"]) - _time(ended["startedAt"])
    return Details(status, Limits(int(memory), int(memory), float(cpus), 0), code, ran_for, reason, outlook)


def created_at(meta: Json) -> float:
    return _time(meta["creationTimestamp"])


def has_token(pod: Json) -> bool:
    sources = (
        source
        for volume in pod["spec"].get("volumes", ())
        for source in volume.get("projected", {}).get("sources", ())
    )
    return any("serviceAccountToken" in source for source in sources)


def claim_of(pod: Json) -> str | None:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return next((claim["claimName"] for claim in claims if claim), None)


def lacks_only_room(refusal: str) -> bool:
    """Whether a quota refused the Pod, but would accept it once other Pods had gone."""
    if not (found := re.search(r"exceeded quota: .*requested: (\S+), used: .*limited: (\S+)", refusal)):
        return False
    asked, most = (dict(entry.split("=") for entry in amounts.split(",")) for amounts in found.groups())
    return all(parse_quantity(amount) <= parse_quantity(most[name]) for name, amount in asked.items())


def _own(entries: list[Json]) -> Json:
    """The sandbox's own entry, since a cluster may add containers of its own."""
    return next((entry for entry in entries if entry["name"] == manifests.CONTAINER), {})


def _state(pod: Json) -> Json:
    """The state of the sandbox's container, or of the init container until that has made the folders."""
    status = pod.get("status", {})
    for entry in status.get("initContainerStatuses") or ():
        state: Json = entry.get("state", {})
        if entry["name"] == manifests.PREPARER and (
            "waiting" in state or state.get("terminated", {}).get("exitCode")
        ):
            return state
    return dict(_own(status.get("containerStatuses") or []).get("state", {}))


def _time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def _said(entry: Json) -> str:
    return ": ".join(filter(None, (entry.get("reason"), entry.get("message", "").strip())))


def _with_fix(reason: str) -> str:
    return next((f"{reason}; {fix}" for words, fix in _FIXES.items() if words in reason), reason)


def _condition(pod: Json) -> tuple[Status, str, Outlook]:
    status, state = pod.get("status", {}), _state(pod)
    conditions: dict[str, Any] = {entry["type"]: entry for entry in status.get("conditions") or ()}
    disrupted = _said(conditions.get("DisruptionTarget", {}))
    if pod["metadata"].get("deletionTimestamp"):
        return "stopped", disrupted or "its Pod was deleted", "hopeless"
    if status.get("phase") in ("Succeeded", "Failed") or "terminated" in state:
        ended = state.get("terminated", {})
        by_itself = f"its Pod ended with code {ended.get('exitCode')} ({_said(ended)})"
        return "stopped", _said(status) or disrupted or by_itself, "hopeless"
    if "running" in state:
        return "running", "", "fine"
    if pod["spec"].get("schedulingGates") == [{"name": manifests.GATE}]:
        return "stopped", "", "fine"
    if (placed := conditions.get("PodScheduled", {})).get("reason") == "Unschedulable":
        return "starting", _with_fix(_said(placed)), "no room"
    waiting = state.get("waiting", {})
    return (
        "starting",
        _with_fix(_said(waiting)) or "Pending",
        "hopeless" if waiting.get("reason") in _HOPELESS else "fine",
    )
