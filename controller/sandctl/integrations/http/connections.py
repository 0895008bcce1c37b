"""How the server treats a connection: how many there may be, and how long it waits for a request."""

import asyncio
from collections.abc import Sequence

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS, LONGEST_HEAD = 1024, 64 * 1024
_HEAD_PATIENCE = 10.0
# Longer than clients keep an idle one, or a request could cross with its closing. Only a key's holder gets it.
_IDLE_LIFE = 120


class _Impatient(H11Protocol):
    """uvicorn would wait for ever for a request's head, and such connections could take every place."""

    _waiting: asyncio.TimerHandle | None = None

    def _await_head(self, patience: float) -> None:
        def give_up(earlier: object) -> None:
            if self.cycle is earlier:
                self.transport.abort()

        self._stop_waiting()
        self._waiting = self.loop.call_later(patience, give_up, self.cycle)

    def _stop_waiting(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head(_HEAD_PATIENCE)

    def on_response_complete(self) -> None:
        self._await_head(_IDLE_LIFE if "auth" in self.cycle.scope else _HEAD_PATIENCE)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)


def server_for(app: ASGIApp, tls: Sequence[str]) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=_Impatient,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=MOST_CONNECTIONS,
        timeout_keep_alive=_IDLE_LIFE,
        h11_max_incomplete_event_size=LONGEST_HEAD,
        ssl_certfile=tls[0] if tls else None,
        ssl_keyfile=tls[1] if tls else None,
    )
    config.load()
    return uvicorn.Server(config)
