"""The leader's socket. A connection carries one request, and then the leader's lines of JSON until its answer.

The leader says something every few seconds, so a caller can tell slow work from a frozen process.
"""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from sandctl import errors
from sandctl.errors import StateError, describe
from sandctl.forking import keep_from_children
from sandctl.reporting import Reporter
from sandctl.service.watcher_status import watcher_status
from sandctl.service.wire import PROTOCOL, socket_path
from sandctl.store import sockets
from sandctl.store.disk import remove_file
from sandctl.store.state import State
from sandctl.waiting import call_on_loop, next_connection
from sandctl_policy import errors as policy_errors
from sandctl_policy.errors import PolicyError, SandctlError
from sandctl_policy.tree import Source

Message = dict[str, Any]
RESTART = (
    "the watcher and this command are different versions of sandctl; upgrade both, and restart the watcher"
)
_HEARTBEAT = 1.0
_LONGEST_LINE = 2**30
_RETRY = 0.1


class LeaderGone(Exception):
    """The leader ended before it answered, or is not listening yet. The request may be made again."""


class LeaderSilent(StateError):
    def __init__(self, state: State) -> None:
        who = "watcher" if state.locks.watcher().held_exclusively() else "process that leads this instance"
        super().__init__(
            f"the {who} (pid {leader_pid(state)}) does not answer; resume it if it is suspended, or else end it"
        )


def leader_pid(state: State) -> int | None:
    return state.locks.leader().holder() or (watcher_status(state) or {}).get("pid")


async def ask(state: State, request: Message, reporter: Reporter, patience: float | None) -> Message:
    """Sends one request. Raises LeaderSilent if the leader says nothing for `patience` seconds."""
    try:
        connection = sockets.connect(socket_path(state.folder), 0)
    except (FileNotFoundError, ConnectionError, BlockingIOError):
        raise LeaderGone from None
    keep_from_children(connection)
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
    try:
        writer.write(_line(request | {"protocol": PROTOCOL}))
        while True:
            async with asyncio.timeout(patience):
                message: Message = json.loads(await reader.readline())
            if "say" in message:
                level, arguments, fields = message["say"]
                getattr(reporter, level)(*arguments, **fields)
            elif message:
                break
    except TimeoutError:
        raise LeaderSilent(state) from None
    except (OSError, ValueError):
        raise LeaderGone from None
    finally:
        writer.close()
    if "failed" in message:
        raise _rebuilt(message)
    # The first release's watcher treats every request that it does not know as a reload.
    if "protocol" not in message and request["op"] not in ("reload", "tools"):
        raise StateError(RESTART)
    return message


def _line(message: Message) -> bytes:
    return json.dumps(message, default=str).encode() + b"\n"


def _described(error: Exception) -> Message:
    kind = next(k for k in (*type(error).__mro__, SandctlError) if k.__module__.endswith(".errors"))
    data = {name: value for name, value in vars(error).items() if isinstance(value, str | int | None)}
    return {"failed": describe(error), "kind": kind.__name__, "data": data}


def _rebuilt(message: Message) -> Exception:
    kind = {**vars(policy_errors), **vars(errors)}.get(message.get("kind", ""), SandctlError)
    if kind is PolicyError:
        return PolicyError.at(Source(), message["failed"])
    error: Exception = kind.__new__(kind)
    error.args = (message["failed"],)
    vars(error).update(message.get("data", {}))
    return error


class Peer:
    """The process that has made a request. As a reporter, it may be used from any thread."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._loop = asyncio.get_running_loop()

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(_line(message))

    def _say(self, level: str, *arguments: str | None, **fields: Any) -> None:
        call_on_loop(self._loop, self.send, {"say": [level, arguments, fields]})

    def info(self, event: str, **fields: Any) -> None:
        self._say("info", event, **fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._say("warning", event, **fields)

    def error(self, event: str, **fields: Any) -> None:
        self._say("error", event, **fields)

    def progress(self, subject: str, text: str | None) -> None:
        self._say("progress", subject, text)


class ControlServer:
    def __init__(self, state: State, handle: Callable[[Message, Peer], Awaitable[Message]]) -> None:
        """`handle` is cancelled when its peer goes."""
        self._path = socket_path(state.folder)
        self._handle = handle
        self._listener = sockets.listen(self._path, 0o600)
        self._listener.setblocking(False)
        self._serving: set[asyncio.Task[None]] = set()
        self._accepting = asyncio.create_task(self._accept())
        self._accepting.add_done_callback(lambda _: self._listener.close())

    async def _accept(self) -> None:
        while True:
            connection = await next_connection(self._listener, _RETRY)
            keep_from_children(connection)
            self._serving.add(task := asyncio.create_task(self._serve(connection)))
            task.add_done_callback(self._serving.discard)
            task.add_done_callback(lambda _, opened=connection: opened.close())  # type: ignore[misc]

    async def _serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
        peer, tasks = Peer(writer), list[asyncio.Task[None]]()

        async def hang_up() -> None:
            with suppress(OSError):
                await reader.read()

        try:
            with suppress(OSError, ValueError):
                request = json.loads(await reader.readline())
                tasks = [asyncio.create_task(self._answer(request, peer)), asyncio.create_task(hang_up())]
                if "protocol" in request:  # the first release takes the first line for the answer
                    peer.send({})
                while not (
                    await asyncio.wait(tasks, timeout=_HEARTBEAT, return_when=asyncio.FIRST_COMPLETED)
                )[0]:
                    peer.send({})
                writer.close()
                if tasks[0].done():
                    await writer.wait_closed()
        finally:
            writer.transport.abort()
            for task in tasks:
                task.cancel()

    async def _answer(self, request: Message, peer: Peer) -> None:
        try:
            if request.get("protocol") != PROTOCOL:
                raise StateError(RESTART)
            reply = await self._handle(request, peer)
        except LeaderGone:
            return
        except Exception as error:
            reply = _described(error)
        peer.send(reply | {"protocol": PROTOCOL})

    def stop_listening(self) -> None:
        remove_file(self._path)
        self._accepting.cancel()

    async def close(self) -> None:
        """Closes every connection. Callers that are still waiting then ask the next leader."""
        self.stop_listening()
        for task in self._serving:
            task.cancel()
        await asyncio.wait([self._accepting, *self._serving])
