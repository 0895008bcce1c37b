"""A watch on the namespace's sandboxes, which resumes where it left off."""

import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sandctl.engine.kubernetes import manifests, pods
from sandctl.engine.kubernetes.client import TIMEOUT, Client
from sandctl.engine.protocol import Event
from sandctl.errors import EngineError

_WATCH_SECONDS = 300
_PAUSE = 0.1


class PodEvents:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._closed = threading.Event()
        listed = client.call("GET", "pods", labelSelector=manifests.READY, limit=1)
        self._version: str = listed["metadata"]["resourceVersion"]
        self._response = self._watch()

    def _watch(self) -> Any:
        return self._client.open(
            "GET",
            "pods",
            wait=_WATCH_SECONDS + TIMEOUT,
            watch="true",
            labelSelector=manifests.READY,
            resourceVersion=self._version,
            allowWatchBookmarks="true",
            timeoutSeconds=_WATCH_SECONDS,
        )

    def __iter__(self) -> Iterator[Event]:
        """Ends if the cluster has forgotten the watch's position (410), which makes the watcher list again."""
        with suppress(EngineError):
            while not self._closed.is_set():
                for change in self._changes():
                    if change["type"] == "ERROR":
                        return
                    meta = change["object"]["metadata"]
                    self._version = meta["resourceVersion"]
                    if change["type"] != "BOOKMARK":
                        yield Event(meta["name"], pods.labels_of(change["object"]))
                if not self._closed.wait(_PAUSE):
                    self._response = self._watch()

    def _changes(self) -> Iterator[dict[str, Any]]:
        try:
            with suppress(EngineError, ValueError), self._client.translated():
                yield from map(json.loads, self._response)
        finally:
            self._response.close()

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError, ValueError, RuntimeError):  # it has ended already
            self._response.shutdown()
