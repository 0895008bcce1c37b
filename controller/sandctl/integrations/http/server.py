"""The process that serves the API on the watcher's socket.

Once that is taken back it finishes its calls, and stays for as long as it keeps a command or a watch for an E2B client.
Meanwhile the next watcher, or the same one with a new address, can lend it another socket.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version

from sandctl.integrations.http.app import build_app
from sandctl.integrations.http.connections import server_for
from sandctl.integrations.http.e2b.apps import E2b
from sandctl.integrations.http.e2b.renting import Renting
from sandctl.integrations.http.gate import Gate
from sandctl.memory import prepare_for_long_run
from sandctl.service.controller import Controller
from sandctl.service.lending import borrowed, offered
from sandctl.service.logs import LogReporter
from sandctl.service.policy_source import Location, PolicySource
from sandctl.service.wire import api_door_path
from sandctl.store import sockets
from sandctl_policy.api_keys import ApiKey, api_keys
from sandctl_policy.errors import SandctlError

_LOOK_EVERY = 0.25


class _Server:
    def __init__(self, controller: Controller, purpose: list[str]) -> None:
        self._controller, self._purpose = controller, purpose
        self._renting = Renting(controller)
        self._e2b = E2b(self._renting)
        self._app = Gate(build_app(self._renting.manager), self._e2b, self._keys)
        self._loans: set[asyncio.Task[None]] = set()

    def _keys(self) -> list[ApiKey]:
        policy = self._controller.state.applied.current().policy
        return api_keys(policy) if policy.controller["api.listen"] else []

    async def run(self, listener: socket.socket, line: socket.socket, tls: Sequence[str]) -> None:
        with sockets.listen(api_door_path(self._controller.state.folder), 0o600) as door:
            door.setblocking(False)
            answering = asyncio.create_task(self._answer(door))
            self._borrow(listener, line, tls)
            while self._loans or self._e2b.keeps_anything() or self._renting.is_ending_any():
                await asyncio.sleep(_LOOK_EVERY)
            answering.cancel()
            await asyncio.wait([answering])

    async def _answer(self, door: socket.socket) -> None:
        while True:
            with suppress(OSError, ValueError):
                line, _ = await asyncio.get_running_loop().sock_accept(door)
                listener, terms = await self._controller.core.blocking(offered, line)
                if terms["for"] == self._purpose:
                    # An admin's `reconcile` must read the policy's variables as this watcher does.
                    os.environ.clear()
                    os.environ.update(terms["env"])
                    self._borrow(listener, line, terms["tls"])
                else:
                    listener.close()
                    line.close()
            await asyncio.sleep(_LOOK_EVERY)

    def _borrow(self, listener: socket.socket, line: socket.socket, tls: Sequence[str]) -> None:
        self._loans.add(loan := asyncio.create_task(self._serve(listener, line, tls)))
        loan.add_done_callback(self._loans.discard)

    async def _serve(self, listener: socket.socket, line: socket.socket, tls: Sequence[str]) -> None:
        with listener, line:
            server = server_for(self._app, tls)
            line.sendall(b".")
            line.setblocking(False)
            serving = asyncio.create_task(server.serve([listener]))
            # Not between loans, when another server may be giving sandboxes more time.
            ending = asyncio.create_task(self._renting.end_those_due())
            taken_back = asyncio.create_task(asyncio.get_running_loop().sock_recv(line, 1))
            await asyncio.wait([serving, taken_back], return_when=asyncio.FIRST_COMPLETED)
            server.should_exit = True
            ending.cancel()
            taken_back.cancel()
            await serving


def main(folder: str, policy_path: str, engine_address: str, *tls: str) -> None:
    prepare_for_long_run()
    listener, line = borrowed()
    source, location = PolicySource(policy_path or {}), Location(folder, "")

    async def serve(controller: Controller) -> None:
        await _Server(controller, [version("sandctl"), folder, policy_path, engine_address]).run(
            listener, line, tls
        )

    with (
        suppress(SandctlError),
        Controller(source, location, LogReporter("library"), writable=True) as controller,
    ):
        if controller.context.engine.address == engine_address:
            controller.core.run(serve(controller))


if __name__ == "__main__":
    main(*sys.argv[1:])
