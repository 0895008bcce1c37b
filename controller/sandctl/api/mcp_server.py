"""`sandctl mcp`: one sandbox's commands and files as MCP tools, for an agent that runs on the host."""

import asyncio
import os
import re
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import wraps
from typing import Annotated, Any, Literal

from mcp import types
from pydantic import Field

from sandctl.api.asynchronous import AsyncProcess, AsyncSandbox
from sandctl.api.controller import Controller
from sandctl.api.sandbox import Sandbox
from sandctl.errors import ToolError, WorkInterrupted
from sandctl.ipc.server import Server
from sandctl.ipc.sockets import Registered
from sandctl.ipc.tools.python_tools import PythonTool
from sandctl.ipc.tools.tool import text_result
from sandctl_policy.errors import SandctlError

# What a model can use of one answer.
_SHOWN = 50_000
_LARGEST_TEXT = 16 * 1024 * 1024
_RELOAD_EVERY = 0.5
Where = Annotated[str, Field(description="A path in the sandbox. A relative one starts at its workdir.")]


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN:
        return text
    return f"{text[: _SHOWN // 2]}\n[{len(text) - _SHOWN} characters left out]\n{text[-_SHOWN // 2 :]}"


def _sections(**parts: str) -> str:
    return "".join(f"\n[{name}]\n{_shortened(text)}" for name, text in parts.items() if text)


class _Tools:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        # Two edits of one file at once would lose one.
        self._editing = asyncio.Lock()

    async def exec(
        self,
        command: Annotated[str, Field(description="Shell text, run by `sh -c`.")],
        workdir: str | None = None,
        env: dict[str, str] | None = None,
        timeout: Annotated[float, Field(gt=0, description="Seconds. A background command has none.")] = 600,
        background: Annotated[bool, Field(description="Return at once, with an id for `process`.")] = False,
    ) -> types.CallToolResult:
        """Run a command in the sandbox."""
        if background:
            return text_result(f"started process {(await self._box.spawn(command, cwd=workdir, env=env)).id}")
        result = await self._box.exec(command, cwd=workdir, env=env, timeout=timeout)
        ending = f"timed out after {timeout:g}s" if result.timed_out else f"exit code {result.exit_code}"
        return text_result(
            ending + _sections(stdout=result.stdout, stderr=result.stderr), failed=result.exit_code != 0
        )

    async def process(
        self,
        action: Literal["list", "poll", "log", "kill"],
        id: Annotated[str | None, Field(description="As `exec` gave it. Not needed for `list`.")] = None,
        offset: Annotated[int, Field(ge=0, description="For `log`: the byte to start at.")] = 0,
        stream: Literal["stdout", "stderr"] = "stdout",
    ) -> types.CallToolResult:
        """List the sandbox's background processes, or poll, read or kill one."""
        if action == "list":
            lines = [
                f"{p.id}  {await _state_of(p)}  {p.command[-1][:200]}" for p in await self._box.processes()
            ]
            return text_result("\n".join(lines) or "no background processes")
        if id is None:
            raise ToolError(f"{action} needs an id; `list` shows them")
        process = await self._box.process(id)
        if action == "kill":
            await process.kill()
        state = await _state_of(process)
        if action != "log":
            return text_result(state)
        data = await process.read(stream, offset=offset, max_bytes=_SHOWN)
        return text_result(
            f"{state}; next offset {offset + len(data)}"
            + _sections(**{stream: data.decode(errors="replace")})
        )

    async def read(
        self,
        path: Where,
        offset: Annotated[int, Field(ge=1, description="The first line, from 1.")] = 1,
        limit: Annotated[int, Field(ge=1, description="The most lines.")] = 2000,
    ) -> types.CallToolResult:
        """Read a text file in the sandbox."""
        lines = re.findall(r"[^\n]*\n|[^\n]+", await self._text(path))
        if offset > max(len(lines), 1):
            raise ToolError(f"{path} has only {len(lines)} lines")
        shown, size = list[str](), 0
        for line in lines[offset - 1 : offset - 1 + limit]:
            if (size := size + len(line)) > _SHOWN and shown:
                break
            shown.append(_shortened(line))
        after = offset + len(shown)
        return text_result(
            "".join(shown)
            + (f"\n[{len(lines)} lines in all; go on with offset {after}]" if after <= len(lines) else "")
        )

    async def write(self, path: Where, content: str) -> types.CallToolResult:
        """Write a whole file in the sandbox, making its folders."""
        await self._box.write_file(path, content)
        return text_result(f"wrote {len(content.encode())} bytes to {path}")

    async def edit(
        self,
        path: Where,
        oldText: Annotated[str, Field(min_length=1, description="Exact text, which must occur once.")],
        newText: str,
        replaceAll: bool = False,
    ) -> types.CallToolResult:
        """Replace exact text in a file in the sandbox."""
        async with self._editing:
            text = await self._text(path)
            if not (count := text.count(oldText)):
                raise ToolError(f"oldText is not in {path}; read it again, and match its whitespace exactly")
            if count > 1 and not replaceAll:
                raise ToolError(
                    f"oldText is in {path} {count} times; give more of its surroundings, or set replaceAll"
                )
            await self._box.write_file(path, text.replace(oldText, newText))
        return text_result(f"made {count} replacement(s) in {path}")

    async def _text(self, path: str) -> str:
        with suppress(UnicodeError):
            if "\0" not in (text := (await self._box.read_file(path, max_bytes=_LARGEST_TEXT)).decode()):
                return text
        raise ToolError(f"{path} is not UTF-8 text; look at it with `exec`")


