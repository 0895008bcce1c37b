"""From a sandbox's key to a lease on the container that serves it now.

A route is found once, and checked for each call without asking the engine: the policy's revision,
the container's retirement and the stream's pulse are all local.
"""

import asyncio
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from sandctl.api.lease import Lease, Route
from sandctl.errors import (
    EngineError,
    EngineUnavailable,
    FileError,
    ManagerClosed,
    OutcomeUnknown,
    SandboxFailed,
    StateError,
    WorkInterrupted,
    describe,
)
from sandctl.gateway.folder import furnish
from sandctl.ids import ContainerId
from sandctl.planning import labels
from sandctl.reconcile.bookkeeper import note_use
from sandctl.reconcile.outfitting import outfit
from sandctl.service.controller import Controller
from sandctl.service.using import ROLLOUT_PATIENCE
from sandctl.store.events import Way
from sandctl.store.locks import Lock
from sandctl.waiting import Shared
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

# A stream can die silently, as over a network, so one that has been quiet for longer than this is pinged first.
_FRESH = 1.0
_FIRST_PING, _LAST_PING = 2.0, 30.0
_UNSETTLED_FOR = 1.0
# A use is written down at most this often, since no idle limit is finer.
_USE_NOTED_FOR = 0.1
_MOST_TRIES = 20
_FIRST_PAUSE, _LAST_PAUSE = 0.002, 0.1
_FROZEN_AFTER = 8.0
_FAILURES_TO_HEAL, _FORKS_FOR_A_STREAM = 2, 4


@dataclass(frozen=True)
class _Found:
    """With no `route`, the container went before a stream to it could be opened."""

    container_id: ContainerId
    route: Route | None
    is_new_stream: bool


