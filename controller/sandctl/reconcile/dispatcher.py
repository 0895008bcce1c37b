"""Gives each queued key its turn: runs `Sync` on a thread, answers those who wait, and queues what is left."""

import asyncio
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import get_args

from sandctl.errors import TooManySandboxes, describe
from sandctl.ids import ContainerId
from sandctl.planning.actions import Action, Decision, Plan
from sandctl.planning.observed import ObservedSandbox
from sandctl.reconcile.audience import audience
from sandctl.reconcile.context import Context, Postponed
from sandctl.reconcile.images import Images
from sandctl.reconcile.queue import WorkQueue
from sandctl.reconcile.room import Room
from sandctl.reconcile.sync import Sync
from sandctl.reconcile.wishes import EVICT, Converge, Lane, Outcome, PutAway, Use, Wish, lane_of
from sandctl.reporting import Reporter
from sandctl.waiting import call_on_loop, on_own_thread
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

_PLACES: dict[Lane, int] = {"upkeep": 4, "use": 6}
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 30.0
_DEADLINE_MARGIN = 0.01
# Nothing announces the end of another process's work, so it is polled. Background processes cost more to poll than
# leases.
_POLL, _BACKGROUND_POLL = 0.2, 2.0
_ENDING_PATIENCE = 10.0
_SLOW_UPKEEP = 2.0


@dataclass(eq=False)
class _Ticket:
    wish: Wish
    reporter: Reporter | None
    is_enough: Callable[[Outcome], bool]
    answer: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)
    done: list[Action] = field(default_factory=list)
    begun: bool = False


@dataclass(frozen=True)
class _Turn:
    step_aside: Callable[[], None]
    check: Callable[[], None]
    wake: Callable[[], None]
    has_caller: Callable[[], bool]


