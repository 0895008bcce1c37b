"""An event loop that shares its time equally between sandboxes, however many connections each has."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

_BETWEEN_POLLS = 0.001


class Share:
    """One sandbox's steps that are ready to run, and the processor time that it has had."""

    def __init__(self) -> None:
        self.ready: deque[asyncio.Handle] = deque()
        self.used = 0.0


whose: ContextVar[Share | None] = ContextVar("whose", default=None)
"""A task sets this to run in that sandbox's turns. The tasks that it starts inherit it."""


class FairLoop(asyncio.SelectorEventLoop):
    """The sandbox that has had the least time goes next. Its own steps keep their order."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[Share] = []
        self._least_used = 0.0

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        share = whose.get() if context is None else context.get(whose)
        if share is None:
            return super().call_soon(callback, *args, context=context)
        if not share.ready:
            if not self._waiting:
                super().call_soon(self._give_turns, context=Context())
            share.used = max(share.used, self._least_used)  # time spent idle can't be saved up
            self._waiting.append(share)
        share.ready.append(step := asyncio.Handle(callback, args, self, context))
        return step

    def _give_turns(self) -> None:
        began = now = time.thread_time()
        while self._waiting and now < began + _BETWEEN_POLLS:
            share = min(self._waiting, key=lambda share: share.used)
            self._least_used = share.used
            # It stays queued while it runs, so that the steps that it adds don't list its sandbox twice.
            if not share.ready[0].cancelled():
                share.ready[0]._run()
            share.ready.popleft()
            if not share.ready:
                self._waiting.remove(share)
            before, now = now, time.thread_time()
            share.used += now - before
        if self._waiting:
            super().call_soon(self._give_turns, context=Context())