class Router:
    """Gives out leases, on the core's loop. It also lets this process connect sandboxes to their browsers."""

    def __init__(self, controller: Controller, *, afresh: bool = False, via: Way = "python") -> None:
        """With `afresh`, each call asks the engine about the image, and so notices a rebuild at once."""
        self.via = via
        self._afresh = afresh
        self.controller = controller
        self.context = controller.context
        self.core = self.context.core
        self.state = controller.state
        self._routes: dict[SandboxKey, Route] = {}
        self._leases: set[Lease] = set()
        self._finding = Shared[_Found](outlives_callers=False)
        self._pinging = Shared[bool]()
        self.context.sockets.registered.open_browser = self._open_browser
        controller.after_core.callback(self._release_all)

    def _open_browser(self, key: SandboxKey) -> socket.socket:
        from sandctl.api.browsing import open_devtools

        return open_devtools(self, key)

    def require_open(self) -> None:
        self.core.require_open()
        if self.context.closing.is_set():
            raise ManagerClosed("the manager is closed; open another")

    def is_up(self, key: SandboxKey) -> bool:
        """Whether the sandbox is up, as far as this process knows. A stream may outlast its container by a moment."""
        return self.has_route(key) and not self.state.records.standing(key, self._routes[key].container_id)[1]

    def has_route(self, key: SandboxKey) -> bool:
        return (route := self._routes.get(key)) is not None and route.transport.alive

    async def follow_policy(self) -> None:
        """Where no watcher runs, calls put an edited policy in force."""
        self.require_open()
        await self.controller.policy.refresh_if_due()

    async def open(self, key: SandboxKey, *, afresh: bool = False) -> None:
        """Brings the sandbox up. If no watcher runs, it asks the engine again, so that it notices a rebuilt image."""
        route = None if afresh else self._watched_route(key)
        await (await self._lease(key, route, ROLLOUT_PATIENCE)).release()

    def _watched_route(self, key: SandboxKey) -> Route | None:
        """The known route, if a watcher looks after the sandbox and has no change under way for it."""
        locks, route = self.state.locks, self._routes.get(key)
        is_changing = locks.sandbox(self.state.file_name(key)).held_exclusively()
        if not (route and route.is_final and not is_changing and locks.watcher().held_exclusively()):
            return None
        route.stamp = None  # so that its stream is pinged
        return route

    async def _route_on_latest_image(self, key: SandboxKey) -> Route | None:
        """It asks the engine one question, where finding the route again would ask three."""
        if (route := self._watched_route(key)) is None or route.target.spec.recipe:
            return None
        latest = await self.core.blocking(self.context.engine.image_id, route.target.spec.image)
        return route if latest == route.serving.container.image_id else None

    async def lease(self, key: SandboxKey, user: str | None = None) -> Lease:
        route = await self._route_on_latest_image(key) if self._afresh else self._routes.get(key)
        lease = await self._lease(key, route, 0 if route and not self._afresh else ROLLOUT_PATIENCE)
        try:
            if user is not None:
                await lease.become(user)
        except BaseException:
            await lease.release()
            raise
        return lease

    async def _lease(self, key: SandboxKey, route: Route | None, patience: float | None) -> Lease:
        await self.follow_policy()
        ping, pause, tries = _FIRST_PING, 0.0, 0
        failures: Counter[ContainerId] = Counter()  # the streams that this call has opened in vain
        while tries < _MOST_TRIES:
            if route is None:
                route, ping = await self._find(key, patience, failures), _LAST_PING
                patience = None  # it has waited for one rollout, and edits may come faster than those end
            if route:
                lock = self.state.locks.lease(route.container_id)
                if not lock.acquire(shared=True, wait=False):
                    # It is being stopped or removed, unless someone only held the lock for a look.
                    route, pause = None if pause else route, min(pause * 2 or _FIRST_PAUSE, _LAST_PAUSE)
                    failures.clear()
                    if pause == _LAST_PAUSE and (
                        why := await self.controller.leadership.silence(_FROZEN_AFTER)
                    ):
                        raise StateError(why)
                    await asyncio.sleep(pause)
                    continue
                if lease := await self._take(route, lock, ping):
                    return lease
            route, tries = None, tries + 1
        raise SandboxFailed(f"{key} does not keep a command stream open; its image needs `python3` or `sh`")

    async def _find(
        self, key: SandboxKey, patience: float | None, failures: Counter[ContainerId]
    ) -> Route | None:
        self.require_open()
        suspect = (
            next(iter(failures)) if len(failures) == 1 and failures.total() >= _FAILURES_TO_HEAL else None
        )
        wish = key, self.state.applied.current().revision, patience, suspect
        found = await self._finding.result(wish, partial(self._bring_up, key, patience, suspect))
        failures[found.container_id] += found.is_new_stream
        return found.route

    async def _bring_up(self, key: SandboxKey, patience: float | None, suspect: ContainerId | None) -> _Found:
        controller, connections = self.controller, self.context.connections
        serving = await controller.bring_up(key, patience)
        if serving.container.id == suspect:
            await controller.heal(key, suspect, forks=_FORKS_FOR_A_STREAM, even_busy=True)
            serving = await controller.bring_up(key, patience)
        container, is_new_stream = serving.container, connections.live(serving.container.id) is None
        is_final = serving.settled
        if folder := labels.socket_folder(container.labels):
            is_final &= await self.core.blocking(self._furnish, key, folder)
        target = serving.applied.targets.get(key)
        try:
            transport = await connections.to(container.id)
            if folder and not labels.is_tunnelled(container.labels):
                transport.seek_shortcut(folder)
            try:
                await self.context.tunnels.offer(container)
            except (FileError, OutcomeUnknown):  # commands can do without, and a lost stream shows next
                is_final = False
            loopback = await outfit(self.context, container, target)
            is_final &= not loopback.lacks_trust
        except EngineUnavailable:
            raise
        except (EngineError, OutcomeUnknown):  # it has just been stopped or removed
            return _Found(container.id, None, is_new_stream)
        if (earlier := self._routes.get(key)) is None or earlier.transport is not transport:
            transport.ended.add_done_callback(lambda _: self._forget(key))
        controller.attendant.attend(key, serving, lambda: transport.alive)
        route = self._routes[key] = Route(
            key, serving, target, transport, time.monotonic(), 0, loopback, is_final
        )
        return _Found(container.id, route, is_new_stream)

    def _forget(self, key: SandboxKey) -> None:
        if not self.has_route(key):
            self._routes.pop(key, None)

    def _furnish(self, key: SandboxKey, folder: str) -> bool:
        try:
            with suppress(FileNotFoundError):  # its container has just been replaced
                furnish(folder)
        except (SandctlError, OSError) as error:  # commands can do without
            self.context.reporter.warning(
                "can't serve the sandbox's tools", sandbox=key, error=describe(error)
            )
            return False
        return True

    async def _take(self, route: Route, lock: Lock, ping: float) -> Lease | None:
        lease = None
        try:
            if await self._still_serves(route, lock, ping):
                self._leases.add(lease := Lease(self, route, lock))
                self.controller.attendant.began(route.container_id)
        finally:
            if lease is None:
                lock.release()
        return lease

    async def _still_serves(self, route: Route, lock: Lock, ping: float) -> bool:
        now, transport = time.monotonic(), route.transport
        if self.context.connections.live(route.container_id) is not transport:
            return False
        if not (route.is_final or now < route.found_at + _UNSETTLED_FOR):
            return False
        # Ping if in doubt, since a command sent to a dead container would be lost and could not safely be repeated.
        is_doubtful = lock.stamp != route.stamp or now > transport.heard_at + _FRESH
        question = transport, lock.stamp, ping
        if is_doubtful and not await self._pinging.result(question, partial(transport.ping, ping)):
            if ping == _LAST_PING:
                transport.close()
            return False
        route.stamp = lock.stamp
        retired, held = self.state.records.standing(route.key, route.container_id)
        if retired or self.state.applied.current().revision != route.serving.applied.revision:
            return False
        if held:
            await self.note_use(route.key)
        self._touch(route)
        return True

    def _touch(self, route: Route) -> None:
        """Records a use. Unlike `note_use` it lifts no hold, or the end of work would cancel a stop that waits for
        it.
        """
        if (now := time.monotonic()) > route.used_at + _USE_NOTED_FOR:
            route.used_at = now
            for key in {route.key, route.key.owner}:
                self.state.records.touch(key, self.context.clock.now())

    async def note_use(self, key: SandboxKey) -> None:
        await self.core.blocking(note_use, self.context, key)

    def finished(self, lease: Lease) -> None:
        self._leases.discard(lease)
        if not self.context.closing.is_set():
            self.controller.attendant.ended(lease.route.container_id)
            self._touch(lease.route)

    async def see_to(self, route: Route) -> None:
        """Heals a container in which a command ran out of memory or processes.

        A busy container is left alone, since its running work will free those when it ends.
        """
        with suppress(SandctlError):  # the command's result matters more
            await self.controller.heal(route.key, route.container_id, forks=1, even_busy=False)

    def cut_off(self, key: SandboxKey, container_id: ContainerId) -> WorkInterrupted | None:
        """Why sandctl ended the work in this container, if it did."""
        if self.context.closing.is_set():
            return WorkInterrupted(f"running work in {key} was cut off: its manager was closed")
        retirement = self.state.records.retirement(container_id)
        if (
            retirement is None
            or retirement.deadline is None
            or retirement.deadline > self.context.clock.now()
        ):
            return None
        limit = f"controller.rollout.{'revokeTimeout' if retirement.revoked else 'drainTimeout'}"
        after = f" after {limit}" if retirement.deadline else ""
        return WorkInterrupted(f"running work in {key} was cut off{after}: {retirement.reason}")

    def _release_all(self) -> None:
        """Releases the leases that are left at closing, which belong to streams that nobody was reading."""
        while self._leases:
            self._leases.pop().lock.release()
