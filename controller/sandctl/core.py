"""The event loop that all of a process's calls to one instance run on, and the two ways onto it.

Engines' clients and the disk block, so work with them goes to a few threads.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

from sandctl.errors import ManagerClosed
from sandctl.threads import interruptibly, start_thread

P = ParamSpec("P")
T = TypeVar("T")
_MOST_THREADS = 6
_IDLE_THREAD_LIFE = 5.0
_CLOSING_PATIENCE = 10.0


class Core:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._closed = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads = self._idle_threads = 0

    def require_open(self) -> None:
        if os.getpid() != self._pid:
            raise ManagerClosed("this manager was opened before a fork; open one in each process")
        if self._closed:
            raise ManagerClosed("the manager is closed; open another")

    @property
    def is_running(self) -> bool:
        return self._loop is not None and not self._closed

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop, which is started on first need."""
        self.require_open()
        with self._changed:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                self._thread = start_thread("core", partial(_run_until_stopped, loop))
                self._loop = loop
            return self._loop

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the work and waits for it, from any thread but the loop's.

        On Ctrl-C it cancels the work, and waits for that to clean up.
        """
        future, cancel = self._submit(work)
        try:
            interruptibly(future.exception)
            return future.result()
        except BaseException:
            if not future.done():
                cancel()
                concurrent.futures.wait([future], _CLOSING_PATIENCE)
            raise

    async def awaited(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits the work from any loop.

        If the caller is cancelled, it cancels the work, and waits for that to clean up.
        """
        if asyncio.get_running_loop() is self._loop and os.getpid() == self._pid:
            return await work
        future, cancel = self._submit(work)
        ours = asyncio.wrap_future(future)
        try:
            return await asyncio.shield(ours)
        except asyncio.CancelledError:
            cancel()
            with suppress(Exception):
                await asyncio.shield(ours)
            raise

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        """Starts the work from any thread, and does not wait for it. Once the core is closed, the work is dropped."""
        with suppress(ManagerClosed):
            self._submit(work)

    def _submit(
        self, work: Coroutine[Any, Any, T]
    ) -> tuple[concurrent.futures.Future[T], Callable[[], None]]:
        future = concurrent.futures.Future[T]()
        future.set_running_or_notify_cancel()
        started: list[asyncio.Task[T]] = []

        def begin() -> None:
            started.append(task := loop.create_task(work))
            self._tasks.add(task)
            task.add_done_callback(settle)

        def settle(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if task.cancelled():
                future.set_exception(ManagerClosed("the manager was closed during the call"))
            elif error := task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())

        def cancel() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: started[0].cancel())

        try:
            self.require_open()  # before the lock, which a fork may have copied as held
            with self._changed:
                (loop := self.loop).call_soon_threadsafe(begin)
        except BaseException:
            work.close()
            raise
        return future, cancel

    async def blocking(self, call: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        """Runs a call on one of the core's threads.

        The call must block only for a bounded time. If this is cancelled, a call that has begun goes on.
        """
        future = concurrent.futures.Future[T]()
        with self._changed:
            self._jobs.append(
                partial(_settle, future, partial(copy_context().run, call, *arguments, **options))
            )
            self._changed.notify()
            if len(self._jobs) > self._idle_threads and self._threads < _MOST_THREADS:
                with suppress(OSError):
                    start_thread("blocking", self._work)
                    self._threads += 1
            stranded = None if self._threads else self._jobs.pop()
        if stranded:  # no thread can be started, such as while Python exits
            stranded()
        return await asyncio.wrap_future(future)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._idle_threads += 1
                self._changed.wait_for(lambda: self._jobs or self._closed, _IDLE_THREAD_LIFE)
                self._idle_threads -= 1
                if not self._jobs:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            job()
            del job  # or its result would live as long as this thread waits

    def close(self) -> None:
        """Cancels whatever still runs on it."""
        with self._changed:
            was_open, self._closed = not self._closed, True
            self._changed.notify_all()
        if was_open and self._loop and self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join(_CLOSING_PATIENCE + 1)


def _settle(future: concurrent.futures.Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=_CLOSING_PATIENCE))
        loop.run_until_complete(loop.shutdown_asyncgens())
    finally:
        loop.close()
