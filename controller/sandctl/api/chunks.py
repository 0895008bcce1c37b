"""What a caller gives as data, in pieces that can be streamed."""

import asyncio
import io
import os
import select
import stat
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

from sandctl.api.arguments import Data
from sandctl.core import Core
from sandctl.errors import InvalidArgument, WorkInterrupted
from sandctl.threads import interruptibly, start_thread
from sandctl.waiting import on_own_thread

T = TypeVar("T")
CHUNK = 256 * 1024
_IN_MEMORY = (bytes, bytearray, memoryview, str, io.BytesIO, io.StringIO, list, tuple)
_SELECTABLE = 1024
_LOOK_EVERY = 0.05


class Chunks:
    """Data as an async iterator. Data that is not in memory may block, so a thread reads each piece on demand.

    With `shared`, no more is read from a pipe or terminal once this is closed, so later input stays for its owner.
    """

    def __init__(self, data: Data, *, shared: bool = False) -> None:
        self._closed = threading.Event()
        self._pieces = chunks_of(data, self._closed if shared else None)
        self._may_block = type(data) not in _IN_MEMORY
        self._requests: SimpleQueue[Future[bytes | None] | None] = SimpleQueue()
        self._has_reader = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self._may_block:
            chunk = next(self._pieces, None)
        else:
            if not self._has_reader:
                start_thread("input", self._read_elsewhere)
                self._has_reader = True
            self._requests.put(request := Future[bytes | None]())
            chunk = await asyncio.wrap_future(request)
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def _read(self) -> None:
        while request := interruptibly(partial(self._requests.get, True), Empty):
            if request.set_running_or_notify_cancel():
                try:
                    request.set_result(next(self._pieces, None))
                except Exception as error:
                    request.set_exception(error)
                except BaseException as error:  # on the loop, it would end the loop
                    request.set_exception(WorkInterrupted(f"reading the data raised {type(error).__name__}"))
                    raise

    def _read_elsewhere(self) -> None:
        with suppress(BaseException):
            self._read()

    def read_here(self, core: Core, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `work`, and reads for it on this thread: an iterable may be tied to one, as a database's cursor is."""

        async def begin() -> asyncio.Task[None]:
            (task := asyncio.create_task(work())).add_done_callback(lambda _: self.close())
            return task

        async def end(task: asyncio.Task[None], *, cancel: bool) -> None:
            if cancel:
                task.cancel()
            await task

        if not self._may_block:
            core.run(work())
            return
        self._has_reader, task = True, None
        try:
            task = core.run(begin())
            self._read()
        except BaseException:
            if task:
                with suppress(Exception):
                    core.run(end(task, cancel=True))
            raise
        core.run(end(task, cancel=False))

    def close(self) -> None:
        self._closed.set()
        self._requests.put(None)


async def consume(chunks: AsyncGenerator[bytes, None], consumer: Callable[[Iterator[bytes]], T]) -> T:
    """Hands `chunks` to `consumer`, which may block and so gets a thread. If `chunks` fails, so does its iterator."""
    handed: SimpleQueue[bytes | Exception | None] = SimpleQueue()
    loop, wanted = asyncio.get_running_loop(), asyncio.Event()

    def taken() -> Iterator[bytes]:
        while isinstance(chunk := handed.get(), bytes):
            loop.call_soon_threadsafe(wanted.set)
            yield chunk
        if chunk:
            raise chunk

    work = on_own_thread("copy", lambda: consumer(taken()))
    work.add_done_callback(lambda _: wanted.set())
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                if work.done():
                    break
                wanted.clear()
                handed.put(chunk)
                await wanted.wait()
    except BaseException:
        handed.put(WorkInterrupted("the copy was cut short"))
        with suppress(Exception):
            await work
        raise
    handed.put(None)
    return await work


def chunks_of(data: Data, unwanted: threading.Event | None = None) -> Iterator[bytes]:
    """Splits `data` into pieces. Once `unwanted` is set, no more is read from a pipe or terminal."""
    if (
        unwanted
        and isinstance(pipe := getattr(data, "buffer", data), io.BufferedReader | io.FileIO)
        and _can_stall(pipe)
    ):
        return _from_pipe(pipe, unwanted)
    if isinstance(data, str):
        data = data.encode(errors="surrogateescape")
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data).cast("B")
        return (bytes(view[start : start + CHUNK]) for start in range(0, len(view), CHUNK))
    # `read1` gives what a pipe has now, where `read` would wait for a whole chunk.
    if read := getattr(data, "read1", None) or getattr(data, "read", None):
        return map(_as_bytes, iter(partial(_read_or_end, read), None))
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise InvalidArgument(
            f"data is bytes, text, an open file or an iterable of bytes, not {type(data).__name__}"
        )
    return map(_as_bytes, data)


def _can_stall(file: io.IOBase) -> bool:
    with suppress(OSError):
        return file.isatty() or stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
    return False


def _from_pipe(pipe: io.BufferedReader | io.FileIO, unwanted: threading.Event) -> Iterator[bytes]:
    descriptor, read = pipe.fileno(), getattr(pipe, "read1", pipe.read)
    # Read the file object's own buffer first, since `select` can't see what that holds.
    was_blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:
        buffered = read(8 * CHUNK)
    finally:
        os.set_blocking(descriptor, was_blocking)
    yield buffered or b""
    while not unwanted.is_set():
        if _has_input(descriptor) and not unwanted.is_set():
            if not (data := read(CHUNK)):
                return
            yield data


def _has_input(descriptor: int) -> bool:
    # On macOS only `select` works on a terminal, but `select` can't take a high descriptor on any system.
    if descriptor < _SELECTABLE:
        return bool(select.select([descriptor], [], [], _LOOK_EVERY)[0])
    (waiting := select.poll()).register(descriptor, select.POLLIN)
    return bool(waiting.poll(_LOOK_EVERY * 1000))


def _read_or_end(read: Callable[[int], bytes]) -> bytes | None:
    return read(CHUNK) or None


def _as_bytes(chunk: object) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode(errors="surrogateescape")
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise InvalidArgument(f"each piece of data must be bytes, not {type(chunk).__name__}")
    return bytes(chunk)
