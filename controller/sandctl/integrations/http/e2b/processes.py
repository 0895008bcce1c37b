"""E2B's process service: commands and terminals."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Base64Bytes, Field

from sandctl.api.execution import Invocation
from sandctl.api.recording import Subject
from sandctl.api.streaming import AsyncStream
from sandctl.api.terminals import AsyncTerminal, in_terminal
from sandctl.errors import FileError, InvalidArgument
from sandctl.integrations.http.e2b.connect import Json, messages, only_message, seconds_given, streamed
from sandctl.integrations.http.e2b.runs import TELL_PID, Run, Runs
from sandctl.integrations.http.e2b.visit import Visit, Visiting
from sandctl.integrations.http.v1.shapes import Asked

routes = APIRouter(prefix="/process.Process")
_PING: Json = {"event": {"keepalive": {}}}
_KILL_PATIENCE = 2.0


class Config(Asked):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Size(Asked):
    cols: int = 80
    rows: int = 24


class Pty(Asked):
    size: Size = Size()


class Start(Asked):
    process: Config
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Asked):
    pid: int | None = None
    tag: str | None = None


class Chosen(Asked):
    process: Selector


class Typed(Asked):
    stdin: Base64Bytes = Field(b"", strict=False)
    pty: Base64Bytes = Field(b"", strict=False)


class Input(Asked):
    input: Typed


class ChosenInput(Chosen, Input):
    pass


class StreamedInput(Asked):
    start: Chosen | None = None
    data: Input | None = None
    keepalive: Json | None = None


class Signalling(Chosen):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


class Resizing(Chosen):
    pty: Pty


async def _runs(request: Request) -> Runs:
    return request.app.state.runs  # type: ignore[no-any-return]


Running = Annotated[Runs, Depends(_runs)]


def _chosen(runs: Runs, visit: Visit, asked: Chosen) -> Run:
    return runs.find(visit.rental.id, asked.process.pid, asked.process.tag)


async def _invocation(visit: Visit, asked: Start, timeout: float | None) -> Invocation:
    config, cwd = asked.process, visit.path(asked.process.cwd or ".")
    if config.cwd:
        try:
            found = await visit.box.stat(cwd, user=visit.user)
        except FileError:
            raise InvalidArgument(f"cwd '{cwd}' does not exist") from None
        if not found.is_dir:
            raise InvalidArgument(f"cwd '{cwd}' is not a folder")
    argv, env = [*TELL_PID, cwd, config.cmd, *config.args], visit.env | config.envs
    plain = (
        replace(
            in_terminal(argv, asked.pty.size.cols, asked.pty.size.rows, "/", env, visit.user), timeout=timeout
        )
        if asked.pty
        else Invocation.of(argv, "/", env, timeout, interactive=asked.stdin, user=visit.user)
    )
    return replace(plain, recorded_as=Subject("command", [config.cmd, *config.args]))


@routes.post("/Start")
async def start(request: Request, visit: Visiting, runs: Running) -> Response:
    async def events() -> AsyncGenerator[Json, None]:
        asked = await only_message(request, Start)
        invocation = await _invocation(visit, asked, seconds_given(request))
        stream = AsyncStream(visit.box._router, visit.rental.key, lambda: invocation)
        run = Run(
            stream, asked.process.model_dump(exclude_none=True), asked.tag, has_terminal=bool(asked.pty)
        )
        await runs.start(visit.rental.id, run)
        async with aclosing(run.join()) as joined:
            async for event in joined:
                yield event

    return streamed(events(), _PING)


@routes.post("/Connect")
async def join(request: Request, visit: Visiting, runs: Running) -> Response:
    async def events() -> AsyncGenerator[Json, None]:
        async with aclosing(_chosen(runs, visit, await only_message(request, Chosen)).join()) as joined:
            async for event in joined:
                yield event

    return streamed(events(), _PING)


@routes.post("/List")
async def list_runs(visit: Visiting, runs: Running) -> Json:
    return {
        "processes": [
            {"pid": run.pid, "config": run.config, "tag": run.tag} for run in runs.of(visit.rental.id)
        ]
    }


async def _type(run: Run, typed: Typed) -> None:
    if not (await run.stream._started()).invocation.interactive:
        raise InvalidArgument("the command takes no input; start it with `stdin` true")
    if not await run.stream.write(typed.stdin + typed.pty):
        raise InvalidArgument("its stdin is closed")


@routes.post("/SendInput")
async def send_input(asked: ChosenInput, visit: Visiting, runs: Running) -> Json:
    await _type(_chosen(runs, visit, asked), asked.input)
    return {}


@routes.post("/StreamInput")
async def stream_input(request: Request, visit: Visiting, runs: Running) -> Response:
    async def events() -> AsyncGenerator[Json, None]:
        run = None
        async for message in messages(request, StreamedInput):
            run = _chosen(runs, visit, message.start) if message.start else run
            if run is None:
                raise InvalidArgument("the first message names the process")
            if message.data:
                await _type(run, message.data.input)
        yield {}

    return streamed(events())


@routes.post("/CloseStdin")
async def close_stdin(asked: Chosen, visit: Visiting, runs: Running) -> Json:
    await _chosen(runs, visit, asked).stream.close_stdin()
    return {}


@routes.post("/SendSignal")
async def send_signal(asked: Signalling, visit: Visiting, runs: Running) -> Json:
    (run := _chosen(runs, visit, asked)).was_signalled = True
    await run.stream.send_signal(name := asked.signal.removeprefix("SIGNAL_"))
    if name == "SIGKILL":  # so that it is in no later list
        await runs.ended(visit.rental.id, run, _KILL_PATIENCE)
    return {}


@routes.post("/Update")
async def resize(asked: Resizing, visit: Visiting, runs: Running) -> Json:
    if not (run := _chosen(runs, visit, asked)).has_terminal:
        raise InvalidArgument("only a terminal has a size")
    await AsyncTerminal(run.stream).resize(asked.pty.size.cols, asked.pty.size.rows)
    return {}
