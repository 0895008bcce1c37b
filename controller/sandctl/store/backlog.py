"""Writes that nobody waits for. One thread stores them in batches, and ends when none have come for a while."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sandctl.threads import start_thread

Values = Sequence[Any] | dict[str, Any]
Write = tuple[str, Values]
LONGEST = 10_000
"""Beyond this many, the oldest are dropped."""
FLUSH_SECONDS = 2.0
_GATHERING_SECONDS = 0.02
_IDLE_SECONDS = 5.0


class Backlog:
    """`store` returns False to be given the same writes again."""

    def __init__(self, path: str, store: Callable[[list[Write]], bool]) -> None:
        self.path = path
        self._store = store
        self.start_afresh()

    def start_afresh(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[Write] = deque(maxlen=LONGEST)
        self._added = self._settled = self._awaited = 0
        self._thread: threading.Thread | None = None

    def add(self, write: Write) -> None:
        with self._changed:
            self._waiting.append(write)
            self._added += 1
            if len(self._waiting) == 1 or self._thread is None:
                self._wake()

    def flush(self, timeout: float) -> bool:
        with self._changed:
            if self._settled == self._added:
                return True
            awaited = self._awaited = self._added
            self._wake()
            return self._changed.wait_for(lambda: self._settled >= awaited, timeout)

    def close(self) -> None:
        """What can't be stored in time is dropped."""
        self.flush(FLUSH_SECONDS)
        with self._changed:
            thread, self._thread, self._settled = self._thread, None, self._added
            self._waiting.clear()
            self._changed.notify_all()
        if thread and thread is not threading.current_thread():
            thread.join(FLUSH_SECONDS)

    def _wake(self) -> None:
        if self._thread is None:
            with suppress(OSError):  # the next write tries again
                self._thread = start_thread("store", self._work)
            _in_use[id(self)] = self
        self._changed.notify_all()

    def _work(self) -> None:
        def dismissed() -> bool:
            return self._thread is not threading.current_thread()

        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiting or dismissed(), _IDLE_SECONDS):
                    self._thread = None
                self._changed.wait_for(
                    lambda: self._awaited > self._settled or dismissed(), _GATHERING_SECONDS
                )
                if dismissed():
                    return
                batch, taken = list(self._waiting), self._added
                self._waiting.clear()
            stored = self._store(batch)
            with self._changed:
                if stored:
                    self._settled = max(self._settled, taken)
                    self._changed.notify_all()
                elif not dismissed():
                    self._waiting = deque([*batch, *self._waiting], maxlen=LONGEST)


_in_use: "weakref.WeakValueDictionary[int, Backlog]" = weakref.WeakValueDictionary()


def backlogs() -> list[Backlog]:
    """Every backlog that this process has used."""
    return [backlog for reference in _in_use.valuerefs() if (backlog := reference())]


def _flush_at_exit() -> None:
    for backlog in backlogs():
        backlog.flush(FLUSH_SECONDS)


def _leave_to_parent() -> None:
    for backlog in backlogs():
        backlog.start_afresh()


atexit.register(_flush_at_exit)
os.register_at_fork(after_in_child=_leave_to_parent)
