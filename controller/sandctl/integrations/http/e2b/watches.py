"""E2B's watches on a folder: streamed, or kept for a client that comes back."""

import asyncio
import posixpath
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from secrets import token_hex

from fastapi import APIRouter, HTTPException, Request, Response

from sandctl.api.watching import AsyncWatch
from sandctl.errors import FileError, InvalidArgument
from sandctl.integrations.http.e2b.connect import Json, only_message, streamed
from sandctl.integrations.http.e2b.entries import entries_of
from sandctl.integrations.http.e2b.visit import Visit, Visiting
from sandctl.integrations.http.v1.shapes import Asked
from sandctl_policy.errors import SandctlError

routes = APIRouter(prefix="/filesystem.Filesystem")
_EVENTS = {
    "created": "CREATE",
    "written": "WRITE",
    "removed": "REMOVE",
    "renamed": "RENAME",
    "described": "CHMOD",
}
_GOING = ("removed", "renamed")
_MOST_UNREAD, _MOST_WATCHERS = 10_000, 32
# How long what a client has just done may take to arrive.
_LAG = 0.05


class Watching(Asked):
    """No mount is refused, so allowing one on a network changes nothing."""

    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class Watcher(Asked):
    watcher_id: str


def _watch(visit: Visit, asked: Watching) -> AsyncWatch:
    return visit.box.watch(visit.path(asked.path), recursive=asked.recursive, user=visit.user)


async def _changes(watch: AsyncWatch) -> AsyncGenerator[tuple[str, str], None]:
    while line := await watch._line():
        yield line


async def _events(visit: Visit, asked: Watching, changes: list[tuple[str, str]]) -> list[Json]:
    """An entry is of the file as it is now."""
    names = {name for kind, name in changes if asked.include_entry and kind not in _GOING}
    infos = {}
    for name in names:
        with suppress(FileError):  # it has gone since
            infos[name] = await visit.box.stat(posixpath.join(visit.path(asked.path), name), user=visit.user)
    entries = dict(zip(infos, await entries_of(visit, list(infos.values())), strict=True))
    return [
        {"name": name, "type": f"EVENT_TYPE_{_EVENTS[kind]}"}
        | ({"entry": entries[name]} if name in entries and kind not in _GOING else {})
        for kind, name in changes
    ]


@routes.post("/WatchDir")
async def watch_dir(request: Request, visit: Visiting) -> Response:
    async def events() -> AsyncGenerator[Json, None]:
        async with _watch(visit, asked := await only_message(request, Watching)) as watch:
            yield {"start": {}}
            async for change in _changes(watch):
                yield {"filesystem": (await _events(visit, asked, [change]))[0]}

    return streamed(events(), {"keepalive": {}})


@dataclass
class Polled:
    """A watch whose client comes back for what it has seen."""

    sandbox: str
    asked: Watching
    task: asyncio.Task[None]
    unread: list[tuple[str, str]]
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


def _polled(request: Request) -> dict[str, Polled]:
    return request.app.state.watchers  # type: ignore[no-any-return]


@routes.post("/CreateWatcher")
async def create_watcher(asked: Watching, request: Request, visit: Visiting) -> Json:
    watchers, name, unread = _polled(request), token_hex(8), list[tuple[str, str]]()
    for dead in [other for other, one in watchers.items() if not visit.renting.find(one.sandbox)]:
        watchers.pop(dead).task.cancel()
    if sum(one.sandbox == visit.rental.id for one in watchers.values()) >= _MOST_WATCHERS:
        raise InvalidArgument(f"a sandbox may have {_MOST_WATCHERS} watchers; stop one")
    watch = await _watch(visit, asked)

    async def gather() -> None:
        async with watch:
            async for change in _changes(watch):
                unread.append(change)
                if len(unread) > _MOST_UNREAD:
                    raise InvalidArgument(f"the watch ended with over {_MOST_UNREAD:,} unread events")

    watchers[name] = Polled(visit.rental.id, asked, asyncio.create_task(gather()), unread)
    return {"watcherId": name}


def _chosen(request: Request, visit: Visit, asked: Watcher) -> Polled:
    if not ((found := _polled(request).get(asked.watcher_id)) and found.sandbox == visit.rental.id):
        raise HTTPException(404, "there is no such watcher")
    return found


@routes.post("/GetWatcherEvents")
async def watcher_events(asked: Watcher, request: Request, visit: Visiting) -> Json:
    polled = _chosen(request, visit, asked)
    await asyncio.sleep(_LAG)
    async with polled.reading:
        events = await _events(visit, polled.asked, polled.unread.copy())
        del polled.unread[: len(events)]  # only now, so that a call that fails loses none
    has_ended = polled.task.done() and not (polled.task.cancelled() or events or polled.unread)
    if has_ended and isinstance(error := polled.task.exception(), SandctlError):
        raise error
    return {"events": events}


@routes.post("/RemoveWatcher")
async def remove_watcher(asked: Watcher, request: Request, visit: Visiting) -> Json:
    _chosen(request, visit, asked).task.cancel()
    del _polled(request)[asked.watcher_id]
    return {}
