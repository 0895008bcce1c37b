"""The sandboxes' listeners, and the one event loop that serves them all."""

import asyncio
import importlib
import json
import os
import resource
import socket
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from sandctl.forking import keep_from_children
from sandctl.gateway.credentials.vault import Vault
from sandctl.gateway.folder import BROWSER_SOCKET, EGRESS_SOCKET, MCP_SOCKET, SOCKET_NAMES
from sandctl.gateway.gate import Gate
from sandctl.gateway.inside.bridge import TOO_MANY
from sandctl.gateway.relay import MOST_STREAMS, refuse
from sandctl.gateway.sockets import Registered
from sandctl.gateway.turns import FairLoop, Share, whose
from sandctl.ids import StorageId
from sandctl.reporting import Reporter
from sandctl.store import sockets
from sandctl.store.disk import remove_file
from sandctl.store.grants import storage_named_by
from sandctl.store.state import State
from sandctl.threads import interruptibly, start_thread
from sandctl_policy.identity import SandboxKey

if TYPE_CHECKING:
    from sandctl.gateway.tools.toolbox import Toolbox

MOST_CONNECTIONS = 32
# What a package manager may open, and keep open while it waits for the others.
_WANTED_AT_ONCE = 64
_ROOM_LOOK_EVERY = 0.05
_CLOSING_PATIENCE = 10.0
# Changes made by another process announce themselves to nobody.
_FOLLOW_EVERY = 0.5
_RAISE_LIMIT = "raise `ulimit -n` for the process that runs sandctl"


