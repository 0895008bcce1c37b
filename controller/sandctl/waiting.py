"""Ways for coroutines on one loop to wait: for a condition, for shared work, for a socket and for a thread."""

import asyncio
import concurrent.futures
import socket
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

from sandctl.threads import start_thread

T = TypeVar("T")


class Changes:
    """A condition variable that needs no lock, so that a callback can notify it."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], patience: float | None = None) -> bool:
        """Whether it came to hold within `patience` seconds."""
        if condition():
            return True
        loop, expired = asyncio.get_running_loop(), False

        def expire() -> None:
            nonlocal expired
            expired = True
            self.notify()

        timer = None if patience is None else loop.call_later(patience, expire)
        try:
            while not (condition() or expired):
                self._waiters.append(waiter := loop.create_future())
                await waiter
        finally:
            if timer:
                timer.cancel()
        return bool(condition())


class Shared(Generic[T]):
    """Callers who want the same thing at once wait for one attempt."""

    def __init__(self, *, outlives_callers: bool = True) -> None:
        """Unless it `outlives_callers`, an attempt is cancelled when the last of them is."""
        self._outlives_callers = outlives_callers
        self._attempts: dict[object, asyncio.Task[T]] = {}
        self._callers: Counter[asyncio.Task[T]] = Counter()

    def begin(self, name: object, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        def forget(attempt: asyncio.Task[T]) -> None:
            if self._attempts.get(name) is attempt:
                del self._attempts[name]
            if not attempt.cancelled():
                attempt.exception()  # or asyncio logs it, where nobody waits any more

        if (attempt := self._attempts.get(name)) is None or attempt.done() or attempt.cancelling():
            attempt = self._attempts[name] = asyncio.create_task(work())
            attempt.add_done_callback(forget)
        return attempt

    async def result(self, name: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._callers[attempt := self.begin(name, work)] += 1
        try:
            return await asyncio.shield(attempt)
        finally:
            self._callers[attempt] -= 1
            if not self._callers[attempt]:
                del self._callers[attempt]
                if not self._outlives_callers:
                    attempt.cancel()


class KeptRead(Generic[T]):
    """A read that goes on when its caller stops waiting, since cancelling it would end the stream that it reads from."""

    def __init__(self) -> None:
        self._reading: asyncio.Task[T] | None = None

    async def next(self, read: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._reading = self._reading or asyncio.create_task(read())
        await asyncio.wait([self._reading])
        reading, self._reading = self._reading, None
        return reading.result()


async def _ready(descriptor: int, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    add(descriptor, (ready := asyncio.Event()).set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


async def readable(connection: socket.socket) -> None:
    """Waits until the socket has something to read, and reads none of it."""
    loop = asyncio.get_running_loop()
    await _ready(connection.fileno(), loop.add_reader, loop.remove_reader)


async def writable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(connection.fileno(), loop.add_writer, loop.remove_writer)


async def next_connection(listener: socket.socket, retry_after: float) -> socket.socket:
    while True:
        with suppress(OSError):  # most likely a shortage of descriptors, which may pass
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        await asyncio.sleep(retry_after)


def call_on_loop(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *arguments: object) -> None:
    """Schedules the call from any thread. If the loop has closed, the call is dropped."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(call, *arguments)


def on_own_thread(name: str, call: Callable[[], T]) -> asyncio.Future[T]:
    """For a call that may block for any time, and so must not take one of the core's few threads."""
    outcome = concurrent.futures.Future[T]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    outcome.set_running_or_notify_cancel()
    start_thread(name, run)
    return asyncio.wrap_future(outcome)
