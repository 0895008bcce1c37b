"""Each call is written once, as a coroutine for the core's loop. These give it its two public forms."""

import asyncio
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from sandctl.core import Core
from sandctl.errors import ManagerClosed

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")
H = TypeVar("H", bound="Handle")
Method = Callable[Concatenate[H, P], Coroutine[Any, Any, R]]


class Handle:
    _core: Core

    def _note_caller(self) -> None:
        """A hook that runs on the caller's own loop as each call begins."""


class BlockingHandle(Generic[H]):
    def _stand_for(self, handle: H) -> None:
        self._handle = handle
        self._core = handle._core


def on_core(method: Method[H, P, R]) -> Method[H, P, R]:
    """Lets a method be awaited on any loop, while it runs on the core's. Cancelling it ends what it started."""

    @functools.wraps(method)
    async def call(self: H, /, *arguments: P.args, **options: P.kwargs) -> R:
        self._note_caller()
        return await self._core.awaited(method(self, *arguments, **options))

    return call


def blocking(method: Method[H, P, R]) -> Callable[Concatenate[Any, P], R]:
    """Makes a blocking method, which any thread may call, from a handle's coroutine."""
    return blocking_as(method, lambda result: result)


def blocking_as(method: Method[H, P, R], wrap: Callable[[R], W]) -> Callable[Concatenate[Any, P], W]:
    written: Method[H, P, R] = inspect.unwrap(method)

    @functools.wraps(written, assigned=("__name__", "__doc__"))
    def call(self: BlockingHandle[H], /, *arguments: P.args, **options: P.kwargs) -> W:
        return wrap(self._core.run(written(self._handle, *arguments, **options)))

    return call


async def clean_up(core: Core, work: Coroutine[Any, Any, None]) -> None:
    """Runs `work` to its end, even if the caller is cancelled. A closed manager has nothing left to clean up."""

    async def unless_closed() -> None:
        with suppress(ManagerClosed):
            await core.awaited(work)

    await asyncio.shield(unless_closed())


class AsyncClosing(Handle, ABC):
    """Something that holds on to the sandbox until it is closed."""

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...

    async def _opened(self) -> Self:
        """Opens this from any loop. If the caller is cancelled, however late, nothing is left open."""
        try:
            await self._core.awaited(self._open())
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        await clean_up(self._core, self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


C = TypeVar("C", bound=AsyncClosing)


class BlockingClosing(BlockingHandle[C]):
    def close(self) -> None:
        with suppress(ManagerClosed):
            self._core.run(self._handle._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
