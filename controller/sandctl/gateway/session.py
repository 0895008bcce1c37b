"""One MCP connection. The SDK speaks the protocol; this frames it, bounds it, and answers what the SDK would not."""

import asyncio
import json
import socket
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from functools import cache
from importlib.metadata import version
from itertools import islice
from typing import Any

import anyio
from anyio.abc import TaskStatus
from anyio.streams.memory import MemoryObjectSendStream
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from sandctl.gateway.batches import Batch, error_line, is_batch, members
from sandctl.gateway.gate import Gate
from sandctl.gateway.inside.bridge import BATCH_REVISION, LONGEST_MESSAGE, MOST_BATCHED, has_no_reader
from sandctl.gateway.tools.progress import relayed
from sandctl.gateway.tools.toolbox import Toolbox
from sandctl.gateway.weighing import BYTES_PER_VALUE, MOST_VALUES, id_in, values_in

MOST_HELD = 4 * LONGEST_MESSAGE
"""The most bytes held for one sandbox's half-read or unanswered messages, over all its connections.

Parsed values count too.
"""
_HEAVIEST_KEPT = 256 * 1024
_MOST_UNANSWERED = 256
_MOST_SUBSCRIPTIONS = 8
_LISTEN = "subscriptions/listen"
_LIST_CHANGED = b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n'


@cache
def _version() -> str:
    return version("sandctl")


def _is_stateless(message: types.JSONRPCMessage) -> bool:
    """From 2026-07-28 on there is no handshake, and each request names its revision."""
    if not isinstance(message, types.JSONRPCRequest) or message.method == "initialize":
        return False
    meta = (message.params or {}).get("_meta")
    return isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta


class Session:
    def __init__(self, connection: socket.socket, gate: Gate, toolbox: Toolbox) -> None:
        self._connection = connection
        self._gate = gate
        self._toolbox = toolbox
        self._loop = asyncio.get_running_loop()
        self._writing = asyncio.Lock()
        self._unanswered: dict[types.RequestId, int] = {}
        self._in_hand = 0
        """The bytes charged for the current line, less those that have been passed on to its requests."""
        self._answered = asyncio.Event()
        self._bus = InMemorySubscriptionBus()
        self._batches: set[Batch] = set()
        self._group = anyio.create_task_group()
        self._inboxes: dict[bool, MemoryObjectSendStream[SessionMessage | Exception]] = {}
        self._handshake_revision: str | None = None
        self._listed: list[types.Tool] | None = None
        self._stamp: object = None
        self._changed = asyncio.Event()

    async def run(self, first: bytes) -> None:
        self._gate.followers.add(self._follow)
        try:
            async with self._group:
                self._group.start_soon(self._announce)
                await self._read(first)
                await self._finish()
                self._group.cancel_scope.cancel()
        finally:
            self._gate.followers.discard(self._follow)
            self._gate.bytes.give(self._in_hand + sum(self._unanswered.values()))
            for batch in self._batches:
                batch.release()

    async def _serve(self, stateless: bool, *, task_status: TaskStatus[None]) -> None:
        """Runs one SDK server for the stateless protocol or for the handshake one.

        A server keeps to the kind of its first request, but a client may probe in one and go on in the other.
        """
        server: Server[Any] = Server(
            "sandctl",
            version=_version(),
            on_list_tools=self._list,
            on_call_tool=self._call,
            on_subscriptions_listen=ListenHandler(self._bus, max_subscriptions=_MOST_SUBSCRIPTIONS),
        )
        options = server.create_initialization_options(NotificationOptions(tools_changed=True))
        self._inboxes[stateless], inbound = anyio.create_memory_object_stream[SessionMessage | Exception](0)
        outbound, from_server = anyio.create_memory_object_stream[SessionMessage](0)
        with self._inboxes[stateless], inbound, outbound:
            async with anyio.create_task_group() as group:
                group.start_soon(server.run, inbound, outbound, options)
                task_status.started()
                # Close this before the server has ended, or its last messages would wait for a reader.
                with from_server:
                    async for sent in from_server:
                        await self._answer(sent.message)

    async def _list(self, context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        with self._toolbox.reporting(self._gate):
            self._listed = await self._toolbox.list(self._gate)
        return types.ListToolsResult(tools=self._listed)

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        wants_progress = (params.meta or {}).get("progress_token") is not None
        with self._toolbox.reporting(self._gate):
            async with (
                relayed(context.session.report_progress) if wants_progress else nullcontext() as report
            ):
                return await self._toolbox.call(self._gate, params.name, params.arguments or {}, report)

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
                await self._bus.publish(ToolsListChanged())
                if self._handshake_revision is not None:
                    await self._write(_LIST_CHANGED)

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
                # Reading and parsing may never block, so yield to the other sandboxes.
                await asyncio.sleep(0)
                data = await self._loop.sock_recv(self._connection, 256 * 1024) or (b"\n" if held else b"")
        finally:
            self._gate.bytes.give(len(held))

    async def _read(self, first: bytes) -> None:
        async with aclosing(self._lines(first)) as lines:
            async for line in lines:
                if line is None:
                    await self._too_large(
                        None, "the message is over 16 MiB, or too many large ones are waiting"
                    )
                    continue
                self._in_hand, values = len(line), values_in(line)
                if values > MOST_VALUES:
                    reason = (
                        f"the message holds over {MOST_VALUES:,} values; send them in parts, or as one string"
                    )
                    await self._too_large(id_in(line), reason)
                elif not self._gate.bytes.take(values * BYTES_PER_VALUE, MOST_HELD):
                    await self._too_large(
                        id_in(line), "too many large messages are waiting; send it again later"
                    )
                else:
                    self._in_hand += values * BYTES_PER_VALUE
                    await (self._take_batch(line) if is_batch(line) else self._take(line))
                self._gate.bytes.give(self._in_hand)
                self._in_hand = 0

    async def _too_large(self, request: object, reason: str) -> None:
        self._gate.note_flood("tool", "a message was too large")
        await self._refuse(request, reason)

    async def _take_batch(self, line: bytes) -> None:
        try:
            found = list(islice(members(line), MOST_BATCHED + 1))
        except (ValueError, RecursionError):
            await self._refuse(None, "Parse error", code=types.PARSE_ERROR)
            return
        if self._handshake_revision != BATCH_REVISION:
            await self._refuse(None, f"only revision {BATCH_REVISION} has batches; send one message a line")
        elif not 0 < len(found) <= MOST_BATCHED:
            await self._refuse(None, f"a batch holds from 1 to {MOST_BATCHED} messages")
        else:
            self._batches.add(batch := Batch(self._gate.bytes, MOST_HELD))
            for member in found:
                await self._take(member, batch)
            batch.all_read = True
            await self._answer_if_complete(batch)
        await asyncio.sleep(0)

    async def _take(self, line: bytes, batch: Batch | None = None) -> None:
        if line.strip() and (message := await self._admit(line, batch)):
            if (stateless := _is_stateless(message)) not in self._inboxes:
                await self._group.start(self._serve, stateless)
            # Only a request shows which protocol it uses, so anything else goes to both servers.
            for era in [stateless] if isinstance(message, types.JSONRPCRequest) else list(self._inboxes):
                await self._inboxes[era].send(SessionMessage(message))
        while len(self._unanswered) >= _MOST_UNANSWERED:
            self._answered.clear()
            await self._answered.wait()
        await asyncio.sleep(0)

    async def _admit(self, line: bytes, batch: Batch | None) -> types.JSONRPCMessage | None:
        try:
            message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValidationError as error:
            if (fault := error.errors(include_input=False)[0])["type"] == "json_invalid":
                # It may still have an id, as where a client has cut a string within a surrogate pair.
                await self._refuse(id_in(line), fault["msg"], batch, types.PARSE_ERROR)
            else:
                await self._refuse(id_in(line), "Invalid request", batch)
            return None
        if isinstance(message, types.JSONRPCRequest):
            if message.id in self._unanswered:
                await self._refuse(message.id, "a request with this id is still running", batch)
                return None
            if batch and message.method in ("initialize", _LISTEN):
                await self._refuse(message.id, f"{message.method} can't be part of a batch", batch)
                return None
            weight = len(line) + values_in(line) * BYTES_PER_VALUE if batch else self._in_hand
            # The SDK keeps these for as long as the connection lasts.
            if message.method in ("initialize", _LISTEN) and weight > _HEAVIEST_KEPT:
                await self._too_large(message.id, f"{message.method} takes at most 256 KiB, once parsed")
                return None
            if message.method == "initialize":
                self._handshake_revision = str((message.params or {}).get("protocolVersion"))[:32]
            if message.method != _LISTEN:  # it is never answered, so it must not be waited for
                self._in_hand -= weight
                self._unanswered[message.id] = weight
            if batch:
                batch.awaited.add(message.id)
        elif isinstance(message, types.JSONRPCNotification) and message.method == "notifications/cancelled":
            request = (message.params or {}).get("requestId")
            if isinstance(request, str | int):
                await self._settle(request, None)
        return message

    async def _settle(self, request: types.RequestId, answer: bytes | None) -> None:
        """A request that was cancelled has no answer."""
        if batch := next((batch for batch in self._batches if request in batch.awaited), None):
            batch.awaited.remove(request)
            if answer:
                batch.add(request, answer)
            await self._answer_if_complete(batch)
        elif answer:
            await self._write(answer + b"\n")
        self._gate.bytes.give(self._unanswered.pop(request, 0))
        self._answered.set()

    async def _answer_if_complete(self, batch: Batch) -> None:
        if batch.all_read and not batch.awaited:
            if batch.answers:
                await self._write(b"[%b]\n" % b",".join(batch.answers))
            self._batches.discard(batch)
            batch.release()

    async def _finish(self) -> None:
        """A client that has only stopped writing is still owed its answers. One that has gone is not."""
        while self._unanswered and not has_no_reader(self._connection.fileno()):
            self._answered.clear()
            with anyio.move_on_after(0.1):
                await self._answered.wait()

    async def _answer(self, message: types.JSONRPCMessage) -> None:
        try:
            line = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        except ValueError:  # half a surrogate pair, as in a file name that is not UTF-8
            plain = message.model_dump(by_alias=True, exclude_unset=True)
            line = json.dumps(plain, ensure_ascii=False).encode(errors="replace")
        if isinstance(message, types.JSONRPCResponse | types.JSONRPCError) and message.id is not None:
            await self._settle(message.id, line)
        else:
            await self._write(line + b"\n")

    async def _refuse(
        self, request: object, reason: str, batch: Batch | None = None, code: int = types.INVALID_REQUEST
    ) -> None:
        if batch:
            batch.add(request, error_line(request, code, reason))
        else:
            await self._write(error_line(request, code, reason) + b"\n")

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            await self._loop.sock_sendall(self._connection, data)
