"""Work on a sandbox's files, which may take any time: it gets a thread, shows progress, and can be cancelled."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import closing
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from sandctl.errors import ManagerClosed
from sandctl.reconcile.context import Context
from sandctl.trees.progress import Progress
from sandctl.waiting import on_own_thread

T = TypeVar("T")
_LETTING_GO = 3.0


async def long_work(context: Context, subject: str, work: Callable[[Progress], T]) -> T:
    """Runs `work` on a thread.

    A caller that is cancelled waits briefly for the work to release what it holds. The wait is limited, since the work
    may be stuck on a pipe.
    """
    cancelled = threading.Event()

    def check() -> None:
        if cancelled.is_set() or context.closing.is_set():
            raise ManagerClosed("the manager was closed during the call")

    def run() -> T:
        with closing(Progress(context.reporter, subject, check)) as progress:
            return work(progress)

    running = on_own_thread("files", partial(copy_context().run, run))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        running.add_done_callback(lambda _: running.exception())
        await asyncio.wait([running], timeout=_LETTING_GO)
        raise
