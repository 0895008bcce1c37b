"""Where a host socket can't be mounted, the sandbox's folder is filled over the channel, and its sockets tunnelled.

A tunnel only leads to the host's socket, whoever serves that. So every process that uses a sandbox offers
one, and the program in the sandbox lets one of them listen at a time.
"""

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from sandctl.channel.connections import Connections
from sandctl.channel.joining import join
from sandctl.channel.transport import Running, Transport, whole
from sandctl.core import Core
from sandctl.engine.protocol import Container
from sandctl.errors import FileMissing
from sandctl.gateway import folder as contents
from sandctl.planning import labels
from sandctl.store import sockets
from sandctl.waiting import Shared
from sandctl_policy.errors import SandctlError
from sandctl_policy.spec import SOCKETS

# Each costs a descriptor, and a sandbox decides how many it opens.
_MOST_AT_ONCE = 300
_RETRY = 0.5
Waiting = Callable[[], Awaitable[Running | None]]


class Tunnels:
    def __init__(self, core: Core, connections: Connections, is_watcher: Callable[[], bool]) -> None:
        self._core = core
        self._is_watcher = is_watcher
        self._connections = connections
        self._opening: Shared[None] = Shared()
        self._opened: weakref.WeakSet[Transport] = weakref.WeakSet()

    def open(self, container: Container) -> None:
        """Does the same as `offer`, from any thread but the loop's."""
        if labels.is_tunnelled(container.labels):
            self._core.run(self.offer(container))

    def open_ahead(self, container: Container) -> None:
        """Starts `offer` from any thread, and does not wait for it. If it fails, the next use tries again."""
        if labels.is_tunnelled(container.labels):
            self._core.start(self.offer(container))

    async def offer(self, container: Container) -> None:
        """Opens a running container's tunnels. It does nothing if the folder is mounted, or the image has no Python."""
        folder = labels.socket_folder(container.labels)
        if not labels.is_tunnelled(container.labels) or folder is None:
            return
        if (transport := await self._connections.to(container.id)) not in self._opened:
            user = labels.fields_of(container.labels).get("docker.user")
            await self._opening.result(transport, partial(self._open, transport, folder, user))

    async def _open(self, transport: Transport, folder: str, user: str | None) -> None:
        await _fill(transport, user)
        room = asyncio.Semaphore(_MOST_AT_ONCE)
        for name in contents.SOCKET_NAMES:
            if waiting := self._accept(transport, name):
                self._core.start(self._carry_on(transport, waiting, os.path.join(folder, name), room))
        self._opened.add(transport)

    def _accept(self, transport: Transport, name: str) -> Waiting | None:
        return transport.accept(f"{SOCKETS}/{name}", lead=self._is_watcher())

    async def _carry_on(
        self, transport: Transport, waiting: Waiting | None, path: str, room: asyncio.Semaphore
    ) -> None:
        with suppress(SandctlError):
            while waiting and transport.alive:
                if far := await waiting():
                    await room.acquire()
                    self._core.start(_carry(far, path, room))
                else:  # listening failed in the sandbox, and may work again
                    await asyncio.sleep(_RETRY)
                waiting = self._accept(transport, os.path.basename(path))


async def _fill(transport: Transport, user: str | None) -> None:
    files = contents.names_for(user) | contents.contents()
    try:
        async for _ in transport.describe(f"{SOCKETS}/{list(files)[-1]}", contents=False):
            pass
    except FileMissing:
        for name, content in files.items():
            await transport.write_file(f"{SOCKETS}/{name}", whole(content), contents.mode_of(name))


async def _carry(far: Running, path: str, room: asyncio.Semaphore) -> None:
    try:
        near = sockets.connect(path, 0)  # a Unix socket connects at once, or not at all
    except OSError:
        await far.cancel(abandon=True)
    else:
        await join(near, far)
    finally:
        room.release()
