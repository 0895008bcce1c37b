"""A queue of keys. Repeats merge, a key is in one turn at a time, and a deadline is a delayed entry.

It lives on an event loop. Each lane has places of its own, so that slow turns in one hold up no other.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
L = TypeVar("L", bound=Hashable)


class WorkQueue(Generic[K, L]):
    def __init__(
        self, lanes: Sequence[L], places: Callable[[L], int], turn: Callable[[K, L], Awaitable[None]]
    ) -> None:
        """A key that is ready in two lanes goes to the earlier one first."""
        self.after_turn: Callable[[], None] = lambda: None
        self._places = places
        self._turn = turn
        self._loop = asyncio.get_running_loop()
        self._ready = {lane: OrderedDict[K, None]() for lane in lanes}
        self._delayed: dict[tuple[K, L], asyncio.TimerHandle] = {}
        self._in_turn: dict[K, asyncio.Task[None]] = {}
        self._placed: dict[K, L] = {}
        self._paused = False

    @property
    def idle(self) -> bool:
        return not self._in_turn and not any(self._ready.values())

    def has_waiting(self, *lanes: L) -> bool:
        return any(self._ready[lane] for lane in lanes)

    def in_turn(self, key: K) -> bool:
        """Any thread may call this."""
        return key in self._in_turn

    def add(self, key: K, lane: L, delay: float = 0, *, postpone: bool = False) -> None:
        """Queues the key.

        If it is in a turn now, it gets another afterwards. If it is already delayed, the earlier time wins, unless
        `postpone` is set.
        """
        entry, due = (key, lane), self._loop.time() + delay
        if earlier := self._delayed.get(entry):
            if earlier.when() <= due and delay and not postpone:
                return
            self._delayed.pop(entry).cancel()
        if self._paused:
            return
        if delay > 0:
            self._delayed[entry] = self._loop.call_at(due, self.add, key, lane)
        else:
            self._ready[lane][key] = None
            self._fill()

    def is_delayed(self, key: K, lane: L) -> bool:
        return (key, lane) in self._delayed

    def step_aside(self, key: K) -> None:
        """Gives the key's place to another key while its turn goes on.

        This is for a turn that is about to wait a long time.
        """
        self._placed.pop(key, None)
        self._fill()

    def _fill(self) -> None:
        taken = Counter(self._placed.values())
        for lane, ready in self._ready.items():
            while not self._paused and taken[lane] < self._places(lane):
                if (key := next((key for key in ready if key not in self._in_turn), None)) is None:
                    break
                del ready[key]
                taken[lane] += 1
                self._placed[key] = lane
                self._in_turn[key] = self._loop.create_task(self._take_turn(key, lane))

    async def _take_turn(self, key: K, lane: L) -> None:
        try:
            await self._turn(key, lane)
        finally:
            del self._in_turn[key]
            self.step_aside(key)
            self.after_turn()

    async def drain(self, patience: float) -> None:
        """Starts no further turn, and waits for those that have begun."""
        self._paused = True
        while self._delayed:
            self._delayed.popitem()[1].cancel()
        if self._in_turn:
            await asyncio.wait(self._in_turn.values(), timeout=patience)
