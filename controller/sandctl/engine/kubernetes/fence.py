"""An instance's deny-all NetworkPolicy.

It is named for the instance, so it also marks the namespace as in use by it.
"""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from zlib import crc32

from sandctl.engine.kubernetes import manifests, pods
from sandctl.engine.kubernetes.client import Client, Json
from sandctl.engine.protocol import INSTANCE, Owner
from sandctl.errors import EngineError, Refused
from sandctl_policy.spec import UNFENCED

_PROVEN_AT = "sandctl.enforced-at"
_PROOF_LASTS = 86400
_REFUSAL_LASTS = 60.0


class Breach(EngineError):
    """The instance's Pods are not, or would not be, fenced in."""


class Fence:
    def __init__(self, client: Client, owner: Owner) -> None:
        self._client = client
        self._owner = owner
        name = manifests.object_name(owner.name)
        # The checksum keeps two names apart if they differ only in characters that a cluster does not allow.
        self._path = f"networkpolicies/sandctl-{name}" + f".{crc32(owner.name.encode()):08x}" * (
            name != owner.name
        )
        self.labels = {INSTANCE: owner.id, manifests.NETWORK: "none"}
        self._spec = {"podSelector": {"matchLabels": self.labels}, "policyTypes": ["Ingress", "Egress"]}
        self._trying = threading.Lock()
        self._refused_until: dict[str, float] = {}

    def put_up(self) -> Json:
        """Makes or mends it. Raises where another instance of this name has the namespace."""
        meta = {"name": self._path.partition("/")[2], "labels": {INSTANCE: self._owner.id}}
        while (found := self._own()) is None:
            # Its policy may have been deleted, but its Pods still tell of it.
            for marks in map(pods.labels_of, self._client.all("pods", manifests.READY)):
                if marks.get(manifests.INSTANCE_NAME) == self._owner.name:
                    self._require_own(marks.get(INSTANCE))
            try:
                return self._client.call("POST", "networkpolicies", {"metadata": meta, "spec": self._spec})
            except Refused as error:
                if error.status != 409:
                    raise
        if found["spec"] != self._spec:
            return self._client.call("PUT", self._path, found | {"spec": self._spec})
        return found

    def _own(self) -> Json | None:
        if found := self._client.find("GET", self._path):
            self._require_own(found["metadata"].get("labels", {}).get(INSTANCE))
        return found

    def _require_own(self, other: str | None) -> None:
        if other != self._owner.id:
            raise Breach(
                f"another instance named {self._owner.name} ({other}) uses the namespace {self._client.namespace}, "
                "from another state folder; use that one, change controller.name, or, if it is gone for good, run "
                f"`sandctl down --instance {other}`"
            )

    def require_in_place(self) -> None:
        if (self._own() or {}).get("spec") != self._spec:
            raise Breach(f"{self._path} was deleted or changed; run `sandctl reconcile`")

    def require_no_hole(self, labelled: Iterable[dict[str, str]]) -> None:
        """Policies add up, so any that allows something to a Pod with such labels makes a hole in this one."""
        phases = [
            labels | {manifests.READY: ready} for labels in labelled for ready in manifests.READINESS.values()
        ]
        for other in self._client.all("networkpolicies") if phases else ():
            spec = other["spec"]
            if (spec.get("ingress") or spec.get("egress")) and any(
                _selects(spec["podSelector"], p) for p in phases
            ):
                raise Breach(
                    f"the NetworkPolicy {other['metadata']['name']} gives a network to sandboxes that must have none; "
                    f"make it pass over Pods labelled {manifests.NETWORK}, or set {UNFENCED}: true"
                )

    def require_enforced(self, found: Json, nodes: str, is_enforced: Callable[[Json], bool]) -> None:
        """Raises unless a trial has shown that the policy is enforced.

        `found` is what `put_up` returned. Nodes may differ, so a proof holds only for its choice of `nodes`.
        """
        note = f"{_PROVEN_AT}.{nodes}" if nodes else _PROVEN_AT
        if _is_proven(found, note):
            return
        with self._trying:  # one trial serves all that wait for it
            if _is_proven(found := self.put_up(), note):
                return
            if time.monotonic() > self._refused_until.get(note, 0):
                if is_enforced(found):
                    proof = {"annotations": {note: str(int(time.time()))}}
                    self._client.call("PATCH", self._path, {"metadata": proof})
                    return
                self._refused_until[note] = time.monotonic() + _REFUSAL_LASTS
        raise Breach(
            "this cluster accepts a NetworkPolicy and does not enforce it, so `network: none` would not hold; "
            f"install a network plugin that does, or set {UNFENCED}: true"
        )


def _is_proven(policy: Json, note: str) -> bool:
    with suppress(KeyError, ValueError):
        return 0 <= time.time() - int(policy["metadata"]["annotations"][note]) < _PROOF_LASTS
    return False


def _selects(selector: Json, labels: dict[str, str]) -> bool:
    def holds(rule: Json) -> bool:
        value = labels.get(rule["key"])
        found = value in rule["values"] if rule["operator"] in ("In", "NotIn") else value is not None
        return found == (rule["operator"] in ("In", "Exists"))

    exact: dict[str, str] = selector.get("matchLabels", {})
    return exact.items() <= labels.items() and all(map(holds, selector.get("matchExpressions", ())))
