"""An MCP server on the host: started on first need, shared by all sandboxes, and restarted with backoff."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sandctl.errors import ToolError, describe
from sandctl.gateway.tools.launching import prepare
from sandctl.gateway.tools.library_logs import silence_on_this_thread
from sandctl.gateway.tools.tool import Call, Tool
from sandctl.reporting import Reporter
from sandctl.store.disk import private_folder
from sandctl.store.state import State
from sandctl_policy.policy import Policy
from sandctl_policy.programs import SEPARATOR, Definition

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 60.0
_START_PATIENCE, _LIST_PATIENCE, _CALL_PATIENCE = 120.0, 15.0, 10.0
_RELIST_EVERY = 60.0
_MOST_PAGES = 100
_LONGEST_PROGRESS = 4000
_LARGEST_LOG = 1024 * 1024


class Upstream:
    def __init__(self, definition: Definition, policy: Policy, state: State, reporter: Reporter) -> None:
        self.tools: dict[str, Tool] = {}
        """The server's tools. They stay listed while it restarts."""
        self.version = 0
        self._definition = definition
        self._policy = policy
        self._state = state
        self._reporter = reporter
        self._log = os.path.join(state.folder, "programs", f"{definition.name}.log")
        self._task: asyncio.Task[None] | None = None
        self._client: Client | None = None
        self._tried, self._up, self._relist = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def _identity(self) -> object:
        program = self._definition.program
        paths = [program.path_of(index) or "" for index in range(len(program.argv))] if program else []
        return self._definition.text, program, [self._policy.files.get(path) for path in paths]

    def same_as(self, other: "Upstream") -> bool:
        return self._identity() == other._identity()

    async def started(self) -> None:
        """Starts the server if need be, and waits a while for its first attempt.

        If it is slower, its tools are announced later.
        """
        if self._task is None:
            # It serves every sandbox, so it must not wait for the turns of the one that needed it first.
            self._task = asyncio.create_task(self._keep_running(), context=Context())
            asyncio.get_running_loop().call_later(_LIST_PATIENCE, self._tried.set)
        await self._tried.wait()

    async def _keep_running(self) -> None:
        pause = _FIRST_BACKOFF
        while True:
            began = time.monotonic()
            try:
                await self._run_once()
            except Exception as error:
                cause: BaseException = error
                while isinstance(cause, BaseExceptionGroup):
                    cause = cause.exceptions[0]
                problem = (
                    self._policy.redact(describe(cause) if isinstance(cause, Exception) else "")
                    or type(cause).__name__
                )
            finally:
                self._client = None
                self._up.clear()
                self._tried.set()
            pause = (
                _FIRST_BACKOFF
                if time.monotonic() > began + _LONGEST_BACKOFF
                else min(pause * 2, _LONGEST_BACKOFF)
            )
            name, log = self._definition.name, {"log": self._log} if self._definition.program else {}
            self._reporter.warning(
                "an MCP server is down", server=name, retry_in=f"{pause:g}s", error=problem, **log
            )
            self._state.events.add(
                time.time(), "server", "", name, "failed", reason="; see ".join([problem, *log.values()])
            )
            await asyncio.sleep(pause)

    async def _run_once(self) -> None:
        async with (
            asyncio.timeout(_START_PATIENCE) as starting,
            Client(
                self._transport(), message_handler=self._on_message, cache=None, validate_tool_results=False
            ) as client,
            anyio.create_task_group() as group,
        ):
            group.start_soon(self._subscribe, client)
            while True:
                self._relist.clear()
                await self._list(client)
                starting.reschedule(None)
                self._client = client
                self._up.set()
                self._tried.set()
                with anyio.move_on_after(_RELIST_EVERY):
                    await self._relist.wait()
                with suppress(OSError):
                    if os.path.getsize(self._log) > _LARGEST_LOG:
                        os.truncate(self._log, 0)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """Relays the server's messages, to learn at once when they end."""
        settings, program = self._definition.settings, self._definition.program
        async with AsyncExitStack() as stack:
            if program:
                launch = prepare(program, self._policy, self._state)
                private_folder(os.path.dirname(self._log))
                log = stack.enter_context(
                    os.fdopen(os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "a")
                )
                parameters = StdioServerParameters(
                    command=launch.argv[0], args=launch.argv[1:], env=launch.env, cwd=launch.cwd
                )
                read, write = await stack.enter_async_context(stdio_client(parameters, log))
            else:
                http = httpx2.AsyncClient(headers=settings["headers"], timeout=httpx2.Timeout(30, read=None))
                await stack.enter_async_context(http)
                silence_on_this_thread()  # again, since a client's parts are imported as it is made
                transport = streamable_http_client(
                    settings["url"] or "", http_client=http, max_sse_event_size=16 * 1024 * 1024
                )
                read, write = await stack.enter_async_context(transport)
            into, relayed = anyio.create_memory_object_stream[SessionMessage | Exception](0)

            async def relay() -> None:
                with into, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in read:
                        await into.send(message)
                self._up.clear()
                self._relist.set()

            async with relayed, anyio.create_task_group() as group:
                group.start_soon(relay)
                yield relayed, write
                group.cancel_scope.cancel()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._relist.set()

    async def _subscribe(self, client: Client) -> None:
        with suppress(Exception):  # an older server announces changes unasked
            async with client.listen(tools_list_changed=True) as changes:
                async for _ in changes:
                    self._relist.set()

    async def _list(self, client: Client) -> None:
        listed, cursor = list[types.Tool](), None
        async with asyncio.timeout(_START_PATIENCE):
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                listed += page.tools
                if not (cursor := page.next_cursor):
                    break
        tools = {}
        for tool in listed:
            name = f"{self._definition.name}{SEPARATOR}{tool.name}"
            run = partial(self._call, tool.name)
            tools[name] = Tool(
                tool.model_copy(update={"name": name}), "file", self._definition.settings["timeout"], run
            )
        self.tools, self.version = tools, self.version + 1

    async def _call(self, name: str, call: Call) -> types.CallToolResult:
        with anyio.move_on_after(_CALL_PATIENCE):
            await self._up.wait()
        if self._client is None:
            raise ToolError(f"the server {self._definition.name} is down; on the host, see `sandctl events`")

        async def pass_on(progress: float, total: float | None, message: str | None) -> None:
            if call.report:
                await call.report(
                    progress, total, message and self._policy.redact(message)[:_LONGEST_PROGRESS]
                )

        try:
            return await self._client.call_tool(
                name, call.arguments, progress_callback=pass_on if call.report else None
            )
        except MCPError as error:
            if error.code == types.CONNECTION_CLOSED:
                self._up.clear()
            self._relist.set()  # which also tells whether it is still there
            raise ToolError(f"the server {self._definition.name} failed: {error.message}") from None

    def close(self) -> None:
        self._tried.set()
        if self._task:
            self._task.cancel()
