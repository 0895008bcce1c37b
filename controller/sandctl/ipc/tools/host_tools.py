"""Tools that are programs on the host. What a sandbox sends reaches them only as JSON on stdin."""

import asyncio
import json
import os
import signal
from asyncio.subprocess import PIPE
from contextlib import suppress
from functools import partial

from mcp import types

from sandctl.errors import ToolError
from sandctl.ipc.tools.launching import prepare
from sandctl.ipc.tools.tool import Call, Tool, text_result
from sandctl.ledger.state import State
from sandctl_policy.policy import Policy
from sandctl_policy.programs import Definition

MOST_OUTPUT = 4 * 1024 * 1024
_SHOWN_OF_A_FAILURE = 4000


def host_tool(definition: Definition, policy: Policy, state: State) -> Tool:
    settings = definition.settings
    listing = types.Tool(
        name=definition.name, description=settings["description"] or "", input_schema=definition.input_schema
    )
    return Tool(listing, "file", settings["timeout"], partial(_run, definition, policy, state))


async def _run(definition: Definition, policy: Policy, state: State, call: Call) -> types.CallToolResult:
    assert definition.program is not None
    launch = prepare(definition.program, policy, state)
    identity = {"tool": definition.name, **vars(call.caller)}
    env = launch.env | {
        f"SANDCTL_{name.upper()}": value for name, value in identity.items() if value is not None
    }
    try:
        process = await asyncio.create_subprocess_exec(
            *launch.argv,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=launch.cwd,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise ToolError(f"{definition.name} can't be started on the host: {error.strerror}") from None
    ended = False
    try:
        _, out, err = await asyncio.gather(
            _feed(process, call), _drain(process.stdout), _drain(process.stderr)
        )
        code, ended = await process.wait(), True
    finally:
        if not ended:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if code:
        said = policy.redact(f"{out}\n{err}").strip()[-_SHOWN_OF_A_FAILURE:]
        raise ToolError(f"{definition.name} exited with code {code}" + (f":\n{said}" if said else ""))
    return text_result(out)


async def _feed(process: asyncio.subprocess.Process, call: Call) -> None:
    assert process.stdin is not None
    with suppress(ConnectionError):  # it need not read them
        process.stdin.write(json.dumps(call.arguments).encode() + b"\n")
        await process.stdin.drain()
    process.stdin.close()


async def _drain(pipe: asyncio.StreamReader | None) -> str:
    kept, cut = bytearray(), False
    while pipe and (data := await pipe.read(256 * 1024)):
        cut = cut or len(kept) + len(data) > MOST_OUTPUT
        kept += data[: MOST_OUTPUT - len(kept)]
    return kept.decode(errors="replace") + ("\n[cut at 4 MiB]" if cut else "")
