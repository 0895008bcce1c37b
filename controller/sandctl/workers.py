"""Threads for blocking calls, which end when they have had nothing to do for a while."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import ParamSpec, TypeVar

from sandctl.threads import start_thread

P = ParamSpec("P")
T = TypeVar("T")
_IDLE_THREAD_LIFE = 5.0


class Workers(Executor):
    """ThreadPoolExecutor would keep each thread for good, and a watcher has workers for every container."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads = self._idle_threads = 0
        self._is_dismissed = False

    def submit(self, call: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Future[T]:
        """Raises OSError if there is no thread, and none can be started."""
        future = Future[T]()
        with self._changed:
            if len(self._jobs) >= self._idle_threads and self._threads < self._most:
                try:
                    start_thread(self._name, self._work)
                    self._threads += 1
                except OSError:
                    if not self._threads:
                        raise
            self._jobs.append(partial(_settle, future, partial(call, *arguments, **options)))
            self._changed.notify()
        return future

    def dismiss(self) -> None:
        """From now on, a thread ends as soon as it has nothing to do."""
        with self._changed:
            self._is_dismissed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._idle_threads += 1
                self._changed.wait_for(lambda: self._jobs or self._is_dismissed, _IDLE_THREAD_LIFE)
                self._idle_threads -= 1
                if not self._jobs:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            job()
            del job  # or its result would live as long as this thread waits


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
