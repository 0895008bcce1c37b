"""Keeps the memory of sandctl's long-lived processes flat. The library leaves its host's settings alone."""

import ctypes
import gc
import os

_M_ARENA_MAX = -8


def prepare_for_long_run() -> None:
    """Call it before any thread starts."""
    # The command line's start-up makes collections rare, which suits only a short command.
    gc.set_threshold(2_000)
    # glibc gives threads heaps of their own, and what is freed in one is of no use to the others.
    # Python's threads take turns, so they gain nothing by it.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt") and "MALLOC_ARENA_MAX" not in os.environ:
        libc.mallopt(_M_ARENA_MAX, 1)
