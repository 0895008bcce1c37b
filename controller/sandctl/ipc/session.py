"""One MCP connection. The SDK speaks the protocol; this frames it, bounds it, and answers what the SDK would not."""

import asyncio
import json
import select
import socket
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from sandctl.ipc.gate import Gate
from sandctl.ipc.inside.bridge import LONGEST_MESSAGE
from sandctl.ipc.tools.toolbox import Toolbox

MOST_HELD = 4 * LONGEST_MESSAGE
"""Of one sandbox's messages, half read or unanswered, over all its connections."""
_MOST_UNANSWERED = 256
_MOST_SUBSCRIPTIONS = 8
_LIST_CHANGED = b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n'


@cache
def _version() -> str:
    return version("sandctl")


class Session:
    def __init__(self, connection: socket.socket, gate: Gate, toolbox: Toolbox) -> None:
        self._connection = connection
        self._gate = gate
        self._toolbox = toolbox
        self._loop = asyncio.get_running_loop()
        self._writing = asyncio.Lock()
        self._unanswered: dict[types.RequestId, int] = {}
        self._answered = asyncio.Event()
        self._bus = InMemorySubscriptionBus()
        self._shook_hands = False
        self._listed: list[types.Tool] | None = None
        self._stamp: object = None
        self._changed = asyncio.Event()

    async def run(self, first: bytes) -> None:
        server: Server[Any] = Server(
            "sandctl",
            version=_version(),
            on_list_tools=self._list,
            on_call_tool=self._call,
            on_subscriptions_listen=ListenHandler(self._bus, max_subscriptions=_MOST_SUBSCRIPTIONS),
        )
        to_server, inbound = anyio.create_memory_object_stream[SessionMessage | Exception](0)
        outbound, from_server = anyio.create_memory_object_stream[SessionMessage](0)
        options = server.create_initialization_options(NotificationOptions(tools_changed=True))
        self._gate.followers.add(self._follow)
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(server.run, inbound, outbound, options)
                group.start_soon(self._answer, from_server)
                group.start_soon(self._announce)
                await self._read(first, to_server)
                await self._finish()
                group.cancel_scope.cancel()
        finally:
            self._gate.followers.discard(self._follow)
            self._gate.bytes.give(sum(self._unanswered.values()))
            for stream in (to_server, inbound, outbound, from_server):
                stream.close()

    async def _list(self, context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        self._listed = await self._toolbox.list(self._gate)
        return types.ListToolsResult(tools=self._listed)

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        return await self._toolbox.call(self._gate, params.name, params.arguments or {})

    def _follow(self) -> None:
        if self._stamp != (stamp := self._toolbox.stamp(self._gate)):
            self._stamp = stamp
            self._changed.set()

    async def _announce(self) -> None:
        self._listed = self._toolbox.known(self._gate)
        while await self._changed.wait():
            self._changed.clear()
            if (tools := await self._toolbox.list(self._gate)) != self._listed:
                self._listed = tools
                await (
                    self._write(_LIST_CHANGED) if self._shook_hands else self._bus.publish(ToolsListChanged())
                )

    async def _lines(self, data: bytes) -> AsyncGenerator[bytes | None, None]:
        """None for a line that was too long to hold. What is yielded is charged to the sandbox."""
        held, dropping = bytearray(), False
        try:
            while data:
                *ends, rest = data.split(b"\n")
                for piece, is_end in (*((end, True) for end in ends), (rest, False)):
                    if (
                        not dropping
                        and len(held) + len(piece) <= LONGEST_MESSAGE
                        and self._gate.bytes.take(len(piece), MOST_HELD)
                    ):
                        held += piece
                    elif not dropping:
                        self._gate.bytes.give(len(held))
                        held, dropping = bytearray(), True
                        yield None
                    if is_end:
                        line, held, dropping = bytes(held), bytearray(), False
                        yield line
                # Neither reading nor parsing need wait, and other sandboxes must have their turn.
                await asyncio.sleep(0)
                data = await self._loop.sock_recv(self._connection, 256 * 1024) or (b"\n" if held else b"")
        finally:
            self._gate.bytes.give(len(held))

    async def _read(
        self, first: bytes, to_server: MemoryObjectSendStream[SessionMessage | Exception]
    ) -> None:
        async with aclosing(self._lines(first)) as lines:
            async for line in lines:
                if line is None:
                    self._gate.note_flood("tool", "a message was too large")
                    await self._refuse(
                        None,
                        types.INVALID_REQUEST,
                        "the message is over 16 MiB, or too many large ones are waiting",
                    )
                    continue
                self._gate.bytes.give(len(line))
                if line.strip() and (message := await self._admit(line)):
                    await to_server.send(SessionMessage(message))
                while len(self._unanswered) >= _MOST_UNANSWERED:
                    self._answered.clear()
                    await self._answered.wait()
                await asyncio.sleep(0)

    async def _admit(self, line: bytes) -> types.JSONRPCMessage | None:
        try:
            message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValidationError as error:
            if error.errors(include_input=False)[0]["type"] == "json_invalid":
                await self._refuse(None, types.PARSE_ERROR, "Parse error")
            else:
                await self._refuse(_id_in(line), types.INVALID_REQUEST, "Invalid request")
            return None
        if isinstance(message, types.JSONRPCRequest):
            if message.id in self._unanswered:
                await self._refuse(
                    message.id, types.INVALID_REQUEST, "a request with this id is still running"
                )
                return None
            self._shook_hands = self._shook_hands or message.method == "initialize"
            self._gate.bytes.used += len(line)
            self._unanswered[message.id] = len(line)
            if message.method == "subscriptions/listen":
                self._settle(message.id)  # it is never answered, so it must not be waited for
        elif isinstance(message, types.JSONRPCNotification) and message.method == "notifications/cancelled":
            self._settle((message.params or {}).get("requestId"))
        return message

    def _settle(self, request: object) -> None:
        if isinstance(request, str | int):
            self._gate.bytes.give(self._unanswered.pop(request, 0))
            self._answered.set()

    async def _finish(self) -> None:
        """A client that has only stopped writing is still owed its answers. One that has gone is not."""
        hung_up = select.poll()
        hung_up.register(self._connection, select.POLLHUP)
        while self._unanswered and not hung_up.poll(0):
            self._answered.clear()
            with anyio.move_on_after(0.1):
                await self._answered.wait()

    async def _answer(self, from_server: MemoryObjectReceiveStream[SessionMessage]) -> None:
        async for sent in from_server:
            try:
                line = sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode()
            except ValueError:  # half a surrogate pair, as in a file name that is not UTF-8
                plain = sent.message.model_dump(by_alias=True, exclude_unset=True)
                line = json.dumps(plain, ensure_ascii=False).encode(errors="replace")
            await self._write(line + b"\n")
            if isinstance(sent.message, types.JSONRPCResponse | types.JSONRPCError):
                self._settle(sent.message.id)

    async def _refuse(self, request: object, code: int, reason: str) -> None:
        reply = {"jsonrpc": "2.0", "id": request, "error": {"code": code, "message": reason}}
        await self._write(json.dumps(reply).encode() + b"\n")

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            await self._loop.sock_sendall(self._connection, data)


def _id_in(line: bytes) -> object:
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        if isinstance(request := json.loads(line)["id"], str | int):
            return request
    return None
