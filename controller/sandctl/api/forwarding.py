"""A sandbox's port, on the host's 127.0.0.1."""

import asyncio
import socket
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from sandctl.api.calling import AsyncClosing, BlockingClosing
from sandctl.api.lease import Lease, Route
from sandctl.api.routing import Router
from sandctl.channel.joining import join
from sandctl.channel.transport import Running
from sandctl.errors import InvalidArgument, PortUnavailable, describe
from sandctl.forking import keep_from_children
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

_LOOK_EVERY = 0.25
_RETRY = 0.1


def _checked(port: int, least: int) -> int:
    if not isinstance(port, int) or not least <= port <= 65535:
        raise InvalidArgument(f"a port is a number from {least} to 65535")
    return port


async def dial(
    router: Router, key: SandboxKey, port: int, patience: float = 0, earlier: Route | None = None
) -> tuple[Lease, Running]:
    """A server that was started before a rollout is still in the predecessor, so `earlier` is tried too."""
    give_up_at = time.monotonic() + patience
    while True:
        lease = await router.lease(key)
        try:
            far = await lease.transport.connect(port)
            if far is None and earlier and earlier.container_id != lease.route.container_id:
                retirement = router.state.records.retirement(earlier.container_id)
                if earlier.transport.alive and retirement and not retirement.revoked:
                    far = await earlier.transport.connect(port)
        except BaseException:
            async with lease:
                raise
        if far is not None:
            return lease, far
        await lease.release()
        if time.monotonic() >= give_up_at:
            raise PortUnavailable(f"nothing listens on port {port} in {key}")
        await asyncio.sleep(_RETRY)


async def carry(near: socket.socket, lease: Lease, far: Running) -> None:
    try:
        await join(near, far)
    finally:
        await lease.release()


class AsyncForward(AsyncClosing):
    """While it is open, `host`:`port` leads to the sandbox's port, and the sandbox counts as busy."""

    host = "127.0.0.1"
    _first: Route

    def __init__(
        self, router: Router, key: SandboxKey, port: int, local_port: int, patience: float = 0
    ) -> None:
        self.sandbox_port = _checked(port, 1)
        try:
            self._listener = socket.create_server((self.host, _checked(local_port, 0)))
        except OSError as error:
            raise PortUnavailable(
                f"can't listen on {self.host}:{local_port} ({describe(error)}); choose another, or 0 for any"
            ) from None
        keep_from_children(self._listener)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"http://{self.host}:{self.port}"
        self._core = router.core
        self._router = router
        self._key = key
        self._patience = patience
        self._lease: Lease | None = None
        self._moving = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def _open(self) -> None:
        self._lease = await self._router.lease(self._key)
        self._first = self._lease.route
        self._begin(self._accept())
        self._begin(self._follow())

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _accept(self) -> None:
        loop, is_failing = asyncio.get_running_loop(), False
        with self._listener:
            while True:
                try:
                    near = (await loop.sock_accept(self._listener))[0]
                except OSError as error:  # such as for a lack of descriptors, of which macOS gives few
                    if not is_failing:
                        self._warn(error)
                    is_failing = True
                    await asyncio.sleep(_RETRY)
                else:
                    is_failing = False
                    self._begin(self._serve(near))

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            await self._keep_lease(used=False)

    async def _keep_lease(self, *, used: bool) -> None:
        """Moves the lease to a container's successor, so that the forward holds up no rollout.

        A sandbox that was stopped by hand is started again only when a connection has `used` the port.
        """
        async with self._moving:
            with suppress(SandctlError, OSError):
                if lease := self._lease:
                    retired, held = self._router.state.records.standing(
                        self._key.owner, lease.route.container_id
                    )
                    if lease.transport.alive and not retired:
                        return
                    self._lease, used = None, used or not held
                    await lease.release()
                if used:
                    await self._want_owner()
                    self._lease = await self._router.lease(self._key)

    async def _want_owner(self) -> None:
        """A browser runs only while its sandbox is wanted."""
        if self._key.is_browser:
            await self._router.note_use(self._key.owner)

    async def _serve(self, near: socket.socket) -> None:
        with near:
            with suppress(OSError):  # macOS refuses this once the peer has gone
                near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._begin(self._keep_lease(used=True))
            try:
                await self._want_owner()
                await carry(
                    near, *await dial(self._router, self._key, self.sandbox_port, self._patience, self._first)
                )
            except (SandctlError, OSError) as error:
                self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._router.context.closing.is_set():
            self._router.context.reporter.warning("a forwarded connection failed", error=describe(error))

    async def _close(self) -> None:
        """Stops listening, and ends the connections that are open."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        self._listener.close()
        if self._lease:
            await self._lease.release()

    def __repr__(self) -> str:
        return f"AsyncForward({self.host}:{self.port} -> {self._key}:{self.sandbox_port})"


class Forward(BlockingClosing[AsyncForward]):
    """While it is open, `host`:`port` leads to the sandbox's port, and the sandbox counts as busy."""

    host = AsyncForward.host

    def __init__(self, forward: AsyncForward) -> None:
        self._stand_for(forward)
        self.port, self.url, self.sandbox_port = forward.port, forward.url, forward.sandbox_port

    def __repr__(self) -> str:
        return repr(self._handle).removeprefix("Async")
