"""The one place where sandctl starts a thread, and how the main thread waits for others."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")
_LOOK_FOR_SIGNALS = 0.5


def interruptibly(wait: Callable[[float], T], impatience: type[Exception] = TimeoutError) -> T:
    """Repeats a timed `wait` until it no longer raises `impatience`.

    The system may give Ctrl-C or SIGTERM to any thread, and Python acts on it only when the main one next wakes.
    """
    while True:
        with suppress(impatience):
            return wait(_LOOK_FOR_SIGNALS)


def start_thread(name: str, run: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread. Raises OSError if the process can have no more threads."""
    thread = threading.Thread(target=run, name=f"sandctl-{name}", daemon=True)
    with needing_a_thread():
        thread.start()
    return thread


@contextmanager
def needing_a_thread() -> Iterator[None]:
    """Turns a failure to start a thread into an OSError.

    It also suits a library's call that starts threads of its own.
    """
    try:
        yield
    except RuntimeError:
        raise OSError(errno.EAGAIN, "can't start a thread; raise this process's limit of tasks") from None
