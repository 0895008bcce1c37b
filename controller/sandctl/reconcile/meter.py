"""Enforces running sandboxes' `disk` limits. The watcher does this, or else each process that uses the sandboxes.

Counting a tree is slow, and asking how full its disk is costs nothing. So a sandbox is counted once its disk has lost
as much room as the sandbox had left, and otherwise only now and then.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sandctl.ids import ContainerId
from sandctl.reconcile.context import Context
from sandctl.store.notes import DiskNote
from sandctl.store.records import Retirement
from sandctl.waiting import on_own_thread
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.units import format_size

_TICK, _HURRIED_TICK = 0.2, 0.05
# Seconds between counts: ordinarily, and for a busy sandbox whose free space can't be seen because the engine has its
# disk.
_ROUTINE, _WHILE_BUSY = 10.0, 0.5
_ROUTINE_REST = 20
_AT_ONCE = 3
SLACK = 1024 * 1024
"""What a sandbox that is over its limit may still add, so that small files can be saved."""
_STRIKES_FOR_ALL_WORK, _STRIKES_FOR_CONTAINER, _STRIKES_LAST = 3, 4, 60.0


@dataclass
class _Gauge:
    """One sandbox's readings.

    `taken` is the room that its disk has lost since the last count, and `took` is how many seconds that count took.
    """

    containers: dict[ContainerId, Callable[[], bool]] = field(default_factory=dict)
    folder: str | None = None
    room: tuple[int, int] | None = None
    taken: int = 0
    used: int = 0
    is_due: bool = False
    counted_at: float = float("-inf")
    took: float = 0
    has_complained: bool = False


class Meter:
    """Runs on the core's loop. It calls `tend` to have a sandbox synced."""

    def __init__(self, context: Context, tend: Callable[[SandboxKey], None]) -> None:
        self._context = context
        self._state = context.state
        self._tend = tend
        self._gauges: dict[SandboxKey, _Gauge] = {}
        self._counting: set[SandboxKey] = set()
        self._task: asyncio.Task[None] | None = None

    def _limit(self, key: SandboxKey) -> int:
        targets = self._state.applied.current().targets
        return 0 if targets.refusal(key) else targets.get(key).spec.disk

    def watch(self, key: SandboxKey, container_id: ContainerId, is_wanted: Callable[[], bool]) -> None:
        if self._limit(key):
            self._gauges.setdefault(key, _Gauge()).containers[container_id] = is_wanted
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        while self._gauges:
            is_hurried = False
            for key, gauge in sorted(self._gauges.items(), key=lambda item: item[1].counted_at):
                with suppress(SandctlError, OSError):  # the next call to the sandbox says what is wrong
                    is_hurried |= self._look(key, gauge)
            await asyncio.sleep(_HURRIED_TICK if is_hurried else _TICK)

    def _look(self, key: SandboxKey, gauge: _Gauge) -> bool:
        """Starts a count if one is due. Returns whether the sandbox's disk is filling."""
        from sandctl.reconcile.contents import disk

        gauge.containers = {one: is_wanted for one, is_wanted in gauge.containers.items() if is_wanted()}
        if not (gauge.containers and (limit := self._limit(key))):
            del self._gauges[key]
            return False
        room = disk.room_left(gauge.folder) if gauge.folder else None
        gauge.taken, gauge.room = gauge.taken + (lost := disk.taken_between(gauge.room, room)), room
        if room:
            is_urgent, rest = (
                gauge.taken > max(limit - gauge.used, SLACK),
                gauge.took * (gauge.used <= limit),
            )
        else:
            is_urgent, rest = gauge.used > limit or self._is_busy(gauge), max(_WHILE_BUSY, 2 * gauge.took)
        rest = rest if is_urgent else max(_ROUTINE, _ROUTINE_REST * gauge.took)
        rest = 0 if gauge.is_due else rest
        has_a_turn = key not in self._counting and len(self._counting) < _AT_ONCE * (1 + is_urgent)
        if has_a_turn and time.monotonic() >= gauge.counted_at + rest:
            gauge.taken = 0
            counting = on_own_thread("disk", partial(self._count, key, gauge, limit))
            counting.add_done_callback(partial(self._counted, key, gauge))
            self._counting.add(key)
        return lost > SLACK

    def _is_busy(self, gauge: _Gauge) -> bool:
        locks, processes = self._state.locks, self._state.processes
        return any(processes.marked(one) or locks.lease(one).held_shared() for one in gauge.containers)

    def _counted(self, key: SandboxKey, gauge: _Gauge, counting: asyncio.Future[bool]) -> None:
        self._counting.discard(key)
        gauge.counted_at = time.monotonic()
        if not counting.cancelled() and not counting.exception() and counting.result():
            self._tend(key)

    def _count(self, key: SandboxKey, gauge: _Gauge, limit: int) -> bool:
        """Counts the sandbox's files. Returns whether its containers must be replaced."""
        from sandctl.reconcile.contents import disk

        context, containers, began = self._context, list(gauge.containers), time.monotonic()
        gauge.folder, gauge.is_due = disk.folder_to_watch(context, key), False
        gauge.room = gauge.room or (disk.room_left(gauge.folder) if gauge.folder else None)
        note = disk.measure_and_note(context, key, containers[-1])
        gauge.took = time.monotonic() - began
        if note is None:
            if not gauge.has_complained and context.engine.inspect(containers[-1]).status == "running":
                gauge.has_complained = True
                context.reporter.warning("its files can't be counted, so disk is not enforced", sandbox=key)
            return False
        gauge.is_due, gauge.used = gauge.used <= limit < note.used, note.used
        # Only growth past the limit ends work. The writer may have finished, and what runs now may be making room.
        if note.least is None or note.used <= note.least + SLACK:
            return False
        gauge.is_due = True
        return self._end_work(key, containers, note, limit)

    def _end_work(self, key: SandboxKey, containers: list[ContainerId], note: DiskNote, limit: int) -> bool:
        from sandctl.reconcile.contents import disk

        context, now = self._context, self._context.clock.now()
        reason = f"its files went on growing past disk ({format_size(limit)})"
        strikes = 1 + note.strikes * (time.time() < note.ended_at + _STRIKES_LAST)
        # The note is written first, so that the interrupted work can report why it was ended.
        self._state.notes.write(key, DiskNote(note.used, time.time(), strikes % _STRIKES_FOR_CONTAINER))
        for container_id in containers:
            if strikes == _STRIKES_FOR_CONTAINER:
                self._state.records.retire(container_id, Retirement(0, True, reason), now)
            else:
                disk.end_writers(context, container_id, everything=strikes == _STRIKES_FOR_ALL_WORK)
        # A caller may have counted the files while the work was still writing.
        if (since := self._state.notes.disk(key)) and since.least:
            self._state.notes.write(key, replace(since, least=None))
        self._state.events.add(now, "action", key, "end work", "done", reason=reason)
        context.reporter.warning("running work was ended", sandbox=key, reason=reason)
        return strikes == _STRIKES_FOR_CONTAINER
