"""Runs jobs on threads, a bounded number at once, in the order they came."""

import errno
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
_local = threading.local()


def step_aside() -> None:
    """For a job about to wait on something slow: lets the next one start. Elsewhere it does nothing."""
    leave, _local.leave = getattr(_local, "leave", None), None
    if leave is not None:
        leave()


class Jobs:
    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._changed = threading.Condition()
        self._waiting: deque[tuple[str, Callable[[], Any], Future[Any]]] = deque()
        self._unfinished: Counter[str] = Counter()
        self._places_taken = 0

    def has(self, name: str) -> bool:
        with self._changed:
            return name in self._unfinished

    def submit(self, name: str, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._changed:
            self._unfinished[name] += 1
            self._waiting.append((name, job, future))
        self._fill()
        return future

    def _run(self, name: str, job: Callable[[], T], future: "Future[T]") -> None:
        _local.leave = self._leave
        try:
            settle = partial(future.set_result, job())
        except Exception as error:
            settle = partial(future.set_exception, error)
        step_aside()
        self._finish(name)
        settle()

    def _finish(self, name: str) -> None:
        with self._changed:
            self._unfinished -= Counter([name])
            self._changed.notify_all()

    def _leave(self) -> None:
        with self._changed:
            self._places_taken -= 1
        self._fill()

    def _fill(self) -> None:
        failed = []
        with self._changed:
            while self._waiting and self._places_taken < self._limit():
                entry = self._waiting.popleft()
                try:
                    threading.Thread(target=self._run, args=entry, name="sandctl-job", daemon=True).start()
                    self._places_taken += 1
                except RuntimeError:
                    failed.append(entry)
        for name, _, future in failed:  # outside the lock, since a future calls back
            self._finish(name)
            future.set_exception(
                OSError(errno.EAGAIN, "can't start a thread; raise this process's limit of tasks")
            )

    def wait(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, timeout)
