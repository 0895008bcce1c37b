"""Converges one sandbox: observe, plan, apply, and again until nothing is due. Nothing else changes containers."""

import time
from contextlib import nullcontext, suppress
from dataclasses import replace

from sandctl.errors import (
    ContainerGone,
    EngineUnavailable,
    SandboxBusy,
    StateError,
    TooManySandboxes,
    describe,
)
from sandctl.planning.actions import (
    Action,
    Create,
    Discard,
    Intent,
    Launch,
    Prune,
    Purge,
    Recreate,
    Serve,
    SnapshotAction,
    Update,
)
from sandctl.planning.serving import fit_to_serve
from sandctl.reconcile import bookkeeper, checking, granting, storage
from sandctl.reconcile.apply import Applier, NeedsReplacing
from sandctl.reconcile.context import Abandoned, Context, Postponed, Turn
from sandctl.reconcile.forgetting import unname
from sandctl.reconcile.images import Images
from sandctl.reconcile.pool import claim_spare
from sandctl.reconcile.room import Room
from sandctl.reconcile.survey import look_at
from sandctl.reconcile.wishes import EVICT, Converge, Look, Outcome, PutAway, Use, Wish, lane_of
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

_MOST_ROUNDS = 10
_LOCK_PATIENCE = 0.25
_SWEEP_EVERY = 0.5


