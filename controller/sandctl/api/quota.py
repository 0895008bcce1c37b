"""Applies the `disk` limit to one call. The meter ends long work that passes it; this catches quicker work."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from functools import partial

from sandctl.api.lease import Lease
from sandctl.api.routing import Router
from sandctl.errors import file_error
from sandctl.reconcile.contents import disk
from sandctl.reconcile.contents.layout import Layout
from sandctl.reconcile.meter import SLACK
from sandctl.waiting import on_own_thread
from sandctl_policy.units import format_size

_BLOCK, _SIGNALLED = 512, 128
_TOO_QUICK_TO_FILL, _COUNT_PATIENCE = 0.05, 0.5
_CONFINE = '{ ulimit -c 0; ulimit -f "$0"; } 2>/dev/null; exec "$@"'


class Quota:
    """One call's view of its sandbox's `disk` limit. It lives on the core's loop."""

    def __init__(self, router: Router, lease: Lease) -> None:
        self._context, self._route = router.context, lease.route
        self._key, self._spec = lease.route.key, lease.route.target.spec
        self._limit = self._spec.disk
        self._began = time.time()
        note = self._context.state.notes.disk(self._key)
        self._used = note.used if note else None
        self._folder = disk.folder_to_watch(self._context, self._key)
        self._room = disk.room_left(self._folder) if self._folder else None

    def _count(self) -> None:
        note = disk.measure_and_note(self._context, self._key, self._route.container_id)
        self._used = note.used if note else 0

    async def begin(self) -> "Quota":
        if self._used is None or self._is_over:  # files may have been deleted since
            await on_own_thread("disk", self._count)
        return self

    @property
    def _is_over(self) -> bool:
        return (self._used or 0) > self._limit

    def confine(self, argv: Sequence[str]) -> Sequence[str]:
        """Wraps `argv` so that no single file can exceed the limit. A full sandbox can save only small files.

        The kernel's limit applies to every folder, so it is not set if it could cut short a file in a writable host
        mount.
        """
        spec = self._spec
        if "fsize" in spec.ulimits or any(mount.writable for mount in spec.host_mounts):
            return argv
        return ["/bin/sh", "-c", _CONFINE, str((SLACK if self._is_over else self._limit) // _BLOCK), *argv]

    async def was_hit(self, exit_code: int) -> bool:
        """Whether the finished command was killed for `disk`, or took the sandbox further past that limit."""
        had, was_over, note = self._used or 0, self._is_over, self._context.state.notes.disk(self._key)
        if exit_code and note and note.ended_at >= self._began:
            return True
        taken = disk.taken_between(self._room, self._room and disk.room_left(self._folder or ""))
        # Files that others delete meanwhile hide how much space this command took.
        if was_over or exit_code > _SIGNALLED or taken > self._limit - had:
            await on_own_thread("disk", self._count)
        elif self._room is None and time.time() > self._began + _TOO_QUICK_TO_FILL:  # a volume gives no sign
            await asyncio.wait([on_own_thread("disk", self._count)], timeout=_COUNT_PATIENCE)
        return (self._used or 0) > (had + SLACK if was_over else self._limit)

    def covers(self, path: str) -> bool:
        return Layout.of(self._context.state, self._key).is_private(path)

    def _has_room(self, size: int) -> bool:
        if has_room := (self._used or 0) + size <= self._limit or not size:
            self._used = (self._used or 0) + size
        return has_room

    def _find_room(self, path: str, size: int) -> None:
        self._count()
        if not self._has_room(size):
            limit = format_size(self._limit)
            raise file_error(
                "EDQUOT", path, f"the sandbox has no room for it; delete files, or raise disk (now {limit})"
            )

    async def metered(self, path: str, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            if not self._has_room(len(chunk)):
                await on_own_thread("disk", partial(self._find_room, path, len(chunk)))
            yield chunk

    def metered_here(self, path: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Like `metered`, for a thread that may block."""
        for chunk in chunks:
            if not self._has_room(len(chunk)):
                self._find_room(path, len(chunk))
            yield chunk
