"""Where no watcher runs, a process looks after the sandboxes that it uses: their sockets, disks and deadlines."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sandctl.errors import describe
from sandctl.ids import ContainerId
from sandctl.planning import labels
from sandctl.planning.actions import Intent
from sandctl.reconcile.context import Context
from sandctl.reconcile.meter import Meter
from sandctl.reconcile.survey import look_at
from sandctl.reconcile.wishes import Serving
from sandctl.service.helping import HelperSwitch
from sandctl.service.leadership import Leadership
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

# Without a watcher, nothing announces what other processes do.
_POLL = 0.25
_ROUNDS_BETWEEN_LOOKS = 12
# How long a standby watcher gets to take over. This must be less than the time that the bridge lets a call wait.
_LEFT_TO_A_STANDBY = 5.0
_CLOSING_PATIENCE = 10.0


@dataclass
class _Attended:
    key: SandboxKey
    folder: str | None
    revision: int
    is_open: Callable[[], bool]
    leases: int = 0


class Attendant:
    """It lives on the core's loop."""

    def __init__(self, context: Context, leadership: Leadership) -> None:
        self._context = context
        self._state = context.state
        self._leadership = leadership
        self._switch = HelperSwitch(context)
        self._meter = Meter(context, self.tend)
        self._attended: dict[ContainerId, _Attended] = {}
        self._tending: dict[SandboxKey, asyncio.Task[None]] = {}
        self._task: asyncio.Task[None] | None = None
        self._problem: str | None = None

    def attend(self, key: SandboxKey, serving: Serving, is_open: Callable[[], bool]) -> None:
        """Looks after the container for as long as this process has a stream open to it, or it has background work."""
        self._drop_unused()
        container = serving.container
        attended = _Attended(key, labels.socket_folder(container.labels), serving.applied.revision, is_open)
        attended.leases = before.leases if (before := self._attended.get(container.id)) else 0
        self._attended[container.id] = attended
        if not self._is_watched():
            self._serve(container.id, attended)
            if serving.leftovers:
                self.tend(key)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    def began(self, container_id: ContainerId) -> None:
        if attended := self._attended.get(container_id):
            attended.leases += 1

    def ended(self, container_id: ContainerId) -> None:
        if attended := self._attended.get(container_id):
            attended.leases = max(attended.leases - 1, 0)
            # Whatever is wrong with the state must not cost a finished command its result.
            with suppress(SandctlError, OSError):
                self._check(container_id, attended)

    def expect_background_work(self) -> None:
        self._switch.arm()

    def tend(self, key: SandboxKey, *, afresh: bool = False) -> None:
        """Asks the leader to finish the sandbox's drain or deferred stop.

        With no leader, this process leads until that is done.
        """
        if (before := self._tending.get(key)) and not afresh:
            return
        self._tending[key] = task = asyncio.create_task(self._tend(key))
        task.add_done_callback(lambda _: self._tending.get(key) is task and self._tending.pop(key))
        if before:
            before.cancel()

    async def _tend(self, key: SandboxKey) -> None:
        try:
            await self._leadership.ask({"op": "tend", "key": key, "launches": True, "wait": True})
        except (SandctlError, OSError) as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        if self._problem != (problem := describe(error)):
            self._context.reporter.warning("can't look after a sandbox", error=problem)
        self._problem = problem

    def _is_watched(self) -> bool:
        return self._context.sockets.watching or self._state.locks.watcher().held_exclusively()

    def _serve(self, container_id: ContainerId, attended: _Attended) -> None:
        try:
            self._meter.watch(
                attended.key, container_id, lambda: container_id in self._attended and not self._is_watched()
            )
            if attended.folder and attended.is_open():
                self._context.sockets.hold(attended.key, attended.folder)
        except FileNotFoundError:  # its container has just been removed
            pass
        except (SandctlError, OSError) as error:  # commands can do without
            self._complain(error)

    def _drop_unused(self) -> None:
        for container_id, attended in list(self._attended.items()):
            if not (attended.leases or attended.is_open() or self._state.processes.marked(container_id)):
                del self._attended[container_id]
                if attended.folder and all(
                    other.folder != attended.folder for other in self._attended.values()
                ):
                    self._context.sockets.let_go(attended.folder)

    def _check(self, container_id: ContainerId, attended: _Attended) -> None:
        revision = self._state.applied.current().revision
        is_edited, attended.revision = revision != attended.revision, revision
        if is_edited or any(self._state.records.standing(attended.key, container_id)):
            self.tend(attended.key, afresh=is_edited)

    async def _run(self) -> None:
        watched_at = float("-inf")
        for number in itertools.count(1):
            try:
                self._drop_unused()
                if not self._attended:
                    return
                if self._is_watched():
                    await self._leadership.leader_gone()
                    watched_at = time.monotonic()
                    continue
                # Leave the sockets to a standby watcher, which may have tools that we lack. Don't wait for ever, since
                # it may be suspended.
                if (
                    time.monotonic() > watched_at + _LEFT_TO_A_STANDBY
                    or not self._state.locks.successors().held_shared()
                ):
                    await self._round(looks=number % _ROUNDS_BETWEEN_LOOKS == 0)
            except (SandctlError, OSError) as error:
                self._complain(error)
            await asyncio.sleep(_POLL)

    async def _round(self, *, looks: bool) -> None:
        for container_id, attended in list(self._attended.items()):
            self._serve(container_id, attended)
            if attended.leases or self._state.processes.marked(container_id):
                self._check(container_id, attended)
            # Only the engine can tell that a container was paused while its work ran.
            if looks and attended.leases:
                look = await self._context.core.blocking(
                    look_at, self._context, attended.key, Intent(patient=True)
                )
                if any(action.due <= self._context.clock.now() for action in look.decision.actions):
                    self.tend(attended.key)

    async def close(self) -> None:
        """Removes what has drained by now, and leaves the rest to whoever has work in it, or to the helper."""
        keys, tasks = list(self._tending), list(filter(None, (self._task, *self._tending.values())))
        self._meter.close()
        for task in tasks:
            task.cancel()
        with suppress(SandctlError, OSError):  # the next reconcile finds what is left
            if not self._is_watched():
                async with asyncio.timeout(_CLOSING_PATIENCE):
                    for key in keys:
                        await self._leadership.ask(
                            {"op": "tend", "key": key, "launches": False, "wait": False}
                        )

    def hand_over(self) -> None:
        """Leaves a helper process behind if background work needs one.

        Call it last, once this process serves nothing.
        """
        with suppress(OSError):
            if (
                self._state.processes.containers()
                and not self._state.locks.helper().held_exclusively()
                and not self._is_watched()
            ):
                self._switch.arm()
        self._switch.close()
