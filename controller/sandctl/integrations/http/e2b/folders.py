"""E2B's filesystem service: describing, listing, making, moving and removing."""

from contextlib import suppress

from fastapi import APIRouter
from pydantic import Field

from sandctl.channel.entries import FileInfo
from sandctl.errors import FileMissing, InvalidArgument, file_error
from sandctl.integrations.http.e2b.connect import Json
from sandctl.integrations.http.e2b.entries import entries_of, entry_of
from sandctl.integrations.http.e2b.visit import Visiting
from sandctl.integrations.http.v1.shapes import Asked

routes = APIRouter(prefix="/filesystem.Filesystem")
_MOST_ENTRIES = 100_000


class At(Asked):
    path: str = ""


class Listing(At):
    depth: int = Field(1, ge=0)


class Moving(Asked):
    source: str
    destination: str


@routes.post("/Stat")
async def describe(asked: At, visit: Visiting) -> Json:
    return await entry_of(visit, visit.path(asked.path))


@routes.post("/ListDir")
async def list_dir(asked: Listing, visit: Visiting) -> Json:
    found: list[FileInfo] = []

    async def walk(path: str, depth: int) -> None:
        for info in await visit.box.list_dir(path, user=visit.user):
            found.append(info)
            if len(found) > _MOST_ENTRIES:
                raise InvalidArgument(f"it has over {_MOST_ENTRIES:,} entries; list less of it")
            if info.is_dir and depth > 1:
                with suppress(FileMissing):  # it has gone since
                    await walk(info.path, depth - 1)

    await walk(visit.path(asked.path), min(asked.depth, 200))
    return {"entries": await entries_of(visit, found)}


@routes.post("/MakeDir")
async def make_dir(asked: At, visit: Visiting) -> Json:
    with suppress(FileMissing):
        if (await visit.box.stat(path := visit.path(asked.path), user=visit.user)).is_dir:
            raise file_error("EEXIST", path)
        raise InvalidArgument(f"{path} exists, and is not a folder")
    await visit.box.mkdir(path, user=visit.user)
    return await entry_of(visit, path)


@routes.post("/Move")
async def move(asked: Moving, visit: Visiting) -> Json:
    await visit.box.rename(visit.path(asked.source), to := visit.path(asked.destination), user=visit.user)
    return await entry_of(visit, to)


@routes.post("/Remove")
async def remove(asked: At, visit: Visiting) -> Json:
    with suppress(FileMissing):
        await visit.box.remove_file(visit.path(asked.path), recursive=True, user=visit.user)
    return {}
