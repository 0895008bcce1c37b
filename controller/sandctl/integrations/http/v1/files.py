"""A sandbox's files. Relative paths start at its workdir."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from sandctl.api.sandbox import AsyncSandbox
from sandctl.integrations.http.caller import Box
from sandctl.integrations.http.v1.shapes import BYTES, RAW, Asked, Name, Streamed, Told, as_lines, lines_of

routes = APIRouter(prefix="/sandboxes/{sandbox}", tags=["files"])


class File(Told):
    name: Name
    path: Name
    kind: str
    size: int
    mode: int
    modified: float
    target: Name | None


class Folder(Told):
    entries: list[File]


class Renaming(Asked):
    source: str
    destination: str
    user: str | None = None


class Watching(Told):
    watching: bool = True


class Change(Told):
    path: Name
    change: str


def download(box: AsyncSandbox, path: str, user: str | None) -> Response:
    async def content() -> AsyncGenerator[bytes, None]:
        with box._recorded("read", path, user=user):
            async with aclosing(box._files(user=user).stream(path)) as chunks:
                async for chunk in chunks:
                    yield chunk

    return Streamed(content(), BYTES)


async def upload(
    box: AsyncSandbox, path: str, body: AsyncIterator[bytes], mode: int | None, user: str | None
) -> None:
    with box._recorded("write", path, user=user):
        await box._files(user=user).write(path, (chunk async for chunk in body if chunk), mode)


@routes.get("/files", response_class=Response, responses={200: RAW})
async def read_file(box: Box, path: str, user: str | None = None) -> Response:
    return download(box, path, user)


@routes.put("/files", status_code=204, openapi_extra={"requestBody": RAW})
async def write_file(
    box: Box,
    request: Request,
    path: str,
    mode: Annotated[str | None, Query(pattern="^0?[0-7]{3}$", description="In octal, such as 644.")] = None,
    user: str | None = None,
) -> None:
    """All or nothing. It makes parent folders."""
    await upload(box, path, request.stream(), int(mode, 8) if mode else None, user)


@routes.delete("/files", status_code=204)
async def remove_file(box: Box, path: str, recursive: bool = False, user: str | None = None) -> None:
    await box.remove_file(path, recursive=recursive, user=user)


@routes.get("/stat")
async def stat(box: Box, path: str, user: str | None = None) -> File:
    return File.model_validate(await box.stat(path, user=user))


@routes.get("/folders")
async def list_dir(box: Box, path: str = ".", user: str | None = None) -> Folder:
    return Folder.model_validate({"entries": await box.list_dir(path, user=user)})


@routes.post("/folders", status_code=204)
async def mkdir(box: Box, path: str, user: str | None = None) -> None:
    await box.mkdir(path, user=user)


@routes.post("/rename", status_code=204)
async def rename(box: Box, asked: Renaming) -> None:
    await box.rename(asked.source, asked.destination, user=asked.user)


@routes.get(
    "/changes",
    response_class=Response,
    responses=lines_of("`{watching}`, then `{path, change}` for each change."),
)
async def watch(box: Box, path: str = ".", recursive: bool = False, user: str | None = None) -> Response:
    async def events() -> AsyncGenerator[Told, None]:
        async with box.watch(path, recursive=recursive, user=user) as changes:
            yield Watching()
            async for change in changes:
                yield Change.model_validate(change)

    return as_lines(events())
