"""The Connect protocol, as JSON over HTTP/1.1."""

import asyncio
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from sandctl.errors import (
    FileInTheWay,
    InvalidArgument,
    IsAFolder,
    NotAFolder,
    SandboxNotFound,
    WorkInterrupted,
)
from sandctl.integrations.http.problems import problem_of
from sandctl.integrations.http.v1.shapes import Streamed, as_json
from sandctl_policy.errors import SandctlError

M = TypeVar("M", bound=BaseModel)
Json = dict[str, Any]
PING_EVERY = 30.0
_LONGEST_MESSAGE = 16 * 1024 * 1024
_HEAD, _LAST = struct.Struct(">BI"), 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    429: "resource_exhausted",
    507: "failed_precondition",
}


class DeadlinePassed(SandctlError):
    """The time that the client gave the call is up."""


def code_of(status: int, error: Exception | None = None) -> str:
    if isinstance(error, SandboxNotFound | WorkInterrupted):
        return "unavailable"
    if isinstance(error, FileInTheWay | DeadlinePassed):
        return "already_exists" if isinstance(error, FileInTheWay) else "deadline_exceeded"
    if isinstance(error, IsAFolder | NotAFolder):
        return "invalid_argument"
    return _CODES.get(status, "failed_precondition" if status < 500 else "unavailable")


def seconds_given(request: Request) -> float | None:
    given = request.headers.get("connect-timeout-ms", "")
    return int(given) / 1000 or None if given.isascii() and given.isdigit() and len(given) <= 10 else None


async def messages(request: Request, shape: type[M]) -> AsyncIterator[M]:
    unread = bytearray()
    async for chunk in request.stream():
        unread += chunk
        while len(unread) >= _HEAD.size and len(unread) >= (end := _HEAD.size + _HEAD.unpack_from(unread)[1]):
            try:
                message = shape.model_validate_json(unread[_HEAD.size : end])
            except ValidationError:
                raise InvalidArgument(f"that is not a {shape.__name__} in uncompressed JSON") from None
            del unread[:end]
            yield message
        if len(unread) > _LONGEST_MESSAGE:
            raise InvalidArgument(f"a message is at most {_LONGEST_MESSAGE >> 20} MiB; send it in pieces")
    if unread:
        raise InvalidArgument("the last message was cut short")


async def only_message(request: Request, shape: type[M]) -> M:
    if len(found := [message async for message in messages(request, shape)]) != 1:
        raise InvalidArgument("this call takes one message")
    return found[0]


def streamed(events: AsyncGenerator[Json, None], ping: Json | None = None) -> Streamed:
    """`ping` is sent through a silence, so that no proxy ends the call."""

    def framed(flags: int, content: Json) -> bytes:
        return _HEAD.pack(flags, len(text := as_json(content))) + text

    async def frames() -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            try:
                while True:
                    coming = asyncio.ensure_future(anext(events, None))
                    try:
                        while not (await asyncio.wait([coming], timeout=PING_EVERY if ping else None))[0]:
                            yield framed(0, ping or {})
                    finally:
                        if coming.cancel():
                            await asyncio.wait([coming])
                    if (event := coming.result()) is None:
                        break
                    yield framed(0, event)
            except SandctlError as error:
                failure = problem_of(error)
                yield framed(
                    _LAST, {"error": {"code": code_of(failure.status, error), "message": failure.detail}}
                )
            else:
                yield framed(_LAST, {})

    return Streamed(frames(), "application/connect+json")
