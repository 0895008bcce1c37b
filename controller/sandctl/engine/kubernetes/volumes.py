"""A sandbox's private storage, as a PersistentVolumeClaim."""

from sandctl.engine.kubernetes import manifests
from sandctl.engine.kubernetes.client import Client, Json
from sandctl.engine.protocol import INSTANCE, Request
from sandctl.errors import EngineError
from sandctl_policy.sections import ControllerSettings

_KIND = "persistentvolumeclaims"
_LABELS = (INSTANCE, manifests.INSTANCE_NAME, "sandctl.slot", "sandctl.key")
_USER, _ASKED = "sandctl.user", "sandctl.asked"


class Claims:
    def __init__(self, client: Client) -> None:
        self._client = client

    def named(self, name: str) -> Json | None:
        return self._client.find("GET", f"{_KIND}/{name}")

    def exists(self, volume: str) -> bool:
        return self.named(f"sandctl-{volume}") is not None

    def provide(self, volume: str, request: Request, settings: ControllerSettings) -> Json:
        """Finds or makes the claim. One that already has a volume keeps its size and class."""
        name, size, kind = (
            f"sandctl-{volume}",
            request.spec.disk or settings["kubernetes.storage"],
            settings["kubernetes.storageClass"],
        )
        notes = {_USER: (request.spec.user or "").partition(":")[0], _ASKED: f"{size} {kind or ''}".strip()}
        if found := self.named(name):
            had = found["metadata"].get("annotations", {})
            if found["metadata"].get("deletionTimestamp"):
                raise EngineError(
                    f"its volume {name} is being deleted; copy out what you need with `sandctl cp`, then run `sandctl rm`"
                )
            if found["spec"].get("volumeName"):
                if had.get(_USER, notes[_USER]) != notes[_USER]:
                    raise EngineError(
                        f"the files in {name} belong to user {had[_USER]}, and no Pod may hand them over; "
                        "put docker.user back, or delete them with `sandctl rm --purge`"
                    )
                return found
            if notes.items() <= had.items():
                return found
            self.remove(volume)  # it never had a volume, so it holds nothing
        labels = {label: request.labels[label] for label in _LABELS if label in request.labels}
        return self._client.call("POST", _KIND, manifests.volume_claim(name, labels, notes, size, kind))

    def remove(self, volume: str) -> None:
        self._client.remove(f"{_KIND}/sandctl-{volume}", "delete the Pod that still mounts it")
