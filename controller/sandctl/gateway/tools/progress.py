"""Carries a call's progress to its client, without ever making the tool wait for that client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

Report = Callable[[float, float | None, str | None], Awaitable[None]]
"""Takes the progress so far, the total and a message."""
_MOST_WAITING = 64


@asynccontextmanager
async def relayed(send: Report) -> AsyncIterator[Report]:
    """Sends reports in order, and before the call's result. A client that lags misses the oldest ones."""
    waiting = deque[tuple[float, float | None, str | None]](maxlen=_MOST_WAITING)
    sending: asyncio.Task[None] | None = None
    over = False

    async def drain() -> None:
        while waiting:
            await send(*waiting.popleft())

    async def report(progress: float, total: float | None, message: str | None) -> None:
        nonlocal sending
        waiting.append((progress, total, message))
        if not over and (sending is None or sending.done()):
            sending = asyncio.create_task(drain())

    try:
        yield report
        if sending:
            await sending
    finally:
        over = True
        if sending:
            sending.cancel()
