"""Which sandboxes' sockets this process serves: as the watcher all of them, or else those that it needs."""

import os
import socket
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandctl.gateway.credentials.vault import Vault
from sandctl.gateway.folder import MCP_SOCKET
from sandctl.reporting import Reporter
from sandctl.store import sockets
from sandctl.store.state import State
from sandctl_policy.identity import SandboxKey

if TYPE_CHECKING:
    from sandctl.gateway.server import Server
    from sandctl.gateway.tools.python_tools import PythonTool


@dataclass
class Registered:
    """What this process offers beside the policy's own tools. `version` rises with each Python tool."""

    tools: "dict[str, PythonTool]"
    version: int = 0
    open_browser: Callable[[SandboxKey], socket.socket] | None = None


def answers(folder: str) -> bool:
    try:
        sockets.connect(os.path.join(folder, MCP_SOCKET), 0).close()
    except BlockingIOError:
        pass  # its queue is full, so someone listens
    except OSError:
        return False
    return True


class Sockets:
    def __init__(self, state: State, reporter: Reporter, now: Callable[[], float]) -> None:
        self.registered = Registered({})
        self.vault = Vault(state)
        self.watching = False
        self._state = state
        self._reporter = reporter
        self._now = now
        self._lock = threading.RLock()
        self._server: Server | None = None
        self._served: dict[str, SandboxKey] = {}
        self._held: set[str] = set()
        self._watch: Callable[[str, bool], None] | None = None
        self._closed = False

    @property
    def server(self) -> "Server":
        with self._lock:
            if self._server is None:
                from sandctl.gateway.server import Server

                self._server = Server(self._state, self._reporter, self.registered, self._now, self.vault)
            return self._server

    def _is_ours(self, folder: str) -> bool:
        return self._server is not None and self._server.serves(folder)

    def served(self, folder: str) -> bool | None:
        """Whether the folder's sockets are served. None means that they are not, but that no watcher runs to do so."""
        if self.watching:
            return self._is_ours(folder)
        return answers(folder) or (False if self._state.locks.watcher().held_exclusively() else None)

    def key_at(self, folder: str) -> SandboxKey | None:
        return self._served.get(folder)

    def serve(self, key: SandboxKey, folder: str, *, needed: bool = False) -> None:
        """Serves the folder if this process is the watcher, or if that is `needed` and nobody else serves it."""
        if self.watching or (needed and not answers(folder)):
            self._take(key, folder)

    def _take(self, key: SandboxKey, folder: str) -> None:
        with self._lock:
            if not (self._closed or self._is_ours(folder)):
                self._served[folder] = key
                if self._watch:
                    self._watch(folder, True)
                self.server.serve(folder)

    def hold(self, key: SandboxKey, folder: str) -> None:
        """Serves the folder of a sandbox that this process is using, when no watcher runs.

        On the first call, a process with tools of its own takes the socket over.
        """
        is_first = folder not in self._held
        self._held.add(folder)
        if not self._is_ours(folder) and ((is_first and self.registered.tools) or not answers(folder)):
            self._take(key, folder)

    def let_go(self, folder: str) -> None:
        with self._lock:
            self._held.discard(folder)
            if not self.watching:
                self._withdraw([folder])

    def keep(self, key: SandboxKey, folders: Collection[str]) -> None:
        """Stops serving the sandbox's other folders, after its sync.

        `folders` are those of its containers that are up.
        """
        with self._lock:
            kept = folders if self.watching else self._held.intersection(folders)
            self._withdraw(
                [folder for folder, owner in self._served.items() if owner == key and folder not in kept]
            )

    def hand_over(self, spare: SandboxKey, key: SandboxKey) -> None:
        with self._lock:
            self._served |= {folder: key for folder, owner in self._served.items() if owner == spare}

    def start_watching(self, watch: Callable[[str, bool], None] | None) -> None:
        """`watch` is told of each folder as it comes to be served, and as it ceases to be."""
        with self._lock:
            self.watching, self._watch = True, watch
            if watch:
                for folder in self._served:
                    watch(folder, True)

    def stop_watching(self) -> None:
        with self._lock:
            self.watching, self._watch = False, None
            self._withdraw(list(self._served))

    def _withdraw(self, folders: list[str]) -> None:
        for folder in folders:
            if self._watch:
                self._watch(folder, False)
            if self._served.pop(folder, None) and self._server:
                self._server.withdraw(folder)

    def follow(self) -> None:
        """Has open connections follow a change of the policy, or of this process's tools."""
        if self._server is not None:
            self._server.tidy()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            server, self._server = self._server, None
        if server is not None:
            server.close()
