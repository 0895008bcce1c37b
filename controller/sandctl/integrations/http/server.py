"""The process that serves the API on the watcher's socket. Once that is taken back, it finishes its calls and exits."""

import asyncio
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from sandctl.api.manager import AsyncSandboxManager
from sandctl.api.routing import Router
from sandctl.integrations.http.app import build_app
from sandctl.integrations.http.e2b.apps import E2b
from sandctl.integrations.http.e2b.renting import Renting
from sandctl.integrations.http.gate import Gate
from sandctl.service.controller import Controller
from sandctl.service.lending import borrowed
from sandctl.service.logs import LogReporter
from sandctl.service.policy_source import Location, PolicySource
from sandctl_policy.api_keys import ApiKey, api_keys
from sandctl_policy.errors import SandctlError

MOST_CONNECTIONS, LONGEST_HEAD = 1024, 64 * 1024
_HEAD_PATIENCE = 10.0


class _Impatient(H11Protocol):
    """uvicorn would wait for ever for a request's head, and such connections could take every place."""

    _waiting: asyncio.TimerHandle | None = None

    def _await_head(self) -> None:
        def give_up(earlier: object) -> None:
            if self.cycle is earlier:
                self.transport.abort()

        self._stop_waiting()
        self._waiting = self.loop.call_later(_HEAD_PATIENCE, give_up, self.cycle)

    def _stop_waiting(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def on_response_complete(self) -> None:
        self._await_head()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)


async def _serve(router: Router, listener: socket.socket, watcher: socket.socket, tls: Sequence[str]) -> None:
    def keys() -> list[ApiKey]:
        policy = router.state.applied.current().policy
        return api_keys(policy) if policy.controller["api.listen"] else []

    manager = AsyncSandboxManager._over(router)
    e2b = E2b(renting := Renting(manager))
    config = uvicorn.Config(
        Gate(build_app(manager), e2b, keys),
        interface="asgi3",
        http=_Impatient,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=MOST_CONNECTIONS,
        h11_max_incomplete_event_size=LONGEST_HEAD,
        ssl_certfile=tls[0] if tls else None,
        ssl_keyfile=tls[1] if tls else None,
    )
    config.load()
    serving = asyncio.create_task((server := uvicorn.Server(config)).serve([listener]))
    ending = asyncio.create_task(renting.end_those_due())
    watcher.sendall(b".")
    watcher.setblocking(False)
    taken_back = asyncio.create_task(asyncio.get_running_loop().sock_recv(watcher, 1))
    await asyncio.wait([serving, taken_back], return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    ending.cancel()
    await serving
    await e2b.runs.all_ended()


def main(folder: str, policy_path: str, engine_address: str, *tls: str) -> None:
    listener, watcher = borrowed()
    source, location = PolicySource(policy_path or {}), Location(folder, "")
    with (
        suppress(SandctlError),
        Controller(source, location, LogReporter("library"), writable=True) as controller,
    ):
        if controller.context.engine.address == engine_address:
            controller.core.run(_serve(Router(controller, via="http"), listener, watcher, tls))


if __name__ == "__main__":
    main(*sys.argv[1:])
