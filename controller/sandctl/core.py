"""The event loop that all of a process's calls to one instance run on, and the two ways onto it.

Engines' clients and the disk block, so work with them goes to a few threads.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

from sandctl.errors import ManagerClosed
from sandctl.threads import interruptibly, start_thread
from sandctl.workers import Workers

P = ParamSpec("P")
T = TypeVar("T")
_MOST_THREADS = 6
_CLOSING_PATIENCE = 10.0


class Core:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._closed = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._workers = Workers("blocking", _MOST_THREADS)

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
        with self._lock:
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
            with self._lock:
                (loop := self.loop).call_soon_threadsafe(begin)
        except BaseException:
            work.close()
            raise
        return future, cancel

    async def blocking(self, call: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        """Runs a call on one of the core's threads.

        The call must block only for a bounded time. If this is cancelled, a call that has begun goes on.
        """
        job = partial(copy_context().run, call, *arguments, **options)
        try:
            future = self._workers.submit(job)
        except OSError:  # no thread can be started, such as while Python exits
            return job()
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Cancels whatever still runs on it."""
        with self._lock:
            was_open, self._closed = not self._closed, True
        self._workers.dismiss()
        if was_open and self._loop and self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join(_CLOSING_PATIENCE + 1)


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