class Sync:
    """One run, on a thread of its own.

    It passes itself to its actions as their `Turn`, so that it can enforce deadlines while they wait.
    """

    def __init__(
        self,
        context: Context,
        room: Room,
        images: Images,
        turn: Turn,
        key: SandboxKey,
        wish: Wish,
        admitted: bool,
    ) -> None:
        self._context = context
        self._state = context.state
        self._room = room
        self._images = images
        self._turn = turn
        self._key = key
        self._wish = wish
        self._applier = Applier(context, self)
        self._intent = Intent(
            patient=wish.patient if isinstance(wish, Converge) else isinstance(wish, Use),
            admitted=isinstance(wish, Use) or (admitted and not (key.is_spare and wish == EVICT)),
            ending=wish.ending if isinstance(wish, PutAway) else None,
        )
        self._renewal = None if isinstance(wish, PutAway) else wish.renewal
        self._tried: set[object] = set()
        self._sweep_at = float("inf")
        self._outcome = Outcome()
        self.step_aside, self.wake, self.has_caller = turn.step_aside, turn.wake, turn.has_caller

    def run(self) -> Outcome:
        outcome, lock = self._outcome, self._state.locks.sandbox(self._state.file_name(self._key))
        try:
            while not lock.acquire_within(_LOCK_PATIENCE):
                self.step_aside()
                self.check()
            self._converge()
            if outcome.last and not (outcome.last.found.record or outcome.last.found.containers):
                lock.delete()
        except Postponed:
            outcome.postponed = True
        except (SandctlError, OSError) as error:
            self._fail(error)
        finally:
            lock.release()
        if not outcome.postponed and lane_of(self._wish) != "upkeep":
            self._room.forget(self._key)
        return outcome

    def _converge(self) -> None:
        context, key, wish, outcome = self._context, self._key, self._wish, self._outcome
        tools = wish.tools if isinstance(wish, Use) else None
        self._state.tool_allowlists.restore(key, tools)
        if isinstance(wish, Use) and (claimed := claim_spare(context, key)):
            granting.follow(self._state, claimed)
            outcome.last = claimed
            self._room.give(key)
            return
        if isinstance(wish, PutAway):
            bookkeeper.note_hold(context, self._look().found, wish)
        for _ in range(_MOST_ROUNDS):
            if isinstance(self._wish, Use):  # each time, so that a slow start does not count as idle time
                bookkeeper.note_use(context, key)
                self._state.tool_allowlists.restore(key, tools)
            outcome.last = look = self._look()
            bookkeeper.keep_books(context, look.decision)
            granting.follow(self._state, look)
            if not (self._act(look) or self._check_health(look)):
                storage.remove_unused_sockets(context, look)
                break
        if isinstance(self._wish, Use):
            self._room.give(key)
        if wish == EVICT and look.found.busy:  # work began meanwhile, so another must give way
            self._state.records.change(key, hold=None)
        context.sockets.keep(key, look.found.sockets)
        if bookkeeper.forget_if_gone(context, look):
            outcome.last = replace(look, found=replace(look.found, record=None))
        if key.parts.user and any(isinstance(done, Purge) for done in outcome.done):
            with suppress(StateError):  # the caller of the purge tries again, and reports a failure
                unname(self._state, key)
            self._state.events.add(
                context.clock.now(), "action", "", "prune storage", "done", reason="of a chat"
            )

    def _look(self) -> Look:
        return look_at(
            self._context, self._key, self._intent, self._renewal, in_sync=True, before_probe=self.step_aside
        )

    def _act(self, look: Look) -> bool:
        """Whether anything was tried, so that the sandbox must be looked at again."""
        acted = False
        for action in look.decision.actions:
            if action.due > self._context.clock.now() or (
                action.brings_up and lane_of(self._wish) == "upkeep"
            ):
                continue
            if isinstance(action, SnapshotAction) and (
                self.has_caller() or not isinstance(self._wish, Converge)
            ):
                continue
            # Nothing is tried twice under one policy, so that no mistake in a plan can make a loop.
            if (attempt := (look.applied.revision, action.identity)) in self._tried:
                if isinstance(action, Discard | Serve):  # a dead container must not hold up its successor
                    continue
                break
            if isinstance(action, Purge) and look.found.containers:
                break
            if isinstance(action, Recreate) and self._is_good_enough(look):
                break
            acted = True
            try:
                self._apply(look, action)
            except (SandboxBusy, ContainerGone, Abandoned):  # the world moved between looking and acting
                break
            except (Postponed, EngineUnavailable):
                raise
            except (SandctlError, OSError) as error:
                self._tried.add(attempt)
                self._recover(look, action, error)
                break
            self._tried.add(attempt)
            # The remaining actions were planned before this change.
            if not isinstance(action, Update | Serve):
                break
        return acted

    def _check_health(self, look: Look) -> bool:
        """Runs the health check if it is due, and returns whether it did.

        It runs at most once in a turn, and a caller is made to wait for it only if a rollout needs the result.
        """
        current, blueprint = look.found.current, look.decision.blueprint
        is_wanted = look.decision.check and (look.decision.on_trial or not isinstance(self._wish, Use))
        if not (is_wanted and current and blueprint) or self._outcome.checked:
            return False

        def tick(elapsed: float) -> None:
            self.check()
            if self._state.applied.current().revision != look.applied.revision:
                raise Abandoned("an edit, which may be a revocation, must not wait for it")

        self.step_aside()
        with suppress(Abandoned, ContainerGone):
            checking.check(self._context, look.applied.policy, self._key, current.container, blueprint, tick)
            self._outcome.checked = True
        return True

    def _is_good_enough(self, look: Look) -> bool:
        """Whether a waiting caller should get the container that was just made, though it is already outdated.

        Otherwise edits that come faster than launches would keep the caller waiting.
        """
        is_new = any(isinstance(done, Create | Recreate) for done in self._outcome.done)
        return is_new and self.has_caller() and fit_to_serve(look.found, look.decision) is not None

    def _apply(self, look: Look, action: Action) -> None:
        context, is_use = self._context, isinstance(self._wish, Use)
        if isinstance(action, SnapshotAction):
            self._keep_snapshots(look, action)
            return
        if isinstance(action, Create | Recreate):
            self._sweep_at = time.monotonic() + _SWEEP_EVERY if action.beside else float("inf")
            if action.blueprint.image_id is None:
                if isinstance(action, Recreate) and action.revokes:
                    self._applier.demote(action.predecessor)
                self._images.obtain(self._key, action.blueprint, self)
        place = self._room.place(self._key, self, use=is_use) if isinstance(action, Launch) else nullcontext()
        with place, bookkeeper.recording(context, look, action):
            self._applier.apply(look.applied, action, awaited=is_use)
        self._outcome.done.append(action)
        if isinstance(action, Create | Recreate | Prune) and not isinstance(action, Discard):
            self._intent = replace(self._intent, renew=None)
        if look.found.record and look.found.record.failure and action.ends_failure:
            self._state.records.change(self._key, failure=None)

    def _keep_snapshots(self, look: Look, action: SnapshotAction) -> None:
        from sandctl.reconcile.contents.schedule import keep_snapshots

        def check() -> None:
            self.check()
            if self.has_caller() or self._state.applied.current().revision != look.applied.revision:
                raise Abandoned("neither a caller nor an edit, which may be a revocation, must wait for it")

        self._sweep_at = time.monotonic() + _SWEEP_EVERY if look.found.old else float("inf")
        if keep_snapshots(self._context, action, check):
            self._outcome.done.append(action)

    def _recover(self, look: Look, action: Action, error: Exception) -> None:
        if isinstance(error, NeedsReplacing):
            self._intent = replace(self._intent, renew=str(error))
            return
        self._fail(error)
        if isinstance(error, TooManySandboxes):
            self._intent = replace(self._intent, admitted=False)
            # Otherwise the sandbox would wait for a place, and take one long after its caller has gone.
            if isinstance(self._wish, Use) and self._key not in look.applied.targets.declared:
                self._wish = EVICT
                bookkeeper.note_hold(self._context, look.found, EVICT)
        elif not isinstance(action, Discard | Serve | SnapshotAction):
            with suppress(StateError):  # the cause may be a full disk
                bookkeeper.note_failure(self._context, look, action, error)
            self._intent = replace(self._intent, patient=True)

    def _fail(self, error: Exception) -> None:
        if self._outcome.error is None:
            applied = self._state.applied.find()
            message = applied.policy.redact(describe(error)) if applied else describe(error)
            self._outcome.error, self._outcome.message = error, message

    def check(self) -> None:
        """As `Turn.check`.

        It also removes predecessors that are due to go, so that a slow successor does not delay that.
        """
        self._turn.check()
        if time.monotonic() < self._sweep_at:
            return
        self._sweep_at = time.monotonic() + _SWEEP_EVERY
        with suppress(SandctlError):  # the next round tries again, and reports it
            look = look_at(self._context, self._key, self._intent)
            bookkeeper.keep_books(self._context, look.decision)
            for action in look.decision.actions:
                if isinstance(action, Discard) and action.due <= self._context.clock.now():
                    self._apply(look, action)
