"""An instance's deny-all NetworkPolicy. Being named for the instance, it is also its claim on the namespace."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandctl.engine.kubernetes import manifests
from sandctl.engine.kubernetes.client import Client, Json
from sandctl.engine.protocol import INSTANCE, Owner
from sandctl.errors import EngineError, Refused
from sandctl_policy.spec import UNFENCED

_PROVEN_AT = "sandctl.enforced-at"
_PROOF_LASTS = 86400
_REFUSAL_LASTS = 60.0


class Fence:
    def __init__(self, client: Client, owner: Owner) -> None:
        self._client = client
        self._owner = owner
        self._path = f"networkpolicies/sandctl-{manifests.object_name(owner.name)}"
        self.labels = {INSTANCE: owner.id, manifests.NETWORK: "none"}
        self._spec = {"podSelector": {"matchLabels": self.labels}, "policyTypes": ["Ingress", "Egress"]}
        self._trying = threading.Lock()
        self._refused_until = 0.0

    def put_up(self) -> Json:
        """Makes or mends it. Raises where another instance of this name has the namespace."""
        meta = {"name": self._path.partition("/")[2], "labels": {INSTANCE: self._owner.id}}
        while (found := self._client.find("GET", self._path)) is None:
            try:
                return self._client.call("POST", "networkpolicies", {"metadata": meta, "spec": self._spec})
            except Refused as error:
                if error.status != 409:
                    raise
        if (other := found["metadata"].get("labels", {}).get(INSTANCE)) != self._owner.id:
            raise EngineError(
                f"another instance named {self._owner.name} ({other}) uses the namespace {self._client.namespace}, "
                "from another state folder; use that one, change controller.name, or, if it is gone for good, run "
                f"`sandctl down --instance {other}`"
            )
        if found["spec"] != self._spec:
            return self._client.call("PUT", self._path, found | {"spec": self._spec})
        return found

    def require_tight(self, found: Json, labels: dict[str, str], is_enforced: Callable[[], bool]) -> None:
        """Raises unless a Pod with `labels` would have no network. `found` is what `put_up` gave."""
        # Policies add up, so any that allows something makes a hole in this one.
        for other in self._client.all("networkpolicies"):
            spec = other["spec"]
            if (spec.get("ingress") or spec.get("egress")) and _selects(spec["podSelector"], labels):
                raise EngineError(
                    f"the NetworkPolicy {other['metadata']['name']} gives a network to sandboxes that must have none; "
                    f"make it pass over Pods labelled {manifests.NETWORK}, or set {UNFENCED}: true"
                )
        if _is_proven(found):
            return
        with self._trying:  # one trial serves all that wait for it
            if _is_proven(self.put_up()):
                return
            if time.monotonic() > self._refused_until:
                if is_enforced():
                    proof = {"annotations": {_PROVEN_AT: str(int(time.time()))}}
                    self._client.call("PATCH", self._path, {"metadata": proof})
                    return
                self._refused_until = time.monotonic() + _REFUSAL_LASTS
        raise EngineError(
            "this cluster accepts a NetworkPolicy and does not enforce it, so `network: none` would not hold; "
            f"install a network plugin that does, or set {UNFENCED}: true"
        )


def _is_proven(policy: Json) -> bool:
    with suppress(KeyError, ValueError):
        return 0 <= time.time() - int(policy["metadata"]["annotations"][_PROVEN_AT]) < _PROOF_LASTS
    return False


def _selects(selector: Json, labels: dict[str, str]) -> bool:
    def holds(rule: Json) -> bool:
        value = labels.get(rule["key"])
        found = value in rule["values"] if rule["operator"] in ("In", "NotIn") else value is not None
        return found == (rule["operator"] in ("In", "Exists"))

    exact: dict[str, str] = selector.get("matchLabels", {})
    return exact.items() <= labels.items() and all(map(holds, selector.get("matchExpressions", ())))