def _most_in_all() -> int:
    """The most connections that this process serves.

    Each takes up to three descriptors, and the process needs some for itself.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit // 4 if limit > 0 else 2**20


def _turn_away(connection: socket.socket, reason: str) -> None:
    """Refuses the connection at once. Clients keep MCP connections for hours, so waiting for a place would not help."""
    refusal = {"jsonrpc": "2.0", "id": None, "error": {"code": TOO_MANY, "message": reason}}
    with connection, suppress(OSError):
        connection.send(json.dumps(refusal).encode() + b"\n")


class _Listener:
    def __init__(self, path: str) -> None:
        self.path = path
        # Open to all, since the container's user may be anyone. A closed folder above keeps the host's users out.
        self.socket = sockets.listen(path, 0o666)
        self.socket.setblocking(False)
        self.socket.listen(2 * MOST_STREAMS)  # connections that have no place yet wait in this queue
        self._identity = sockets.identity(path)

    @property
    def in_place(self) -> bool:
        return self._identity is not None and sockets.identity(self.path) == self._identity


class Server:
    def __init__(
        self, state: State, reporter: Reporter, registered: Registered, now: Callable[[], float], vault: Vault
    ) -> None:
        self._state = state
        self._reporter = reporter
        self._registered = registered
        self._now = now
        self._vault = vault
        self._lock = threading.Lock()
        self._listeners: dict[str, list[_Listener]] = {}
        self._gates: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._shares = weakref.WeakValueDictionary[StorageId, Share]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._toolbox: Toolbox | None = None
        self._following: asyncio.TimerHandle | None = None
        self._loop = FairLoop()
        try:
            self._thread = start_thread("sockets", self._loop.run_forever)
        except OSError:
            self._loop.close()
            raise

    def serves(self, folder: str) -> bool:
        # Counted, since a failure may have cut `serve` short.
        return sum(listener.in_place for listener in self._listeners.get(folder, ())) == len(SOCKET_NAMES)

    def serve(self, folder: str) -> None:
        """Takes over from whoever listens there. Connections that are open stay with them."""
        socket_name = os.path.basename(folder)
        with self._lock:
            self._withdraw(folder)
            # The socket is the identity: nothing that a client says decides whose it is.
            share = self._shares.setdefault(storage_named_by(socket_name), Share())
            gate = Gate(self._state, self._now, share, socket_name=socket_name)
            self._gates.add(gate)
            self._listeners[folder] = []
            for name, handle in {
                EGRESS_SOCKET: self._egress,
                BROWSER_SOCKET: self._browser,
                MCP_SOCKET: self._mcp,
            }.items():
                self._listeners[folder].append(listener := _Listener(os.path.join(folder, name)))
                self._loop.call_soon_threadsafe(self._listen, listener.socket, gate, handle)

    def _listen(
        self,
        listener: socket.socket,
        gate: Gate,
        handle: Callable[[socket.socket, Gate], Coroutine[Any, Any, None]],
    ) -> None:
        def pause(seconds: float) -> None:
            self._loop.remove_reader(listener)
            self._loop.call_later(seconds, self._listen, listener, gate, handle)

        def accept() -> None:
            if handle != self._mcp and not self._has_room_for_a_stream(gate):
                gate.note_flood("egress", f"connections wait their turn; {_RAISE_LIMIT}", "delayed")
                pause(_ROOM_LOOK_EVERY)  # in the listener's queue, they cost no descriptor
                return
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # out of descriptors, most likely; it would be retried without pause
                self._reporter.warning("can't accept a connection", error=error.strerror)
                pause(1)
                return
            if len(self._tasks) >= _most_in_all():
                gate.note_flood("tool", reason := f"all sandboxes have too many connections; {_RAISE_LIMIT}")
                _turn_away(connection, reason)
                return
            connection.setblocking(False)
            keep_from_children(connection)
            self._start(self._guarded(connection, gate, handle(connection, gate)))

        if listener.fileno() >= 0:
            self._loop.add_reader(listener, accept)

    def _has_room_for_a_stream(self, gate: Gate) -> bool:
        """A sandbox may use a quarter of all connections.

        If that is too few it may borrow more, but never the last ones.
        """
        most, taken = _most_in_all(), len(self._tasks)
        if gate.streams.used <= most // 4:
            return taken < most - most // 16  # the rest are for tools
        return gate.streams.used < _WANTED_AT_ONCE and taken < most - most // 8

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        if self._following is None:
            self._following = self._loop.call_later(_FOLLOW_EVERY, self._follow)

    async def _guarded(self, connection: socket.socket, gate: Gate, work: Coroutine[Any, Any, None]) -> None:
        # Fair scheduling starts only after the first step, so a connection over the limit is turned away without
        # waiting.
        whose.set(gate.share)
        with connection:
            try:
                await work
            except* OSError:
                pass
            except* Exception as errors:
                self._reporter.error("a connection failed", error=repr(errors.exceptions[0]))

    async def _mcp(self, connection: socket.socket, gate: Gate) -> None:
        if not gate.connections.take(1, MOST_CONNECTIONS):
            gate.note_flood("tool", "too many connections")
            _turn_away(connection, f"this sandbox already has {MOST_CONNECTIONS} connections; close one")
            return
        try:
            # A probe says nothing, and must not cost the SDK's import.
            if first := await self._loop.sock_recv(connection, 65536):
                toolbox = await self._tools()
                from sandctl.gateway.session import Session

                await Session(connection, gate, toolbox).run(first)
        finally:
            gate.connections.give(1)

    async def _egress(self, connection: socket.socket, gate: Gate) -> None:
        from sandctl.gateway.egress.proxy import Proxy

        await self._counted(connection, gate, Proxy(connection, gate, self._vault).run)

    async def _browser(self, connection: socket.socket, gate: Gate) -> None:
        from sandctl.gateway.devtools import join

        if open_browser := self._registered.open_browser:
            await self._counted(connection, gate, lambda: join(connection, gate, open_browser))

    async def _counted(
        self, connection: socket.socket, gate: Gate, serve: Callable[[], Awaitable[None]]
    ) -> None:
        if not gate.streams.take(1, MOST_STREAMS):
            gate.note_flood("egress", "too many connections")
            if gate.streams.take(1, 2 * MOST_STREAMS):  # past twice the limit, don't even answer
                reason = f"this sandbox already has {MOST_STREAMS} connections"
                serve = partial(refuse, connection, 429, reason)
            else:
                return
        try:
            await serve()
        finally:
            gate.streams.give(1)

    async def _tools(self) -> "Toolbox":
        if self._toolbox is None:
            await asyncio.to_thread(importlib.import_module, "sandctl.gateway.session")
            from sandctl.gateway.tools.library_logs import silence_on_this_thread
            from sandctl.gateway.tools.toolbox import Toolbox

            silence_on_this_thread()
            self._toolbox = self._toolbox or Toolbox(self._state, self._reporter, self._registered)
        return self._toolbox

    def serve_own_tools(self, connection: socket.socket, key: SandboxKey) -> None:
        """Serves an agent on the host until it hangs up.

        It gets only this process's tools, as the sandbox's built-in ones.
        """

        async def serve() -> None:
            (await self._tools()).built_in_only = True
            self._gates.add(gate := Gate(self._state, self._now, Share(), key=key))
            self._following = self._loop.call_later(_FOLLOW_EVERY, self._follow)
            await self._guarded(connection, gate, self._mcp(connection, gate))

        connection.setblocking(False)
        interruptibly((served := asyncio.run_coroutine_threadsafe(serve(), self._loop)).exception)
        served.result()

    def _follow(self) -> None:
        if self._following:
            self._following.cancel()
        with self._lock:
            open_now = [gate for gate in self._gates if gate.connections.used or gate.streams.used]
        busy = open_now or self._tasks
        self._following = self._loop.call_later(_FOLLOW_EVERY, self._follow) if busy else None
        with suppress(Exception):  # whatever is wrong with the state, the next call reports it
            if self._toolbox:
                self._toolbox.follow()
        for follower in (follower for gate in open_now for follower in list(gate.followers)):
            with suppress(Exception):
                follower()

    def tidy(self) -> None:
        with self._lock:
            for folder in [
                folder for folder in self._listeners if not self.serves(folder) and not os.path.isdir(folder)
            ]:
                self._withdraw(folder)
        self._loop.call_soon_threadsafe(self._follow)

    def withdraw(self, folder: str) -> None:
        """Stops listening there. The sandbox's gate goes with the last of its connections."""
        with self._lock:
            self._withdraw(folder)

    def _withdraw(self, folder: str) -> None:
        for listener in self._listeners.pop(folder, []):
            if listener.in_place:
                remove_file(listener.path)
            self._loop.call_soon_threadsafe(self._close_listener, listener.socket)

    def _close_listener(self, listener: socket.socket) -> None:
        self._loop.remove_reader(listener)
        listener.close()

    def close(self) -> None:
        async def wind_down() -> None:
            if self._toolbox:
                self._toolbox.close()
            for task in self._tasks:
                task.cancel()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=_CLOSING_PATIENCE)

        with self._lock:
            for folder in list(self._listeners):
                self._withdraw(folder)
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(wind_down(), self._loop).result(_CLOSING_PATIENCE + 1)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(1)
        if not self._thread.is_alive():
            self._loop.close()
