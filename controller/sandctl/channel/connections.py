"""This process's open transports. Those of a container that has stopped are forgotten."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from sandctl.channel.execs import Execs
from sandctl.channel.transport import Transport
from sandctl.core import Core
from sandctl.engine.protocol import Engine
from sandctl.errors import ManagerClosed, OutcomeUnknown, Refused, UserRefused
from sandctl.ids import ContainerId
from sandctl.reporting import Reporter
from sandctl.waiting import Shared
from sandctl_policy.spec import ROOT_USERS

_FIRST_RETRY, _LAST_RETRY = 2.0, 300.0
_PING_PATIENCE = 10.0


@dataclass
class _Fallback:
    """Plain execs stand in for the resident program, which is tried again at a use after `retry_at`."""

    retry_at: float
    pause: float


class Connections:
    def __init__(self, core: Core, engine: Engine, reporter: Reporter) -> None:
        self._core = core
        self._engine = engine
        self._reporter = reporter
        self._resident: dict[ContainerId, Transport] = {}
        self._plain: dict[ContainerId, Transport] = {}
        self._roots: dict[ContainerId, Transport] = {}
        self._fallbacks: dict[ContainerId, _Fallback] = {}
        self._opening: Shared[Transport] = Shared()

    def live(self, container_id: ContainerId) -> Transport | None:
        """The transport that `to` would return, if it is already open."""
        if resident := _alive(self._resident.get(container_id)):
            return resident
        fallback, plain = self._fallbacks.get(container_id), _alive(self._plain.get(container_id))
        if fallback is None or plain is None:
            return None
        if (now := time.monotonic()) >= fallback.retry_at:
            fallback.pause = min(fallback.pause * 2, _LAST_RETRY)
            fallback.retry_at = now + fallback.pause
            self._opening.begin((container_id, "again"), partial(self._open_resident, container_id))
        return plain

    async def to(self, container_id: ContainerId) -> Transport:
        """The resident program where the image can run it, else plain execs."""
        return self.live(container_id) or await self._opening.result(
            (container_id, "best"), partial(self._open_best, container_id)
        )

    async def plain(self, container_id: ContainerId) -> Transport:
        return _alive(self._plain.get(container_id)) or await self._opening.result(
            (container_id, "plain"), partial(self._open_plain, container_id)
        )

    async def as_user(self, container_id: ContainerId, user: str, *, plain: bool = False) -> Transport:
        """A transport that runs as `user`. Root's is kept for reuse.

        The caller must close any other, since that user may be removed or made anew.
        """
        if user not in ROOT_USERS or plain:
            return await self._open_as(container_id, user, plain)

        async def open_and_keep() -> Transport:
            return self._keep(self._roots, container_id, await self._open_as(container_id, user, False))

        return _alive(self._roots.get(container_id)) or await self._opening.result(
            (container_id, "root"), open_and_keep
        )

    def is_kept(self, container_id: ContainerId, transport: Transport) -> bool:
        return self._roots.get(container_id) is transport

    async def _open_as(self, container_id: ContainerId, user: str, plain: bool) -> Transport:
        from sandctl.channel.multiplexed import Multiplexed, NotStarted
        from sandctl.channel.plain.transport import Plain

        execs = Execs(self._core, self._engine, container_id, user)
        unknown = UserRefused(f"the sandbox has no user {user}; add it to the image, or give a number")
        try:
            with suppress(NotStarted):
                if not plain:
                    return await Multiplexed.open(execs)
            transport = await Plain.open(execs)
        except Refused as error:
            raise (unknown if "unable to find user" in error.message else error) from None
        if await transport.ping(_PING_PATIENCE):
            return transport
        transport.close()
        # Docker refuses a user only in the exec's output, so that is told apart from a container that has gone.
        is_up = await (await self.to(container_id)).ping(_PING_PATIENCE)
        raise unknown if is_up else OutcomeUnknown("the connection to the sandbox ended")

    def is_open(self, container_id: ContainerId) -> bool:
        """Whether this process has a stream to the container's resident program. Any thread may ask."""
        return _alive(self._resident.get(container_id)) is not None

    def open_ahead(self, container_id: ContainerId) -> None:
        """Starts to open a transport, from any thread. If that fails, the first use tries again and reports the
        error.
        """
        if not self.is_open(container_id) and container_id not in self._fallbacks:
            self._core.start(self.to(container_id))

    async def _open_best(self, container_id: ContainerId) -> Transport:
        from sandctl.channel.multiplexed import NotStarted

        with suppress(NotStarted):
            return await self._open_resident(container_id)
        plain = await self.plain(container_id)
        try:  # once more, since a container that was just stopping looks like one with no Python
            return await self._open_resident(container_id)
        except NotStarted as failure:
            if await plain.ping(_PING_PATIENCE):
                pause = _LAST_RETRY if failure.lacks_python else _FIRST_RETRY
                self._fallbacks[container_id] = _Fallback(time.monotonic() + pause, pause)
                if not failure.lacks_python:
                    self._reporter.warning(
                        "sandctl's program did not start in a sandbox, so calls to it are slower until it does",
                        container=container_id[:12],
                        error=str(failure),
                    )
            return plain

    async def _open_resident(self, container_id: ContainerId) -> Transport:
        from sandctl.channel.multiplexed import Multiplexed

        transport = await Multiplexed.open(Execs(self._core, self._engine, container_id))
        self._fallbacks.pop(container_id, None)
        return self._keep(self._resident, container_id, transport)

    async def _open_plain(self, container_id: ContainerId) -> Transport:
        from sandctl.channel.plain.transport import Plain

        transport = await Plain.open(Execs(self._core, self._engine, container_id))
        return self._keep(self._plain, container_id, transport)

    def _keep(
        self, kept: dict[ContainerId, Transport], container_id: ContainerId, new: Transport
    ) -> Transport:
        def forget(_: object) -> None:
            if kept.get(container_id) is new:
                del kept[container_id]
                self._fallbacks.pop(container_id, None)

        if earlier := _alive(kept.get(container_id)):  # a retry and a use have both opened one
            new.close()
            return earlier
        kept[container_id] = new
        new.ended.add_done_callback(forget)
        return new

    def close(self) -> None:
        """Closes every transport, from any thread but the loop's. One that is still opening ends with the core."""

        async def close_all() -> None:
            for transport in (*self._resident.values(), *self._plain.values(), *self._roots.values()):
                transport.close()

        if self._resident or self._plain:
            with suppress(ManagerClosed):
                self._core.run(close_all())


def _alive(transport: Transport | None) -> Transport | None:
    return transport if transport and transport.alive else None
