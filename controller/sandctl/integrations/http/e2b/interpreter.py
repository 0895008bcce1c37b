"""E2B's code interpreter, on sandctl's kernels."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from functools import cache
from importlib.resources import files
from secrets import token_hex

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel

from sandctl.api.arguments import env_of
from sandctl.api.cells import _SOCKETS, PYTHON, Cell, Context
from sandctl.api.code_results import CodeError, Happening, Printed, Shown
from sandctl.api.output import MAX_OUTPUT
from sandctl.errors import FileError, InvalidArgument
from sandctl.integrations.http.e2b.connect import Json
from sandctl.integrations.http.e2b.renting import HOME
from sandctl.integrations.http.e2b.visit import Visit, Visiting
from sandctl.integrations.http.v1.shapes import LINES, Streamed
from sandctl_policy.errors import SandctlError

routes = APIRouter()
_DEFAULT, _MOST_CONTEXTS = "default", 64
_FORMATS = {
    **{f"text/{name}": name for name in ("html", "markdown", "latex")},
    **{f"image/{name}": name for name in ("png", "jpeg")},
    **{f"application/{name}": name for name in ("pdf", "json", "javascript")},
    **{f"e2b/{name}": name for name in ("json", "data", "chart")},
    "text/plain": "text",
    "image/svg+xml": "svg",
}


class Code(BaseModel, extra="forbid"):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class Wanted(BaseModel, extra="forbid"):
    language: str = "python"
    cwd: str = HOME


def _contexts(visit: Visit) -> dict[str, dict[str, str]]:
    return {_DEFAULT: Wanted().model_dump(), **visit.rental.contexts}


def _context(visit: Visit, name: str, given: dict[str, str] | None = None) -> Context:
    if (found := given or _contexts(visit).get(name)) is None:
        raise HTTPException(404, "there is no such context")
    return Context(
        name, PYTHON if found["language"].lower() == "python" else found["language"], visit.path(found["cwd"])
    )


@cache
def _startup() -> bytes:
    """In a namespace of its own, so that a cell sees none of its names."""
    source = files("sandctl.integrations.http.e2b").joinpath("displays.py").read_text()
    return f"exec({source!r}, {{'__name__': '__main__'}})".encode()


async def _add_displays(visit: Visit, context: Context) -> None:
    """Before each cell, since any may be the one that starts a kernel. IPython runs what it finds there."""

    async def content() -> AsyncIterator[bytes]:
        yield _startup()

    own, path = visit.box._files(), f"{_SOCKETS}/{context.marker}.ipython/profile_default/startup/e2b.py"
    try:
        await own.stat(path)
    except FileError:
        with suppress(FileError):  # cells can do without
            await own.write(path, content(), None)


async def _cell(visit: Visit, code: str, context: Context, env: dict[str, str] | None = None) -> Cell:
    """With no timeout, since it ends with its request."""
    if context.kernel == PYTHON:
        await _add_displays(visit, context)
    variables = env_of({"PWD": context.cwd} | visit.env | (env or {}))
    return Cell(
        visit.box._router,
        visit.rental.key,
        code.encode(errors="replace").decode(),
        context,
        None,
        MAX_OUTPUT,
        variables,
    )


def _told(one: Happening) -> Json:
    if isinstance(one, Printed):
        return {"type": one.stream, "text": one.text, "timestamp": time.time_ns()}
    if isinstance(one, Shown):
        known = {_FORMATS[kind]: data for kind, data in one.data.items() if kind in _FORMATS}
        extra = {kind: data for kind, data in one.data.items() if kind not in _FORMATS}
        if isinstance(text := known.get("text"), str) and len(text) > 1 and text[0] == text[-1] in "'\"":
            known["text"] = text[1:-1]  # as E2B gives a string
        return {"type": "result", "is_main_result": one.is_main, "extra": extra, **known}
    if isinstance(one, CodeError):
        return {"type": "error", "name": one.name, "value": one.value, "traceback": one.traceback}
    return {"type": "number_of_executions", "execution_count": one}


@routes.post("/execute")
async def execute(asked: Code, visit: Visiting) -> Response:
    language = (asked.language or "python").lower()
    if asked.context_id or language == "python":
        context = _context(visit, asked.context_id or _DEFAULT)
    else:
        context = _context(visit, language, Wanted(language=language).model_dump())
    cell = await _cell(visit, asked.code, context, asked.env_vars)

    def line(one: Happening) -> bytes:
        return json.dumps(_told(one)).encode() + b"\n"

    async def lines() -> AsyncGenerator[bytes, None]:
        has_begun = False
        async with aclosing(cell.run()) as happenings:
            try:
                async for one in happenings:
                    has_begun = True
                    yield line(one)
            except SandctlError as error:
                if not has_begun:
                    raise
                # The SDKs learn that a sandbox has gone from an answer that is cut off.
                visit.renting.require_usable(visit.rental.key)
                yield line(CodeError(type(error).__name__, str(error), ""))
        if cell.truncated:
            yield line(CodeError("OutputTooLarge", f"its output passed {MAX_OUTPUT} characters", ""))

    return Streamed(lines(), LINES)


@routes.post("/contexts")
async def create(asked: Wanted, visit: Visiting) -> Json:
    if len(visit.rental.contexts) >= _MOST_CONTEXTS:
        raise InvalidArgument(f"a sandbox may have {_MOST_CONTEXTS} contexts; remove one")
    context = _context(visit, name := token_hex(8), given := asked.model_dump())
    async for _ in (await _cell(visit, "", context)).run():  # so that a kernel that is missing shows now
        pass
    visit.rental.contexts[name] = given
    visit.renting.save(visit.rental)
    return {"id": name, **given}


@routes.get("/contexts")
async def contexts(visit: Visiting) -> list[Json]:
    return [{"id": name, **given} for name, given in _contexts(visit).items()]


@routes.post("/contexts/{name}/restart")
async def restart(name: str, visit: Visiting) -> None:
    await visit.box.end_kernel(_context(visit, name).name)


@routes.delete("/contexts/{name}")
async def remove(name: str, visit: Visiting) -> None:
    await restart(name, visit)
    visit.rental.contexts.pop(name, None)
    visit.renting.save(visit.rental)
