"""A sandbox is wanted now: find the container that may serve it, and ask the leader only where that needs a change."""

import asyncio
from contextlib import suppress
from functools import partial

from sandctl.engine.capture import capture
from sandctl.engine.protocol import Container
from sandctl.errors import ContainerGone, EngineError, EngineUnavailable, StateError
from sandctl.ids import ContainerId
from sandctl.planning.actions import Discard, Intent, SnapshotAction
from sandctl.reconcile import granting, probe
from sandctl.reconcile.bookkeeper import note_use
from sandctl.reconcile.context import Context
from sandctl.reconcile.requests import serving_of, warn_if_stale
from sandctl.reconcile.survey import look_at
from sandctl.reconcile.wishes import Look, Serving
from sandctl.service.leadership import Leadership
from sandctl.waiting import Shared
from sandctl_policy.identity import SandboxKey

ROLLOUT_PATIENCE = 3.0
"""How long a caller waits for a rollout that another process is doing, before it uses the old container."""
_STARVED = "it can't run commands; it may have used up docker.memory or docker.pidsLimit"
# Try several times: whatever used up the limit may be about to end, and a replacement loses processes and /tmp.
_STARVED_LOOKS, _BETWEEN_LOOKS = 5, 0.5


class Using:
    """It lives on the core's loop."""

    def __init__(self, context: Context, leadership: Leadership) -> None:
        self._context = context
        self._state = context.state
        self._leadership = leadership
        self._asking = Shared[Serving](outlives_callers=False)

    async def bring_up(self, key: SandboxKey, patience: float | None = ROLLOUT_PATIENCE) -> Serving:
        """Returns the container that serves, and counts as a use. An outdated container that is not revoked serves
        until its successor can.

        With a `patience` of None, no successor is asked for.
        """
        self._state.applied.current().targets.get(key)
        look = await self._context.core.blocking(self._look, key) if self._may_be_up(key) else None
        if look is None or (serving := serving_of(look)) is None:
            return await self._ask(key)
        now = self._context.clock.now()
        is_due = any(
            action.due <= now and not isinstance(action, Discard | SnapshotAction)
            for action in look.decision.actions
        )
        # With no watcher, a canary's uses are what end its trial.
        is_tried = look.decision.on_trial and not self._state.locks.watcher().held_exclusively()
        if patience is None or not (is_due or is_tried):
            if patience:
                warn_if_stale(look, self._context.reporter)
            return serving
        locks = self._state.locks
        others_will = (
            locks.watcher().held_exclusively() or locks.sandbox(self._state.file_name(key)).held_exclusively()
        )
        with suppress(TimeoutError, StateError):  # such as where the leader is frozen
            if patience or not others_will:
                return await asyncio.wait_for(self._ask(key), patience if others_will else None)
        return serving

    def _may_be_up(self, key: SandboxKey) -> bool:
        record = self._state.records.get(key)
        return self._state.claims.exists(key) and not (record and record.hold == "evicted")

    def _look(self, key: SandboxKey) -> Look:
        with suppress(StateError):  # what is running serves, whatever is wrong with the ledger
            if (record := self._state.records.get(key)) and record.container:
                note_use(self._context, key)
        look = look_at(self._context, key, Intent(patient=True), probe=False)
        allowlists = self._state.tool_allowlists
        if look.found.containers:
            allowlists.restore(key, allowlists.remembered(key))
        granting.follow(self._state, look)
        return look

    async def _ask(self, key: SandboxKey) -> Serving:
        return await self._asking.result(key, partial(self._use, key))

    async def _use(self, key: SandboxKey, renewal: tuple[ContainerId, str] | None = None) -> Serving:
        while True:
            tools = self._state.tool_allowlists.remembered(key)
            reply = await self._leadership.ask({"op": "use", "key": key, "renewal": renewal, "tools": tools})
            if (applied := self._state.applied.current()).revision <= reply["revision"]:
                return Serving(Container(**reply["container"]), applied, reply["settled"], reply["leftovers"])
            # The policy has moved on since, and may have revoked that container.
            look = await self._context.core.blocking(self._look, key)
            if serving := serving_of(look):
                return serving
            await asyncio.sleep(_BETWEEN_LOOKS / 10)

    async def heal(self, key: SandboxKey, container_id: ContainerId, *, forks: int, even_busy: bool) -> None:
        """Replaces the container unless it can start a shell and `forks` processes. Its running work may finish."""
        blocking = self._context.core.blocking
        for _ in range(_STARVED_LOOKS):
            if await blocking(self._can_run, container_id, forks):
                return
            await asyncio.sleep(_BETWEEN_LOOKS)
        current = (await blocking(look_at, self._context, key, Intent())).found.current
        if current and current.container.id == container_id and (even_busy or not current.busy):
            await self._use(key, (container_id, _STARVED))
            self._context.reporter.warning(
                "its container was replaced; its workspace and home are kept", sandbox=key, reason=_STARVED
            )

    def _can_run(self, container_id: ContainerId, forks: int) -> bool:
        """Tests the container with an exec of its own, since the earlier failure may have been this process's fault."""
        argv = ["/bin/sh", "-c", f"{': & ' * forks}wait"]
        try:
            return capture(self._context.engine, container_id, argv, probe.PATIENCE).exit_code == 0
        except (EngineUnavailable, ContainerGone):
            return True
        except EngineError:
            return False
