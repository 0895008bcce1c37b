"""A command whose output is read as it comes. Other requests can type into it, signal it and resize it."""

import base64
from collections.abc import AsyncGenerator
from secrets import token_hex
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from sandctl.api.streaming import AsyncStream
from sandctl.api.terminals import AsyncTerminal
from sandctl.errors import InvalidArgument, ProcessNotFound
from sandctl.integrations.http.caller import Box
from sandctl.integrations.http.v1.commands import Background, Ended, Foreground, Signal
from sandctl.integrations.http.v1.shapes import RAW, Asked, Told, as_lines, lines_of

routes = APIRouter(prefix="/sandboxes/{sandbox}", tags=["commands"])
_LINES = lines_of(
    "`{started, id}`, then `{stream, text, data}` with the bytes as base64 in `data`, then `{exitCode, timedOut, limits}`."
)


class Streaming(Foreground):
    interactive: bool = Field(False, description="Its stdin stays open, for `input`.")


class Size(Asked):
    cols: int = 80
    rows: int = 24


class InTerminal(Size, Background):
    command: str | list[str] | None = Field(None, description="By default, a shell.")  # type: ignore[assignment]


class Started(Told):
    started: bool = True
    id: str


class Piece(Told):
    stream: Literal["stdout", "stderr"]
    text: str
    data: str


def _open(request: Request) -> dict[tuple[str, str], AsyncStream]:
    return request.app.state.streams  # type: ignore[no-any-return]


async def _running(request: Request, box: Box, stream: str) -> AsyncStream:
    if (found := _open(request).get((box.key, stream))) is None:
        raise ProcessNotFound("there is no such stream; it ends with its command, or its request")
    return found


Running = Annotated[AsyncStream, Depends(_running)]


def _followed(request: Request, box: Box, running: AsyncStream) -> Response:
    async def events() -> AsyncGenerator[Told, None]:
        async with running:
            _open(request)[box.key, name := token_hex(8)] = running
            try:
                yield Started(id=name)
                async for output in running:
                    yield Piece(
                        stream=output.stream, text=output.text, data=base64.b64encode(output.data).decode()
                    )
                yield Ended.model_validate(running)
            finally:
                del _open(request)[box.key, name]

    return as_lines(events())


@routes.post("/stream", response_class=Response, responses=_LINES)
async def stream(request: Request, box: Box, asked: Streaming) -> Response:
    """As `exec`, with output as it comes and no cap."""
    return _followed(request, box, box.stream(**dict(asked)))


@routes.post("/terminal", response_class=Response, responses=_LINES)
async def terminal(request: Request, box: Box, asked: InTerminal) -> Response:
    """As `stream`, in a terminal."""
    return _followed(request, box, box.terminal(**dict(asked))._stream)


@routes.post("/streams/{stream}/input", status_code=204, openapi_extra={"requestBody": RAW})
async def send_input(request: Request, running: Running, close: bool = False) -> None:
    """With `close`, its stdin then ends."""
    async for chunk in request.stream():
        if chunk and not await running.write(chunk):
            raise InvalidArgument("the command takes no more input")
    if close:
        await running.close_stdin()


@routes.post("/streams/{stream}/signal", status_code=204)
async def signal_stream(running: Running, asked: Signal) -> None:
    await running.send_signal(asked.signal)


@routes.post("/streams/{stream}/size", status_code=204)
async def resize(running: Running, asked: Size) -> None:
    if not (await running._started()).invocation.terminal:
        raise InvalidArgument("only a terminal has a size")
    await AsyncTerminal(running).resize(asked.cols, asked.rows)
