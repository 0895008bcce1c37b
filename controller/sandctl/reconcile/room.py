"""Enforces `maxContainers`. It keeps the line of sandboxes that wait for a place, and does as `planning.room` says."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandctl.engine.protocol import Container
from sandctl.errors import TooManySandboxes
from sandctl.planning import labels
from sandctl.planning.room import Occupant, Seating, Standing, Waiter, seat
from sandctl.reconcile.context import Context, Postponed, Turn
from sandctl.store.records import Record
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

# A caller that was given a sandbox has this long to start using it before the sandbox counts as idle.
_KEPT_FOR_ITS_CALLER = 2.0
# A sandbox that could not be stopped is passed over for this long, so that it does not hold up the line.
_PASSED_OVER_FOR = 5.0
# A caller that only looks also holds a lease for an instant, so every place must stay busy this long before a refusal.
_FULL_FOR = 0.15


class Room:
    def __init__(
        self, context: Context, evict: Callable[[SandboxKey], None], in_turn: Callable[[SandboxKey], bool]
    ) -> None:
        """`evict` queues a sandbox to be stopped. Call `has_left` when that is over, however it went."""
        self._context = context
        self._state = context.state
        self._evict = evict
        self._in_turn = in_turn
        self._lock = threading.Lock()
        self._line: dict[SandboxKey, tuple[Waiter, Turn]] = {}
        self._admitted: set[SandboxKey] = set()
        self._refused: set[SandboxKey] = set()
        self._leaving: set[SandboxKey] = set()
        self._stuck: dict[SandboxKey, float] = {}
        self._given: dict[SandboxKey, tuple[float, float]] = {}
        self._full_since: dict[SandboxKey, float] = {}

    @property
    def has_line(self) -> bool:
        return bool(self._line)

    @contextmanager
    def place(self, key: SandboxKey, turn: Turn, *, use: bool) -> Iterator[None]:
        """Counts the sandbox as running for the length of the block. Raises Postponed or TooManySandboxes."""
        if not key.is_browser:  # a browser shares its sandbox's place
            self._take(key, turn, use)
        try:
            yield
        finally:
            # The lock keeps this from falling between a listing and its use, which would leave the sandbox uncounted.
            with self._lock:
                self._admitted.discard(key)

    def _take(self, key: SandboxKey, turn: Turn, use: bool) -> None:
        with self._lock:
            if key not in self._admitted and key not in self._refused:
                self._line[key] = Waiter(key, use), turn
                self._arrange(asking=key)
            if key in self._line:
                raise Postponed("it waits for a place")
            if key not in self._admitted:
                self._refused.discard(key)
                raise TooManySandboxes(
                    f"{self._most} sandboxes are running and none can give way; stop one, or raise controller.maxContainers"
                )

    def give(self, key: SandboxKey) -> None:
        """Notes that a caller is about to use it."""
        now = time.monotonic()
        recent = {known: given for known, given in self._given.copy().items() if given[1] > now}
        self._given = recent | {key: (self._context.clock.now(), now + _KEPT_FOR_ITS_CALLER)}

    def has_left(self, key: SandboxKey, *, failed: bool) -> None:
        now = time.monotonic()
        self._stuck = {known: until for known, until in self._stuck.items() if until > now}
        self._stuck |= {key: now + _PASSED_OVER_FOR} if failed else {}
        self._leaving.discard(key)

    def is_in_line(self, key: SandboxKey) -> bool:
        return key in self._line

    def forget(self, key: SandboxKey) -> None:
        """Takes out a sandbox that no longer asks for a place."""
        if key in self._line or key in self._admitted or key in self._refused:
            with self._lock:
                self._line.pop(key, None)
                self._admitted.discard(key)
                self._refused.discard(key)
                self._full_since.pop(key, None)

    def arrange(self) -> None:
        """Gives out places. Call it whenever one may have come free."""
        with self._lock:
            try:
                if self._line:
                    self._arrange(asking=None)
            except (SandctlError, OSError):  # each waiting sync will meet the error itself, and report it
                for _, turn in self._line.values():
                    turn.wake()

    @property
    def _most(self) -> int:
        return int(self._state.applied.current().policy.controller["maxContainers"])

    def _arrange(self, asking: SandboxKey | None) -> None:
        # Every running sandbox has a record, so with few enough records there is no need to ask the engine.
        seating = self._seating() if self._state.records.number_over(self._most) else Seating([*self._line])
        now, uses = time.monotonic(), [key for key in seating.refuse if self._line[key][0].use]
        self._full_since = {key: self._full_since.get(key, now) for key in uses}
        seating.refuse = [key for key in seating.refuse if now >= self._full_since.get(key, 0) + _FULL_FOR]
        self._admitted.update(seating.admit)
        self._refused.update(seating.refuse)
        for key in (*seating.admit, *seating.refuse):
            _, turn = self._line.pop(key)
            self._full_since.pop(key, None)
            if key != asking:
                turn.wake()
        for key in seating.evict:
            self._leaving.add(key)
            self._evict(key)

    def _seating(self) -> Seating:
        state, leaving = self._state, self._leaving.copy()
        listed = self._context.engine.containers({labels.INSTANCE: state.instance.id}, stopped=False)
        up: defaultdict[SandboxKey, list[Container]] = defaultdict(list)
        for container in listed:
            up[state.key_of(labels.key_of(container))].append(container)
        running = {key: own for key, own in up.items() if any(c.phase == "current" for c in own)}
        line = [waiter for waiter, _ in self._line.values() if waiter.key not in running]
        # A probe for background work is slow, so it is made only to save somebody from a refusal.
        for probe in (False, True):
            ended = self._context.work.ended(listed, briefly=True) if probe else set()
            occupants = [Occupant(key, "arriving") for key in self._admitted - set(running)]
            for key, own in running.items():
                record = state.records.get(key) or Record(key)
                if not key.is_browser and record.orphaned_at is None:
                    standing = "leaving" if key in leaving else self._standing(record, own, ended)
                    occupants.append(Occupant(key, standing, record.idle_since or 0))
            if not (seating := seat(occupants, line, self._most)).refuse:
                break
        seating.admit += [key for key in self._line if key in running]
        return seating

    def _standing(self, record: Record, own: list[Container], ended: set[str]) -> Standing:
        """Work in a predecessor keeps a sandbox up too."""
        key, targets = record.key, self._state.applied.current().targets
        always_on = not key.is_spare and not targets.refusal(key) and targets.get(key).settings["alwaysOn"]
        if (
            always_on
            or time.monotonic() < self._stuck.get(key, 0)
            or any(self._context.work.busy(container, ended) for container in own)
        ):
            return "staying"
        given_at, until = self._given.get(key, (0, 0))
        if time.monotonic() < until and (record.last_used or 0) <= given_at:
            return "arriving"
        return "changing" if self._in_turn(key) else "idle"
