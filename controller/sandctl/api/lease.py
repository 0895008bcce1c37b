"""The way to the container that serves a sandbox, and one call's hold on it."""

import asyncio
from collections.abc import AsyncIterable
from dataclasses import dataclass, replace
from types import TracebackType
from typing import TYPE_CHECKING, Self

from sandctl.api.users import must_switch
from sandctl.channel.transport import Command, Transport
from sandctl.errors import EngineError, OutcomeUnknown
from sandctl.gateway.loopback import Loopback
from sandctl.ids import ContainerId
from sandctl.planning import labels
from sandctl.reconcile.wishes import Serving
from sandctl.store.locks import Lock
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import ContainerSpec
from sandctl_policy.targets import Target

if TYPE_CHECKING:
    from sandctl.api.quota import Quota
    from sandctl.api.routing import Router


@dataclass
class Route:
    key: SandboxKey
    serving: Serving
    target: Target
    transport: Transport
    found_at: float
    used_at: float
    loopback: Loopback
    is_final: bool
    """False if a rollout is under way, or a preparation failed, as on a full disk. It is then soon found anew."""
    stamp: tuple[int, int] | None = None

    @property
    def container_id(self) -> ContainerId:
        return self.serving.container.id


class Lease:
    """While a lease is held, its container is not stopped or removed, unless a deadline forces that."""

    def __init__(self, router: "Router", route: Route, lock: Lock) -> None:
        self.route = route
        self.transport = route.transport
        self.lock = lock
        self._router = router
        self._released = False
        self.user: str | None = None
        self._opened: list[Transport] = []

    @property
    def spec(self) -> ContainerSpec:
        """The container's spec, with this call's user in it."""
        return replace(self.route.target.spec, user=self.user) if self.user else self.route.target.spec

    async def become(self, user: str) -> None:
        """Switches `transport` to one that runs as `user`. Call it before the lease is used."""
        own = labels.fields_of(self.route.serving.container.labels).get("docker.user", "")
        if not must_switch(self.route.target, own, user):
            return
        self.user, connections = user, self._router.context.connections
        self.transport = await connections.as_user(self.route.container_id, user)
        if not connections.is_kept(self.route.container_id, self.transport):
            self._opened.append(self.transport)

    async def for_terminal(self) -> Transport:
        connections = self._router.context.connections
        if self.user is None:
            return await connections.plain(self.route.container_id)
        self._opened.append(await connections.as_user(self.route.container_id, self.user, plain=True))
        return self._opened[-1]

    async def listen(self) -> None:
        """Starts the listeners on the sandbox's loopback, for work that would not start them itself."""
        if listeners := self.route.loopback.listeners:
            await (await self.route.transport.run(Command(["true"], "/", listeners=listeners))).read()

    async def quota(self, path: str | None = None) -> "Quota | None":
        """None where the sandbox has no `disk`, or `path` does not count towards it."""
        if not self.route.target.spec.disk:
            return None
        from sandctl.api.quota import Quota

        quota = Quota(self._router, self)
        return await quota.begin() if path is None or quota.covers(path) else None

    async def write_file(self, path: str, chunks: AsyncIterable[bytes], mode: int | None) -> None:
        quota = await self.quota(path)
        await self.transport.write_file(path, quota.metered(path, chunks) if quota else chunks, mode)

    def explain(self, error: BaseException | None) -> None:
        """If `error` means that the work was cut off, raises an error that says why."""
        key, is_closing = self.route.key, self._router.context.closing.is_set()
        was_stopped = isinstance(error, asyncio.CancelledError) and is_closing
        if (was_stopped or isinstance(error, OutcomeUnknown | EngineError)) and (
            cause := self._router.cut_off(key, self.route.container_id)
        ):
            raise cause from None
        if isinstance(error, OutcomeUnknown):
            raise type(error)(
                f"{error.reason}, so the outcome of the work in {key} is unknown; it was not run again"
            ) from None

    async def release(self) -> None:
        if not self._released:
            self._released = True
            try:
                for transport in self._opened:
                    transport.close()
                self._router.finished(self)
            finally:
                self.lock.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.release()
        self.explain(error)
