"""What the routes' bodies and answers have in common."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator
from pydantic.alias_generators import to_camel
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sandctl.integrations.http.problems import Problem, problem_of
from sandctl_policy.errors import SandctlError

BYTES, LINES = "application/octet-stream", "application/x-ndjson"
RAW = {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}

Name = Annotated[str, BeforeValidator(lambda text: text.encode(errors="replace").decode())]
"""A file's name need not be UTF-8, but JSON must."""


def as_json(content: object) -> bytes:
    """A name, or what a cell prints, may hold what UTF-8 can't spell. That becomes a question mark."""
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


class Lenient(JSONResponse):
    def render(self, content: object) -> bytes:
        return as_json(content)


class Asked(BaseModel):
    """A field that would have no effect, such as an image, is refused."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)

    @field_validator("*")
    @classmethod
    def _has_whole_names(cls, value: object) -> object:
        """No answer could repeat a name that holds half a character."""
        if isinstance(value, dict) and any(name != name.encode(errors="replace").decode() for name in value):
            raise ValueError("a name in it is not Unicode")
        return value


class Told(BaseModel):
    """It is read from the attributes of what the Python API gives."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, from_attributes=True)


class Limit(Told):
    key: str
    message: str


class Failure(Told):
    error: Problem


class Streamed(Response):
    """Its status waits for the first piece, so that what fails at once is an ordinary error."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__(media_type=media_type, headers={"X-Content-Type-Options": "nosniff"})
        del self.headers["content-length"]
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            piece: bytes | None = await anext(pieces, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(pieces, None)
        await send({"type": "http.response.body"})


def as_lines(events: AsyncGenerator[Told, None]) -> Streamed:
    """One JSON object a line. An error after the first is the last line."""

    def line(event: Told) -> bytes:
        return event.model_dump_json(by_alias=True).encode() + b"\n"

    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            yield line(await anext(events))
            try:
                async for event in events:
                    yield line(event)
            except SandctlError as error:
                yield line(Failure(error=problem_of(error)))

    return Streamed(lines(), LINES)


def lines_of(description: str) -> dict[int | str, dict[str, Any]]:
    described = (
        f"One JSON object a line: {description} A failure on the way is a last line with `error`, a problem."
    )
    return {200: {"description": described, "content": {LINES: {}}}}
