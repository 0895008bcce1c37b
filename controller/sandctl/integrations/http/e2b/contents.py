"""A file's content, in and out."""

import posixpath
import zlib
from collections import deque
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from sandctl.errors import InvalidArgument
from sandctl.integrations.http.e2b.connect import Json
from sandctl.integrations.http.e2b.entries import attributes
from sandctl.integrations.http.e2b.renting import HOME
from sandctl.integrations.http.e2b.visit import Visit, Visiting
from sandctl.integrations.http.v1.files import download, upload

routes = APIRouter()
_METADATA = "x-metadata-"
_PIECE, _LONGEST_HEADER, _GZIP = 256 * 1024, 16 * 1024, 31


async def _body(request: Request) -> AsyncIterator[bytes]:
    if (encoding := request.headers.get("content-encoding", "identity")) not in ("identity", "gzip"):
        raise InvalidArgument("a body is plain, or gzip")
    inflater = zlib.decompressobj(_GZIP) if encoding == "gzip" else None
    async for chunk in request.stream():
        if not inflater:
            yield chunk
        try:
            while inflater and (piece := inflater.decompress(chunk, _PIECE)):
                chunk = inflater.unconsumed_tail
                yield piece
        except zlib.error:
            break
    if inflater and not inflater.eof:
        raise InvalidArgument("the body is not whole gzip")


class _Form:
    """Read as it arrives, so that no upload is kept on the host."""

    def __init__(self, body: AsyncIterator[bytes], boundary: bytes) -> None:
        self._body = body
        self._read: deque[bytes | str | None] = deque()
        """A part's name, its pieces, and None."""
        self._header, self._name, self._has_ended = bytearray(), "", False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_value": self._on_header,
                "on_header_end": self._on_header_end,
                "on_headers_finished": lambda: self._read.append(self._name),
                "on_part_data": lambda data, start, end: self._read.append(bytes(data[start:end])),
                "on_part_end": lambda: self._read.append(None),
                "on_end": lambda: setattr(self, "_has_ended", True),
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]
        if len(self._header) > _LONGEST_HEADER:
            raise InvalidArgument("a part's header is too long")

    def _on_header_end(self) -> None:
        kind, options = parse_options_header(bytes(self._header))
        self._name = (
            options.get(b"filename", b"").decode(errors="replace") if kind == b"form-data" else self._name
        )
        self._header.clear()

    async def _next(self) -> bytes | str | None:
        while not (self._read or self._has_ended):
            if (chunk := await anext(self._body, None)) is None:
                raise InvalidArgument("the form was cut short")
            try:
                self._parser.write(chunk)
            except FormParserError:
                raise InvalidArgument("the body is not a multipart form") from None
        return self._read.popleft() if self._read else None

    async def _content(self) -> AsyncIterator[bytes]:
        while isinstance(piece := await self._next(), bytes):
            yield piece

    async def files(self) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
        while isinstance(name := await self._next(), str):
            yield name, self._content()


async def _past_home(visit: Visit, path: str) -> str:
    """The limit on the disk goes by a file's path, so a write through the home's link would pass it by."""
    if path.startswith(f"{HOME}/") and (target := (await visit.box.stat(HOME)).target):
        return posixpath.join(posixpath.dirname(HOME), target, path.removeprefix(f"{HOME}/"))
    return path


@routes.get("/files")
async def read(visit: Visiting, path: str) -> Response:
    return download(visit.box, visit.path(path), visit.user)


@routes.post("/files")
async def write(request: Request, visit: Visiting, path: str | None = None) -> list[Json]:
    async def written(name: str | None, content: AsyncIterator[bytes]) -> Json:
        if not name:
            raise InvalidArgument("name the file, with `path`")
        await upload(visit.box, await _past_home(visit, whole := visit.path(name)), content, None, visit.user)
        # A write keeps a file's attributes, and E2B's replaces them.
        if visit.rental.has_metadata:
            await attributes(visit, [whole], metadata)
        return {"name": posixpath.basename(whole), "type": "file", "path": whole, "metadata": metadata}

    given = request.headers.items()
    metadata = {name.removeprefix(_METADATA): value for name, value in given if name.startswith(_METADATA)}
    if metadata and not visit.rental.has_metadata:
        visit.rental.has_metadata = True
        visit.renting.save(visit.rental)
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data":
        return [await written(path, _body(request))]
    form = _Form(_body(request), options.get(b"boundary", b"-")[:200])
    return [await written(path or name, content) async for name, content in form.files()]


@routes.get("/health", status_code=204)
async def health(visit: Visiting) -> None:
    """Its being admitted is the answer."""
