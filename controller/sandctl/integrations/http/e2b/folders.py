"""E2B's filesystem service: all but a file's content."""

import asyncio
import posixpath
import stat
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from secrets import token_hex

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from sandctl.api.watching import AsyncWatch
from sandctl.channel.entries import FileInfo
from sandctl.errors import FileError, FileMissing, InvalidArgument, file_error
from sandctl.integrations.http.e2b.connect import Json, only_message, streamed
from sandctl.integrations.http.e2b.visit import OWN_USER, Visit, Visiting
from sandctl.integrations.http.v1.shapes import Asked
from sandctl_policy.errors import SandctlError

routes = APIRouter(prefix="/filesystem.Filesystem")
_TYPES = {"file": "FILE_TYPE_FILE", "dir": "FILE_TYPE_DIRECTORY", "symlink": "FILE_TYPE_SYMLINK"}
_BITS = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_EVENTS = {
    "created": "CREATE",
    "written": "WRITE",
    "removed": "REMOVE",
    "renamed": "RENAME",
    "described": "CHMOD",
}
_MOST_ENTRIES, _MOST_UNREAD, _MOST_WATCHERS = 100_000, 10_000, 32
_OWNERS = 'id -u; id -g; xargs -0 stat -c "%u %g %U %G %n" --'


class At(Asked):
    path: str = ""


class Listing(At):
    depth: int = Field(1, ge=0)


class Moving(Asked):
    source: str
    destination: str


class Watching(At):
    recursive: bool = False


class Watcher(Asked):
    watcher_id: str


async def _owners(visit: Visit, paths: list[str]) -> dict[str, tuple[str, str]]:
    lines = (await visit.box.exec(_OWNERS, stdin="\0".join(paths), user=visit.user)).stdout.split("\n")
    own, owners = [] if visit.user else lines[:2], {}
    for uid, gid, owner, group, path in (
        parts for line in lines[2:] if len(parts := line.split(" ", 4)) == 5
    ):
        owners[path] = OWN_USER if [uid] == own[:1] else owner, OWN_USER if [gid] == own[1:] else group
    return owners


async def _entries(visit: Visit, infos: list[FileInfo]) -> list[Json]:
    entries, owners = [], await _owners(visit, [info.path for info in infos]) if infos else {}
    for info in infos:
        kind, (owner, group) = info.kind, owners.get(info.path, ("", ""))
        if kind == "symlink":
            with suppress(FileError):
                kind = (await visit.box.stat(info.path, user=visit.user)).kind
        target = info.target and posixpath.normpath(posixpath.join(posixpath.dirname(info.path), info.target))
        entries.append(
            {
                "name": info.name,
                "path": info.path,
                "type": _TYPES.get(kind, "FILE_TYPE_UNSPECIFIED"),
                "size": info.size,
                "mode": info.mode,
                "permissions": stat.filemode(info.mode | _BITS.get(info.kind, 0)),
                "owner": owner,
                "group": group,
                "modifiedTime": datetime.fromtimestamp(min(max(info.modified, 0), 2**37), UTC).isoformat(),
                **({"symlinkTarget": target, "isSymlink": True} if target else {}),
            }
        )
    return entries


async def _entry(visit: Visit, path: str) -> Json:
    return {"entry": (await _entries(visit, [await visit.box.stat(path, user=visit.user)]))[0]}


@routes.post("/Stat")
async def describe(asked: At, visit: Visiting) -> Json:
    return await _entry(visit, visit.path(asked.path))


@routes.post("/ListDir")
async def list_dir(asked: Listing, visit: Visiting) -> Json:
    found: list[FileInfo] = []

    async def walk(path: str, depth: int) -> None:
        for info in await visit.box.list_dir(path, user=visit.user):
            found.append(info)
            if len(found) > _MOST_ENTRIES:
                raise InvalidArgument(f"it has over {_MOST_ENTRIES:,} entries; list less of it")
            if info.is_dir and depth > 1:
                await walk(info.path, depth - 1)

    await walk(visit.path(asked.path), min(asked.depth, 200))
    return {"entries": await _entries(visit, found)}


@routes.post("/MakeDir")
async def make_dir(asked: At, visit: Visiting) -> Json:
    with suppress(FileMissing):
        if (await visit.box.stat(path := visit.path(asked.path), user=visit.user)).is_dir:
            raise file_error("EEXIST", path)
        raise InvalidArgument(f"{path} exists, and is not a folder")
    await visit.box.mkdir(path, user=visit.user)
    return await _entry(visit, path)


@routes.post("/Move")
async def move(asked: Moving, visit: Visiting) -> Json:
    await visit.box.rename(visit.path(asked.source), to := visit.path(asked.destination), user=visit.user)
    return await _entry(visit, to)


@routes.post("/Remove")
async def remove(asked: At, visit: Visiting) -> Json:
    with suppress(FileMissing):
        await visit.box.remove_file(visit.path(asked.path), recursive=True, user=visit.user)
    return {}


def _watch(visit: Visit, asked: Watching) -> AsyncWatch:
    return visit.box.watch(visit.path(asked.path), recursive=asked.recursive, user=visit.user)


async def _changes(watch: AsyncWatch) -> AsyncGenerator[Json, None]:
    while line := await watch._line():
        yield {"name": line[1], "type": f"EVENT_TYPE_{_EVENTS[line[0]]}"}


@routes.post("/WatchDir")
async def watch_dir(request: Request, visit: Visiting) -> Response:
    async def events() -> AsyncGenerator[Json, None]:
        async with _watch(visit, await only_message(request, Watching)) as watch:
            yield {"start": {}}
            async for change in _changes(watch):
                yield {"filesystem": change}

    return streamed(events(), {"keepalive": {}})


@dataclass
class Polled:
    """A watch whose client comes back for what it has seen."""

    sandbox: str
    task: asyncio.Task[None]
    unread: list[Json] = field(default_factory=list)


def _polled(request: Request) -> dict[str, Polled]:
    return request.app.state.watchers  # type: ignore[no-any-return]


@routes.post("/CreateWatcher")
async def create_watcher(asked: Watching, request: Request, visit: Visiting) -> Json:
    watchers, name, unread = _polled(request), token_hex(8), list[Json]()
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

    watchers[name] = Polled(visit.rental.id, asyncio.create_task(gather()), unread)
    return {"watcherId": name}


def _chosen(request: Request, visit: Visit, asked: Watcher) -> Polled:
    if not ((found := _polled(request).get(asked.watcher_id)) and found.sandbox == visit.rental.id):
        raise HTTPException(404, "there is no such watcher")
    return found


@routes.post("/GetWatcherEvents")
async def watcher_events(asked: Watcher, request: Request, visit: Visiting) -> Json:
    polled = _chosen(request, visit, asked)
    await asyncio.sleep(0.02)  # for what the caller has just done to arrive
    events, polled.unread[:] = polled.unread.copy(), []
    if not events and polled.task.done() and isinstance(error := polled.task.exception(), SandctlError):
        raise error
    return {"events": events}


@routes.post("/RemoveWatcher")
async def remove_watcher(asked: Watcher, request: Request, visit: Visiting) -> Json:
    _chosen(request, visit, asked).task.cancel()
    del _polled(request)[asked.watcher_id]
    return {}
