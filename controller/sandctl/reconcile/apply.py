"""Carries out one action. It decides nothing, beyond checking that no work has started meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from sandctl.engine.protocol import Container
from sandctl.errors import ContainerGone, EngineError, EngineUnavailable, NoRoom, SandboxBusy, SandboxFailed
from sandctl.gateway.folder import furnish
from sandctl.planning import labels
from sandctl.planning.actions import (
    Action,
    Create,
    Discard,
    Prune,
    Purge,
    Recreate,
    Reinstate,
    Serve,
    Start,
    Stop,
    Update,
)
from sandctl.planning.desired import Blueprint
from sandctl.reconcile import sources, storage
from sandctl.reconcile.context import Context, Turn
from sandctl.reconcile.launch import Launcher, require_limits
from sandctl.store.applied import Applied
from sandctl.store.records import Retirement
from sandctl_policy.identity import SandboxKey

_CRASH_MARGIN = 1.0
# How long a launch waits for a predecessor to free its room. After that, callers get an error and it is retried.
_ROOM_PATIENCE, _ROOM_POLL = 30.0, 0.1


class Applier:
    def __init__(self, context: Context, turn: Turn) -> None:
        self._turn = turn
        self._context = context
        self._engine = context.engine
        self._state = context.state
        self._launcher = Launcher(context, turn)

    def apply(self, applied: Applied, action: Action, *, awaited: bool) -> None:
        """Carries out the action.

        `awaited` means that a caller is waiting to use the sandbox. Raises SandboxBusy if work has begun since the plan
        was made.
        """
        match action:
            case Create():
                self._serve(action.key, action.blueprint, self._launch(applied, action, awaited=awaited))
            case Recreate():
                self._recreate(applied, action)
            case Start():
                self._start(applied, action)
            case Reinstate():
                self._engine.promote(action.container)
            case Update():
                self._update(action)
            case Stop():
                with self._context.work.quiet(action.container) as idle:
                    _require(idle)
                    self._engine.stop(action.container)
                    self._state.processes.clear(action.container.id)
            case Prune():
                _require(all([self.remove(c, action.deadline, action.reason) for c in action.containers]))  # noqa: C419
                if not isinstance(action, Discard):
                    storage.remove_sockets(self._context, applied.policy, action.key)
            case Serve():
                furnish(action.folder)
                self._context.sockets.serve(action.key, action.folder)
            case Purge():
                # The sockets go first, because the claim that a purge deletes says which folder they are in.
                storage.remove_sockets(self._context, applied.policy, action.key)
                storage.purge(self._context, action.key)

    def remove(self, container: Container, deadline: float | None, reason: str) -> bool:
        """Removes the container. Returns False if it has running work and `deadline` has not passed."""
        now = self._context.clock.now()
        with self._context.work.quiet(container) as idle:
            if not idle:
                if deadline is None or now < deadline:
                    return False
                # The retirement is stored first, so that the interrupted work can report why it was ended.
                revoked = self._state.records.retirement(container.id) is None
                self._state.records.retire(container.id, Retirement(deadline, revoked, reason), now)
            storage.remove_own_sockets(self._context, container)
            self._engine.remove(container.id)
            self._state.processes.clear(container.id)
            self._state.locks.lease(container.id).delete()
        return True

    def _serve(self, key: SandboxKey, blueprint: Blueprint, container: Container) -> None:
        # The lease's file is made now, since the disk may be full by the time of the first command.
        (lease := self._state.locks.lease(container.id)).acquire(shared=True, wait=False)
        lease.release()
        self._engine.promote(container)
        records, record = self._state.records, self._state.records.get(key)
        first = record.first_served if record else None
        records.change(
            key,
            settings=blueprint.live,
            container=container.id,
            first_served=first or self._context.clock.now(),
        )
        self._state.claims.unshelve(key)

    def _launch(self, applied: Applied, action: Create | Recreate, *, awaited: bool = False) -> Container:
        """Launches a container. If it can't run beside its predecessors, they are removed first."""
        others = [other for other in action.beside if other.status != "stopped"]
        # A program that is using the predecessor will soon send its commands here.
        wants_stream = awaited or any(self._context.connections.is_open(other.id) for other in others)
        launch = partial(
            self._launcher.launch,
            applied,
            action.key,
            action.blueprint,
            awaited=awaited,
            wants_stream=wants_stream,
        )
        try:
            return launch(crowded=bool(others))
        except NoRoom as error:
            if not others:
                raise
            reason = f"there is no room for its successor beside it ({error})"
        except sources.UnderWritableMount as error:
            revokes = isinstance(action, Recreate) and action.revokes
            if revokes or not {other.id for other in others} >= set(error.writers):
                raise
            reason = "it can write what its successor is to mount"
        clock, records = self._context.clock, self._state.records
        if isinstance(action, Recreate) and not action.revokes:
            self._retire(action)
            self.demote(action.predecessor)
        give_up_at = clock.now() + _ROOM_PATIENCE
        for other in others:
            while not self.remove(
                other, kept.deadline if (kept := records.retirement(other.id)) else None, reason
            ):
                if clock.now() > give_up_at:
                    raise SandboxFailed(f"running work is finishing on the old container, and {reason}")
                self._turn.step_aside()
                self._turn.check()
                clock.sleep(_ROOM_POLL)
        return launch()

    def _recreate(self, applied: Applied, action: Recreate) -> None:
        old, key = action.predecessor, action.key
        if not action.revokes:
            self._switch(action, self._launch(applied, action))
            self.remove(old, None, action.reason)
            return
        self.demote(old)
        try:
            try:
                successor = self._launch(applied, action)
            except sources.UnderWritableMount:
                # The writer may be the predecessor, as when a workspace is narrowed to a subfolder.
                if not self.remove(old, None, action.reason):
                    raise
                successor = self._launch(applied, action)
            self._serve(key, action.blueprint, successor)
        finally:
            self.remove(old, None, action.reason)

    def demote(self, container: Container) -> None:
        with suppress(ContainerGone):
            self._engine.demote(container)

    def _switch(self, action: Recreate, successor: Container) -> None:
        old = action.predecessor
        # If this is cut short, the next plan reinstates the predecessor, since nobody has retired it.
        self.demote(old)
        self._serve(action.key, action.blueprint, successor)
        self._retire(action)

    def _retire(self, action: Recreate) -> None:
        now = self._context.clock.now()
        deadline = None if action.patience is None else now + action.patience
        self._state.records.retire(action.predecessor.id, Retirement(deadline, False, action.reason), now)

    def _start(self, applied: Applied, action: Start) -> None:
        files = None
        if action.container.status == "stopped":
            files = sources.FileWatch(self._context, action.blueprint.spec)
            sources.check_sources(self._context, applied.policy, action.blueprint)
        with _or_replace("it can't be started"):
            self._engine.start(action.container)
        if files:
            files.confirm(action.container)
        if folder := labels.socket_folder(action.container.labels):
            self._context.sockets.serve(action.key, folder)
        if action.blueprint.spec.browser:
            self._context.tunnels.open(action.container)
        watch = 0 if action.crashed_after is None else action.crashed_after + _CRASH_MARGIN
        self._launcher.require_running_for(applied.policy, action.container, watch)

    def _update(self, action: Update) -> None:
        if (container := action.container) is not None:
            with _or_replace("its limits can't change in place"):
                if action.lowers_limits:
                    with self._context.work.quiet(container) as idle:
                        _require(idle)
                        self._engine.update(container.id, action.blueprint.spec.limits)
                else:
                    self._engine.update(container.id, action.blueprint.spec.limits)
            require_limits(self._engine.inspect(container.id), action.blueprint, self._engine)
        self._state.records.change(action.key, settings=action.blueprint.live)


class NeedsReplacing(EngineError):
    """The engine refused to change or start a container, and a new container would avoid the problem.

    For example, a memory limit can't be lowered below what is in use.
    """


@contextmanager
def _or_replace(reason: str) -> Iterator[None]:
    try:
        yield
    except (EngineUnavailable, ContainerGone):
        raise
    except EngineError as error:
        raise NeedsReplacing(f"{reason} ({error})") from None


def _require(idle: bool) -> None:
    if not idle:
        raise SandboxBusy("work has started in it")
