"""A container request as a Pod that passes Pod Security `restricted`, with its Secret and its volume."""

import json
import re
from base64 import b64encode
from collections.abc import Mapping
from secrets import token_hex

from sandctl.engine.kubernetes.client import Json
from sandctl.engine.protocol import Phase
from sandctl_policy.placement import Toleration, platform_labels
from sandctl_policy.spec import HOME, OWN_IMAGE, SOCKETS, ContainerSpec, Limits, Mount, digest

CONTAINER, PREPARER, GATE = "sandbox", "folders", "sandctl.start"
NAME, READY, NETWORK = "sandctl.container", "sandctl.ready", "sandctl.network"
INSTANCE_NAME = "sandctl.name"
# This annotation records the choice of nodes as it was asked for, since a cluster adds tolerations of its own.
NODES = "sandctl/nodes"
NOTES = {
    "kubectl.kubernetes.io/default-container": CONTAINER,
    # Or an autoscaler would take its small requests for idleness, and end its work to save a node.
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
READINESS: dict[Phase, str] = {"pending": "false", "current": "true", "old": "draining"}
# The kubelet sets these even with service links off. They can only be blanked.
SERVICE_VARIABLES = [
    f"KUBERNETES_{name}"
    for name in (
        *("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTPS", "PORT"),
        *(f"PORT_443_TCP{part}" for part in ("", "_PROTO", "_PORT", "_ADDR")),
    )
]
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
_STOP_SECONDS = 5
# Requests are based on these when a limit is lifted, since a Pod that requests nothing is the first to be evicted.
_NOMINAL_MEMORY, _NOMINAL_CPUS = 2**31, 1
SMALL = {side: {"memory": "128Mi", "cpu": "200m"} for side in ("limits", "requests")}


def object_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def pod_name(text: str) -> str:
    """Amazon's network plugin gives one set of rules to all Pods whose names agree up to the last dash.

    So the random part comes before that dash, and no number comes after it.
    """
    return f"{object_name(text)}-{token_hex(4)}-pod"


def is_pod_name(name: str, text: str) -> bool:
    """The name of a Pod that an earlier release made ends with the random part."""
    return re.fullmatch(f"{object_name(text)}-[0-9a-f]{{8}}(-pod)?", name) is not None


def selectable(labels: Mapping[str, str | None]) -> dict[str, str]:
    """The labels whose values a cluster accepts. The full set is kept as annotations."""
    return {name: value for name, value in labels.items() if value and _LABEL_VALUE.fullmatch(value)}


def selector(labels: Mapping[str, str | None]) -> str:
    return ",".join(f"{name}={value}" for name, value in selectable(labels).items())


def owned_by(*owners: Json) -> list[Json]:
    """The cluster deletes what has these references once all of the owners are gone."""
    return [
        {part: owner[part] for part in ("apiVersion", "kind")}
        | {part: owner["metadata"][part] for part in ("name", "uid")}
        for owner in owners
    ]


def _resources(limits: Limits, reserve: float) -> Json:
    most = {"memory": str(limits.memory)} if limits.memory else {}
    most |= {"cpu": f"{round(limits.cpus * 1000)}m"} if limits.cpus else {}
    requests = {
        "memory": str(round((limits.memory or _NOMINAL_MEMORY) * reserve)),
        "cpu": f"{round((limits.cpus or _NOMINAL_CPUS) * 1000 * reserve)}m",
    }
    return {"limits": most, "requests": requests}


def _toleration(given: Toleration) -> Json:
    return {
        "key": given.key,
        **({"operator": "Exists"} if given.value is None else {"operator": "Equal", "value": given.value}),
        "effect": given.effect,
        "tolerationSeconds": given.seconds,
    }


def choice_of_nodes(pod: Json) -> str:
    """A digest of the parts of a specification that choose its nodes. Empty where none is set."""
    parts = {name: pod[name] for name in ("nodeSelector", "tolerations", "runtimeClassName") if pod[name]}
    return digest("", json.dumps(parts, sort_keys=True)).lstrip("#") if parts else ""


def bare_pod(spec: ContainerSpec, reserve: float) -> Json:
    """The hardened specification, with none of the user's files or variables in it."""
    user, _, group = (spec.user or "").partition(":")
    container = {
        "name": CONTAINER,
        "image": spec.image,
        **({"imagePullPolicy": "Never"} if OWN_IMAGE.fullmatch(spec.image) else {}),
        "command": spec.command,
        "resources": _resources(spec.limits, reserve),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": spec.read_only_root,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "containers": [container],
        # A restart would skip setupCommand, so a Pod that ends is replaced instead.
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # It makes the Pod's own first process the init, which reaps orphans.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": _STOP_SECONDS,
        "runtimeClassName": spec.runtime,
        "nodeSelector": dict(spec.placement.labels) | platform_labels(spec.platform),
        "tolerations": list(map(_toleration, spec.placement.tolerations)),
        "imagePullSecrets": [{"name": name} for name in spec.placement.pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": int(user),
            "runAsGroup": int(group or user),
            "fsGroup": int(group or user),
            # Otherwise each successor would change the mode of every file.
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
            "appArmorProfile": spec.apparmor and {"type": "Localhost", "localhostProfile": spec.apparmor},
        },
    }


def sandbox_pod(
    name: str, spec: ContainerSpec, mounts: list[Mount], claim: str | None, node: str | None, reserve: float
) -> Json:
    """The Pod has a scheduling gate, so that it waits for `start`. Its variables are in a Secret of the same name."""
    pod = bare_pod(spec, reserve)
    volumes: list[Json] = (
        [{"name": "storage", "persistentVolumeClaim": {"claimName": claim}}] if claim else []
    )
    mounted = [{"name": "storage", "mountPath": mount.target, "subPath": mount.source} for mount in mounts]
    for number, entry in enumerate((*spec.tmpfs, f"{SOCKETS}:size={2**20}")):
        path, size = entry.partition(":")[0], re.search(r"[:,]size=(\d+)", entry)
        if all(path != mount.target for mount in mounts):
            memory = {"medium": "Memory", "sizeLimit": size and size[1]}
            volumes.append({"name": f"tmpfs-{number}", "emptyDir": memory})
            mounted.append({"name": f"tmpfs-{number}", "mountPath": path})
    built_in = dict.fromkeys(SERVICE_VARIABLES, "") | {"HOME": HOME}
    env: list[Json] = [
        {"name": key, "value": value} for key, value in built_in.items() if key not in spec.env
    ]
    env += [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": str(number)}}}
        for number, key in enumerate(spec.env)
    ]
    if claim and not node:
        # Make the folders first. The kubelet would make them as root, and tar, cp and git expect their user to own
        # them.
        command = [
            "/bin/sh",
            "-c",
            'cd /storage && mkdir -p -- "$@"',
            "sh",
            *(mount.source for mount in mounts),
        ]
        whole = [{"name": "storage", "mountPath": "/storage"}]
        pod["initContainers"] = [
            pod["containers"][0] | {"name": PREPARER, "command": command, "volumeMounts": whole}
        ]
    pod["containers"][0] |= {"workingDir": spec.workdir, "env": env, "volumeMounts": mounted}
    hosts = (entry.split(":", 1) for entry in spec.extra_hosts)
    pod |= {
        "schedulingGates": [{"name": GATE}],
        "volumes": volumes,
        "hostAliases": [{"hostnames": [host], "ip": address} for host, address in hosts],
    }
    # With no network, a lookup that is dropped on its way out would hang, where one to loopback fails.
    if servers := list(spec.dns) or (["127.0.0.1"] if spec.network == "none" else []):
        pod |= {"dnsPolicy": "None", "dnsConfig": {"nameservers": servers}}
    if node:
        there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [there]}}
        pod["affinity"] = {"nodeAffinity": required}
    return pod


def secret(pod: Json, env: Mapping[str, str]) -> Json:
    """Its keys are numbers, since not every variable's name is a valid one."""
    values = (b64encode(value.encode(errors="replace")).decode() for value in env.values())
    return {
        "metadata": {"name": pod["metadata"]["name"], "ownerReferences": owned_by(pod)},
        "immutable": True,
        "data": {str(number): value for number, value in enumerate(values)},
    }


def volume_claim(
    name: str, labels: dict[str, str], notes: dict[str, str], size: int, storage_class: str | None
) -> Json:
    return {
        "metadata": {"name": name, "labels": selectable(labels), "annotations": labels | notes},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": storage_class,
            "resources": {"requests": {"storage": str(size)}},
        },
    }
