"""The tools of `sandctl mcp`: one sandbox's commands and files, in the terms and sizes that a model can use."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from functools import wraps
from typing import Annotated, Any, Literal

from mcp import types
from pydantic import Field

from sandctl.api.arguments import BashText
from sandctl.api.background import AsyncProcess
from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import FileTooLarge, IsAFolder, ProcessNotFound, ToolError, WorkInterrupted
from sandctl.gateway.tools.python_tools import PythonTool
from sandctl.gateway.tools.tool import text_result
from sandctl.integrations.mcp.text_edit import TextFile
from sandctl.text import whole_characters
from sandctl_policy.errors import SandctlError

# What a model can use of one answer.
_SHOWN = 50_000
_PICTURES, _MOST_PICTURES = ("image/png", "image/jpeg"), 10
_LARGEST_TEXT = 16 * 1024 * 1024
_NOT_UTF8 = "\n[this file is not UTF-8, and \ufffd stands for the other bytes; `edit` keeps them, and `write` would not]"
Where = Annotated[str, Field(description="A path in the sandbox. A relative one starts at its workdir.")]
Handler = Callable[..., Awaitable[types.CallToolResult]]


class _Excerpt:
    """The start and the end of a text of any length."""

    def __init__(self, text: str = "") -> None:
        self._kept, self._length = "", 0
        self.add(text)

    def add(self, text: str) -> None:
        self._kept += text
        self._length += len(text)
        if self._length > _SHOWN:
            self._kept = self._kept[: _SHOWN // 2] + self._kept[-_SHOWN // 2 :]

    def __str__(self) -> str:
        gap = f"\n[{self._length - _SHOWN} characters left out]\n" if self._length > _SHOWN else ""
        return self._kept[: _SHOWN // 2] + gap + self._kept[_SHOWN // 2 :]


def _report(state: str, limits: Iterable[object], **streams: str) -> str:
    sections = (f"[{name}]\n{text}" for name, text in streams.items() if text)
    return "\n".join([state, *(f"[limit] {limit}" for limit in limits), *sections])


class _Tools:
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        # Two changes of one file at once would lose one.
        self._changing = asyncio.Lock()

    async def exec(
        self,
        command: Annotated[str, Field(description="Shell text, run by bash, or by sh where there is none.")],
        workdir: str | None = None,
        env: dict[str, str] | None = None,
        timeout: Annotated[float, Field(gt=0, description="Seconds. A background command has none.")] = 600,
        background: Annotated[bool, Field(description="Return at once, with an id for `process`.")] = False,
    ) -> types.CallToolResult:
        """Run a command in the sandbox."""
        script, folder = BashText(command), workdir or None
        if background:
            return text_result(f"started process {(await self._box.spawn(script, cwd=folder, env=env)).id}")
        # Streamed, since the end of a long output is what tells how it went.
        shown = {"stdout": _Excerpt(), "stderr": _Excerpt()}
        async with self._box.stream(script, cwd=folder, env=env, timeout=timeout) as running:
            async for piece in running:
                shown[piece.stream].add(piece.text)
        ending = f"timed out after {timeout:g}s" if running.timed_out else f"exit code {running.exit_code}"
        return text_result(
            _report(ending, running.limits, **{name: str(text) for name, text in shown.items()}),
            failed=running.exit_code != 0,
        )

    async def run_code(
        self,
        code: Annotated[str, Field(description="Python, as in a notebook's cell.")],
        context: Annotated[str | None, Field(description="Each name has variables of its own.")] = None,
        timeout: Annotated[float, Field(gt=0, description="Seconds. It is then interrupted.")] = 300,
    ) -> types.CallToolResult:
        """Run Python in the sandbox. Variables are kept between calls, and plots come back as images."""
        ran = await self._box.run_code(code, context=context, timeout=timeout)
        error = ran.error and (ran.error.traceback or f"{ran.error.name}: {ran.error.value}")
        state = f"timed out after {timeout:g}s" if ran.timed_out else "failed" if ran.error else "ok"
        state += "; the kernel had restarted, so earlier variables are gone" * ran.restarted
        shown = "\n".join(str(one["text/plain"]) for one in ran.results if "text/plain" in one)
        parts = {"stdout": ran.stdout, "stderr": ran.stderr, "result": shown, "error": error or ""}
        text = _report(state, ran.limits, **{name: str(_Excerpt(part)) for name, part in parts.items()})
        result = text_result(text, failed=ran.error is not None)
        pictures = [
            (kind, data)
            for one in ran.results
            for kind in _PICTURES
            if isinstance(data := one.get(kind), str)
        ]
        result.content += [
            types.ImageContent(type="image", mime_type=kind, data="".join(data.split()))
            for kind, data in pictures[:_MOST_PICTURES]
        ]
        return result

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
                f"{p.id}  {await _ending_of(p) or 'running'}  {' '.join(p.command[-1][:200].split())}"
                for p in await self._box.processes()
            ]
            return text_result("\n".join(lines) or "no background processes")
        if id is None:
            raise ToolError(f"{action} needs an id; `list` shows them")
        try:
            process = await self._box.process(id)
        except ProcessNotFound:
            raise ToolError(f"there is no process {id!r}; `list` shows them") from None
        if action == "kill":
            await process.kill()
        ending = await _ending_of(process)
        state, limits = ending or "running", await process.limits() if ending else ()
        if action != "log":
            return text_result(_report(state, limits))
        data = await process.read(stream, offset=offset, max_bytes=_SHOWN)
        if not ending or len(data) == _SHOWN:
            data = whole_characters(data)
        # An offset that the model chose may fall inside a character.
        text = (re.sub(rb"\A[\x80-\xbf]{1,3}", b"", data) if offset else data).decode(errors="replace")
        return text_result(_report(f"{state}; next offset {offset + len(data)}", limits, **{stream: text}))

    async def read(
        self,
        path: Where,
        offset: Annotated[int, Field(ge=1, description="The first line, from 1.")] = 1,
        limit: Annotated[int, Field(ge=1, description="The most lines.")] = 2000,
    ) -> types.CallToolResult:
        """Read a text file in the sandbox."""
        lines = (file := await self._open(path)).lines()
        if offset > max(len(lines), 1):
            raise ToolError(f"{path} has only {len(lines)} lines")
        shown, size = list[str](), 0
        for line in lines[offset - 1 : offset - 1 + limit]:
            if (size := size + len(line)) > _SHOWN and shown:
                break
            shown.append(str(_Excerpt(line)))
        after = offset + len(shown)
        return text_result(
            "".join(shown)
            + (f"\n[{len(lines)} lines in all; go on with offset {after}]" if after <= len(lines) else "")
            + ("" if file.is_utf8 else _NOT_UTF8)
        )

    async def write(self, path: Where, content: str) -> types.CallToolResult:
        """Write a whole file in the sandbox, making its folders."""
        async with self._changing:
            await self._box.write_file(path, content)
        return text_result(f"wrote {len(content.encode())} bytes to {path}")

    async def edit(
        self,
        path: Where,
        oldText: Annotated[str, Field(min_length=1, description="Exact text, which must occur once.")],
        newText: str,
        replaceAll: bool = False,
    ) -> types.CallToolResult:
        """Replace exact text in a file in the sandbox. A newline matches any line end, and the file keeps its own."""
        async with self._changing:
            content, count = (await self._open(path)).edited(oldText, newText, everywhere=replaceAll)
            await self._box.write_file(path, content)
        return text_result(f"made {count} replacement(s) in {path}")

    async def _open(self, path: str) -> TextFile:
        try:
            return TextFile(path, await self._box.read_file(path, max_bytes=_LARGEST_TEXT))
        except FileTooLarge:
            raise ToolError(f"{path} is over 16 MiB; use `exec`, with head, grep or sed") from None
        except IsAFolder as error:
            raise ToolError(f"{error}; list it with `exec`") from None


async def _ending_of(process: AsyncProcess) -> str | None:
    try:
        return None if (code := await process.poll()) is None else f"exit code {code}"
    except WorkInterrupted as error:
        return error.reason


def _telling(method: Handler) -> Handler:
    """This agent is on the host, so it may be told all of sandctl's errors."""

    @wraps(method)
    async def told(**arguments: Any) -> types.CallToolResult:
        try:
            return await method(**arguments)
        except SandctlError as error:
            raise ToolError(str(error)) from None

    return told


def agent_tools(box: AsyncSandbox) -> dict[str, PythonTool]:
    tools = _Tools(box)
    return {
        name: PythonTool(_telling(getattr(tools, name)), name, None, None, lambda: None, "built-in")
        for name in ("exec", "run_code", "process", "read", "write", "edit")
    }
