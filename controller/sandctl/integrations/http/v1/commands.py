"""Commands, background processes and cells."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from sandctl.api.background import AsyncProcess
from sandctl.api.output import MAX_OUTPUT
from sandctl.errors import WorkInterrupted
from sandctl.integrations.http.caller import Box
from sandctl.integrations.http.v1.shapes import BYTES, RAW, Asked, Limit, Told

routes = APIRouter(prefix="/sandboxes/{sandbox}", tags=["commands"])


class Background(Asked):
    command: str | list[str] = Field(description="A list runs as it is, and text under `sh -c`.")
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: str | None = Field(None, description="One that the policy's `allowUsers` lists.")


class Foreground(Background):
    timeout: float | None = Field(None, gt=0, description="In seconds.")
    stdin: str | None = None


class Captured(Foreground):
    max_output: int = Field(MAX_OUTPUT, ge=0, le=MAX_OUTPUT)


class Ended(Told):
    exit_code: int
    timed_out: bool
    limits: list[Limit]


class Ran(Ended):
    stdout: str
    stderr: str
    truncated: bool


class Process(Told):
    id: str
    command: list[str]
    started_at: float
    state: Literal["running", "exited", "interrupted"]
    exit_code: int | None


class Processes(Told):
    processes: list[Process]


class Signal(Asked):
    signal: str | int


class Cell(Asked):
    code: str
    context: str | None = None
    timeout: float = Field(300, gt=0)
    max_output: int = Field(MAX_OUTPUT, ge=0, le=MAX_OUTPUT)


class CellError(Told):
    name: str
    value: str
    traceback: str


class CellResult(Told):
    text: str | None
    stdout: str
    stderr: str
    results: list[dict[str, Any]]
    error: CellError | None
    restarted: bool
    timed_out: bool
    truncated: bool
    limits: list[Limit]


@routes.post("/exec")
async def execute(box: Box, asked: Captured) -> Ran:
    """A non-zero exit is a result. If the client goes, the command is ended."""
    return Ran.model_validate(await box.exec(**dict(asked)))


async def _described(process: AsyncProcess, wait: float = 0) -> Process:
    state: Literal["running", "exited", "interrupted"]
    try:
        code = await (process.wait(wait) if wait else process.poll())
        state = "running" if code is None else "exited"
    except WorkInterrupted:
        code, state = None, "interrupted"
    command = [word.encode(errors="replace").decode() for word in process.command]
    return Process(id=process.id, command=command, started_at=process.started_at, state=state, exit_code=code)


@routes.post("/processes", status_code=201)
async def spawn(box: Box, asked: Background) -> Process:
    """It outlives the request."""
    return await _described(await box.spawn(**dict(asked)))


@routes.get("/processes")
async def processes(box: Box) -> Processes:
    return Processes(processes=[await _described(process) for process in await box.processes()])


@routes.get("/processes/{process}")
async def process(box: Box, process: str, wait: Annotated[float, Query(ge=0, le=3600)] = 0) -> Process:
    """It first waits up to `wait` seconds for the process to end."""
    return await _described(await box.process(process), wait)


@routes.get("/processes/{process}/{stream}", response_class=Response, responses={200: RAW})
async def output(
    box: Box,
    process: str,
    stream: Literal["stdout", "stderr"],
    offset: Annotated[int, Query(ge=0, le=2**53)] = 0,
) -> Response:
    """Up to 16 MiB of it, from `offset` on."""
    return Response(await (await box.process(process)).read(stream, offset=offset), media_type=BYTES)


@routes.post("/processes/{process}", status_code=204)
async def send_signal(box: Box, process: str, asked: Signal) -> None:
    """Sends it a signal, by name or number."""
    await (await box.process(process)).send_signal(asked.signal)


@routes.delete("/processes/{process}", status_code=204)
async def kill(box: Box, process: str) -> None:
    await (await box.process(process)).kill()


@routes.post("/code")
async def run_code(box: Box, asked: Cell) -> CellResult:
    """Runs Python on a kernel that keeps its variables. An error in the code is a result."""
    return CellResult.model_validate(await box.run_code(**dict(asked)))


@routes.delete("/code", status_code=204)
async def end_kernel(box: Box, context: str | None = None) -> None:
    await box.end_kernel(context)
