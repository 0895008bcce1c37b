"""Carries a cancelled task's wish to the thread that is doing its call."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from sandctl.errors import WorkInterrupted

T = TypeVar("T")


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._endings: list[Callable[[], None]] = []
        self.requested = False

    def on_cancel(self, end: Callable[[], None]) -> None:
        with self._lock:
            self._endings.append(end)
        if self.requested:
            end()

    def cancel(self) -> None:
        with self._lock:
            self.requested, endings = True, list(self._endings)
        for end in endings:
            end()


current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def check() -> None:
    if (cancellation := current.get()) and cancellation.requested:
        raise WorkInterrupted("the call was cancelled")


def checked(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        check()
        yield item
