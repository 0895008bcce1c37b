"""Tells the watcher when something goes from the socket folder of a sandbox that is up. For Linux.

There each watched folder uses up one of the user's inotify watches. watchdog would either watch those of stopped
sandboxes too, or start threads for each folder.
"""

import asyncio
import ctypes
import os
import struct
from collections.abc import Callable
from contextlib import suppress

from sandctl.reporting import Reporter

_MOVED_FROM, _DELETE, _DELETE_SELF, _MOVE_SELF = 0x40, 0x200, 0x400, 0x800
_EVENT = struct.Struct("iIII")


class LossTrigger:
    """It is made and closed on the loop, and `on_loss` is called there, with the folder."""

    def __init__(self, on_loss: Callable[[str], None], reporter: Reporter) -> None:
        self._on_loss = on_loss
        self._reporter = reporter
        self._loop = asyncio.get_running_loop()
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._watches: dict[str, int] = {}
        self._descriptor = -1
        self._has_warned = False

    def watch(self, folder: str, wanted: bool) -> None:
        """Starts or stops watching the folder. Only one thread may call this at a time."""
        if (before := self._watches.pop(folder, None)) is not None:
            self._libc.inotify_rm_watch(self._descriptor, before)
        if not wanted:
            return
        try:
            if self._descriptor < 0:
                self._descriptor = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
                self._loop.call_soon_threadsafe(self._listen)
            mask = _MOVED_FROM | _DELETE | _DELETE_SELF | _MOVE_SELF
            self._watches[folder] = _checked(
                self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), mask)
            )
        except FileNotFoundError:  # serving it fails too, and that is reported
            pass
        except OSError as error:
            if not self._has_warned:
                self._reporter.warning(
                    "can't watch a folder; changes there wait for the resync", path=folder, error=str(error)
                )
            self._has_warned = True

    def _listen(self) -> None:
        if self._descriptor >= 0:
            self._loop.add_reader(self._descriptor, self._read)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            events, struck = os.read(self._descriptor, 65536), set()
            while events:
                watch, _, _, length = _EVENT.unpack_from(events)
                name, events = events[_EVENT.size :][:length], events[_EVENT.size + length :]
                if not name.startswith(b".new-"):
                    struck.add(watch)
            for folder, watch in self._watches.copy().items():
                if struck & {watch, -1}:  # a watch of -1 means that events were dropped
                    self._on_loss(folder)

    def close(self) -> None:
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
