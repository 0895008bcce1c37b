"""A sandbox's private storage, as a named volume for each folder. Docker before 26 can't mount part of one."""

from sandctl.engine.docker.client import Client
from sandctl.engine.protocol import INSTANCE, Request
from sandctl.errors import Refused

_FOLDERS = ("home", "workspace")
_LABELS = (INSTANCE, "sandctl.name", "sandctl.slot")


def volume_name(volume: str, folder: str) -> str:
    return f"sandctl-{volume}-{folder}"


class NamedVolumes:
    def __init__(self, client: Client) -> None:
        self._client = client

    def exists(self, volume: str) -> bool:
        return any(self._ask("GET", volume_name(volume, folder)) for folder in _FOLDERS)

    def provide(self, request: Request) -> None:
        labels = {label: request.labels[label] for label in _LABELS if label in request.labels}
        for mount in request.mounts:
            is_own = request.volume and mount.in_volume
            if is_own and not self._ask("GET", name := volume_name(request.volume or "", mount.source)):
                self._client.call("POST", "/volumes/create", {"Name": name, "Labels": labels})

    def remove(self, volume: str) -> None:
        for folder in _FOLDERS:
            self._ask("DELETE", volume_name(volume, folder))

    def _ask(self, method: str, name: str) -> bool:
        """Sends the request, and returns whether the volume existed."""
        path = f"/volumes/{name}"
        try:
            self._client.get(path) if method == "GET" else self._client.call(method, path)
        except Refused as error:
            if error.status != 404:
                raise
            return False
        return True