class Dispatcher:
    """Runs the queue on the core's loop for one term of a leader.

    Without a `watcher`, it syncs only the keys that callers ask for.
    """

    def __init__(
        self, context: Context, watcher: Callable[[SandboxKey, Wish, Outcome], None] | None = None
    ) -> None:
        """`watcher` is told of each sync."""
        self.queue = WorkQueue[SandboxKey, Lane](get_args(Lane), self._places, self._take_turn)
        self.left_out: set[SandboxKey] = set()
        """The keys to which the latest plan gave no place under `maxContainers`."""
        self._context = context
        self._watcher = watcher
        self._loop = asyncio.get_running_loop()
        self._tickets: defaultdict[SandboxKey, list[_Ticket]] = defaultdict(list)
        self._room = Room(context, partial(call_on_loop, self._loop, self._evict), self.queue.in_turn)
        self._images = Images(context)
        self._chores = WorkQueue[str, str](("room", "leases"), lambda lane: 1, self._do_chore)
        self._failures: Counter[SandboxKey] = Counter()
        self._draining: dict[SandboxKey, list[ContainerId]] = {}
        self._ending = False

    def _places(self, lane: Lane) -> int:
        with suppress(SandctlError, OSError):  # the sync reports it
            return (
                _PLACES.get(lane)
                or self._context.state.applied.current().policy.controller["rollout.maxParallel"]
            )
        return 1

    @property
    def idle(self) -> bool:
        return self.queue.idle and not self._tickets

    async def ask(
        self,
        key: SandboxKey,
        wish: Wish,
        reporter: Reporter,
        until: Callable[[Outcome], bool] = lambda _: True,
    ) -> Outcome:
        """Queues the key, and waits for a sync that fails or satisfies `until`."""
        ticket = self._enter(key, _Ticket(wish, reporter, until))
        try:
            return await ticket.answer
        except asyncio.CancelledError:
            self._leave(key, ticket)
            # Otherwise the sandbox would stay in line, and take a place long after its caller has gone.
            if isinstance(wish, Use) and self._room.is_in_line(key) and key not in self._tickets:
                self._evict(key)
            raise

    def _enter(self, key: SandboxKey, ticket: _Ticket) -> _Ticket:
        self._tickets[key].append(ticket)
        self.queue.add(key, lane_of(ticket.wish))
        return ticket

    def _leave(self, key: SandboxKey, ticket: _Ticket) -> None:
        if left := [other for other in self._tickets.pop(key, ()) if other is not ticket]:
            self._tickets[key] = left

    def _evict(self, key: SandboxKey) -> None:
        self.left_out |= {key} if key.is_spare else set()
        self._enter(key, _Ticket(EVICT, None, lambda _: True))

    def _wake(self, key: SandboxKey, lane: Lane) -> None:
        """Queues the key in every lane where a caller waits, since `Images` and `Room` remember only its last turn."""
        for waiting in dict.fromkeys(
            [lane, *(lane_of(ticket.wish) for ticket in self._tickets.get(key, ()))]
        ):
            self.queue.add(key, waiting)

    def look_again(self, key: SandboxKey, delay: float = 0) -> None:
        """Queues the key unless it is failing.

        A failing key waits out its backoff, or its own events would make it spin.
        """
        if key not in self._failures:
            self.queue.add(key, "upkeep", delay)

    def follow(self, plan: Plan, *, afresh: bool) -> None:
        """Queues the keys for which a survey has found something to do. With `afresh`, past failures don't count."""
        self.note_places(plan)
        if afresh:
            self._failures.clear()
        now = self._context.clock.now()
        for key, decision in plan.decisions.items():
            due = [action for action in decision.actions if action.due <= now]
            is_launch_alone = due and all(action.brings_up for action in due) and not decision.retire
            if not (decision.is_settled or is_launch_alone):
                self.look_again(key)
            if key not in self._failures:
                self._schedule(decision)

    def note_places(self, plan: Plan) -> None:
        self.left_out = {key for key, decision in plan.decisions.items() if not decision.intent.admitted}

    def _schedule(self, decision: Decision, *, may_launch: bool = True) -> None:
        key, now = decision.key, self._context.clock.now()
        if decision.check and self._watcher:
            self.queue.add(key, "upkeep", _FIRST_BACKOFF)
        if decision.wake_at is not None:
            self.queue.add(key, "upkeep", max(decision.wake_at - now, 0) + _DEADLINE_MARGIN)
        if self._watcher and may_launch and any(a.brings_up and a.due <= now for a in decision.actions):
            self.queue.add(key, "rollout")

    def _is_wanted_gone(self, key: SandboxKey) -> bool:
        return any(
            isinstance(ticket.wish, PutAway) and not ticket.begun for ticket in self._tickets.get(key, ())
        )

    def _has_caller(self, key: SandboxKey) -> bool:
        return any(isinstance(ticket.wish, Use) for ticket in self._tickets.get(key, ()))

    async def _take_turn(self, key: SandboxKey, lane: Lane) -> None:
        tickets = [ticket for ticket in self._tickets.get(key, ()) if lane_of(ticket.wish) == lane]
        wishes = list(dict.fromkeys(ticket.wish for ticket in tickets))
        if lane != "upkeep" and self._is_wanted_gone(key):
            return
        is_in_use = self._has_caller(key)
        if not wishes and self._watcher and (lane == "upkeep" or (lane == "rollout" and not is_in_use)):
            wishes = [Converge(launches=lane == "rollout")]
        has_moved = False
        for wish in wishes:
            outcome = await self._sync(key, wish, [ticket for ticket in tickets if ticket.wish == wish])
            has_moved |= not outcome.postponed and bool(outcome.done or outcome.error or wish == EVICT)
            try:
                self._queue_what_is_left(key, wish, outcome)
                if self._watcher:
                    self._watcher(key, wish, outcome)
            except (SandctlError, OSError):  # a shortage of descriptors must not lose the key
                self.queue.add(key, "upkeep", _FIRST_BACKOFF)
        if not wishes and key not in self._tickets:
            await self._context.core.blocking(self._room.forget, key)
        if self._room.has_line:
            self._chores.add("room", "room", 0 if has_moved else _POLL)

    async def _sync(self, key: SandboxKey, wish: Wish, tickets: list[_Ticket]) -> Outcome:
        def check() -> None:
            if self._ending or (self._is_wanted_gone(key) and not isinstance(wish, PutAway)):
                raise Postponed("it has made way")

        def run() -> Outcome:
            audience.set(reporters | {self._context.reporter.own} if self._watcher else reporters)
            return Sync(self._context, self._room, self._images, turn, key, wish, admitted).run()

        step_aside = partial(call_on_loop, self._loop, self.queue.step_aside, key)
        wake = partial(call_on_loop, self._loop, self._wake, key, lane_of(wish))
        turn = _Turn(step_aside, check, wake, partial(self._has_caller, key))
        self.left_out -= {key} if isinstance(wish, Use) else set()
        admitted, reporters = key.owner not in self.left_out, {t.reporter for t in tickets if t.reporter}
        for ticket in tickets:
            ticket.begun = True
        # A slow stop must not keep an eviction, and so another sandbox's start, from its turn.
        slow = self._loop.call_later(_SLOW_UPKEEP, step_aside) if lane_of(wish) == "upkeep" else None
        try:
            outcome = await on_own_thread("sync", run)
        except Exception as error:
            message = describe(error) if isinstance(error, OSError) else traceback.format_exc()
            outcome = Outcome(error=error, message=message)
        if slow:
            slow.cancel()
        for ticket in tickets:
            ticket.done += outcome.done
            if not outcome.postponed and (outcome.error or ticket.is_enough(outcome)):
                self._leave(key, ticket)
                if not ticket.answer.done():
                    ticket.answer.set_result(replace(outcome, done=ticket.done))
        return outcome

    def _queue_what_is_left(self, key: SandboxKey, wish: Wish, outcome: Outcome) -> None:
        last, lane, now = outcome.last, lane_of(wish), self._context.clock.now()
        if isinstance(wish, PutAway):
            self._room.has_left(key, failed=outcome.error is not None)
            for ticket in self._tickets.get(key, ()):  # their turns were postponed for this wish
                if lane_of(ticket.wish) != lane:
                    self.queue.add(key, lane_of(ticket.wish))
        if (
            isinstance(outcome.error, TooManySandboxes)
            and last
            and (last.decision.status.state == "waiting" or key.is_spare)
        ):
            self.left_out.add(key)
        self._draining.pop(key, None)
        if not (self._watcher or key in self._tickets):
            return
        due = [action for action in last.decision.actions if action.due <= now] if last else []
        if not outcome.postponed and (last is None or any(lane != "upkeep" or not a.brings_up for a in due)):
            self._failures[key] += 1
            self.queue.add(
                key, "upkeep", min(_FIRST_BACKOFF * 2 ** min(self._failures[key] - 1, 9), _LONGEST_BACKOFF)
            )
        elif not due:
            self._failures.pop(key, None)
        if last:
            self._schedule(last.decision, may_launch=lane == "upkeep")
        if last and last.decision.wake_when_idle:
            self._await_idle(last.found)

    def _await_idle(self, found: ObservedSandbox) -> None:
        busy = [seen.container.id for seen in found.old if seen.busy] or [
            s.container.id for s in found.containers if s.busy
        ]
        if leased := [one for one in busy if not self._context.state.processes.marked(one)]:
            self._draining[found.key] = leased
            self._chores.add("leases", "leases", _POLL)
        if leased != busy:
            self.queue.add(found.key, "upkeep", _BACKGROUND_POLL)

    async def _do_chore(self, chore: str, lane: str) -> None:
        core, lease = self._context.core, self._context.state.locks.lease
        if chore == "room":
            await core.blocking(self._room.arrange)
        else:
            draining = list(self._draining.items())
            with suppress(OSError):
                for key in await core.blocking(
                    lambda: [k for k, ids in draining if not all(lease(i).held_shared() for i in ids)]
                ):
                    self._draining.pop(key, None)
                    self.queue.add(key, "upkeep")
        if self._room.has_line if chore == "room" else self._draining:
            self._chores.add(chore, lane, _POLL)

    async def close(self, patience: float) -> None:
        """Gives running syncs `patience` seconds, then has them give up at their next safe point.

        Sandboxes stay as they are.
        """
        await self.queue.drain(patience)
        self._ending = True
        self._images.close()
        await self.queue.drain(_ENDING_PATIENCE)
        await self._chores.drain(_ENDING_PATIENCE)
