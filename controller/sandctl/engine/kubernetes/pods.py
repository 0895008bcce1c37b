"""What a Pod's status means."""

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


def labels_of(pod: Json) -> dict[str, str]:
    annotations = pod["metadata"].get("annotations") or {}
    return {name: value for name, value in annotations.items() if name.startswith("sandctl.")}


def container_of(pod: Json) -> Container | None:
    """None for one that is not a sandbox, such as a copy made for debugging."""
    meta, labels = pod["metadata"], labels_of(pod)
    name, ready = labels.get(manifests.NAME, ""), (meta.get("labels") or {}).get(manifests.READY, "")
    if ready not in _PHASES or meta["name"].rpartition("-")[0] != manifests.object_name(name):
        return None
    phase: Phase = "old" if meta.get("deletionTimestamp") else _PHASES[ready]
    status, reason, _ = _condition(pod)
    # As it was asked for, since a cluster's admission may rewrite the name for a mirror.
    image = labels.get("sandctl.image") or _own(pod["spec"]["containers"])["image"]
    return Container(
        meta["name"], name, phase, status, image, _time(meta["creationTimestamp"]), labels, reason
    )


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


def _own(entries: list[Json]) -> Json:
    """A cluster may add containers of its own."""
    return next((entry for entry in entries if entry["name"] == manifests.CONTAINER), {})


def _state(pod: Json) -> Json:
    state: Json = _own(pod.get("status", {}).get("containerStatuses") or []).get("state", {})
    return state


def _time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def _said(entry: Json) -> str:
    return ": ".join(filter(None, (entry.get("reason"), entry.get("message", "").strip())))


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
        return "starting", _said(placed), "no room"
    waiting = state.get("waiting", {})
    return (
        "starting",
        _said(waiting) or "Pending",
        "hopeless" if waiting.get("reason") in _HOPELESS else "fine",
    )