async def _state_of(process: AsyncProcess) -> str:
    try:
        return "running" if (code := await process.poll()) is None else f"exit code {code}"
    except WorkInterrupted as error:
        return error.reason


def _telling(
    method: Callable[..., Awaitable[types.CallToolResult]],
) -> Callable[..., Awaitable[types.CallToolResult]]:
    """This agent is on the host, so it may be told all of sandctl's errors."""

    @wraps(method)
    async def told(**arguments: Any) -> types.CallToolResult:
        try:
            return await method(**arguments)
        except SandctlError as error:
            raise ToolError(str(error)) from None

    return told


def _pump(read: Callable[[int], bytes], write: Callable[[bytes], object], end: Callable[[], None]) -> None:
    with suppress(OSError):
        while data := read(256 * 1024):
            write(data)
    with suppress(OSError):
        end()


def serve_stdio(controller: Controller, key: str) -> None:
    """Returns once the client has gone."""
    tools, context = _Tools(AsyncSandbox(Sandbox(controller, key))), controller.reconciler.context
    offered = {
        name: PythonTool(_telling(getattr(tools, name)), name, None, None, lambda: None, "built-in")
        for name in ("exec", "process", "read", "write", "edit")
    }
    ours, theirs = socket.socketpair()
    done = threading.Event()

    def follow_the_file() -> None:
        while not done.wait(_RELOAD_EVERY):
            with suppress(SandctlError, OSError):
                controller.refresh()

    def say(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    with ours:
        inward = (lambda size: os.read(0, size), ours.sendall, lambda: ours.shutdown(socket.SHUT_WR))
        outward = (ours.recv, say, lambda: ours.shutdown(socket.SHUT_RDWR))
        threading.Thread(target=_pump, args=inward, daemon=True).start()
        (answering := threading.Thread(target=_pump, args=outward, daemon=True)).start()
        if controller.source.path:
            threading.Thread(target=follow_the_file, daemon=True).start()
        try:
            with closing(
                Server(context.state, context.reporter, Registered(offered), context.clock.now)
            ) as server:
                server.serve_own_tools(theirs, key)
            answering.join()
        finally:
            done.set()
