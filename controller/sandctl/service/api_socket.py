"""Keeps the HTTP API served where the policy in force says."""

import asyncio
import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

from sandctl.errors import PortUnavailable, describe
from sandctl.forking import keep_from_children
from sandctl.reconcile.context import Context
from sandctl.service.lending import lend, lend_again
from sandctl.service.wire import api_door_path
from sandctl.store import sockets
from sandctl.store.disk import remove_file
from sandctl_policy.api_keys import host_and_port
from sandctl_policy.egress import authority
from sandctl_policy.sections import ControllerSettings

_RETRY, _BACKLOG = 0.5, 1024


@dataclass(frozen=True)
class _Endpoint:
    """With its files' identities, so that a renewed certificate is taken up."""

    listen: str
    tls: tuple[str, ...]
    identities: tuple[object, ...]


@contextmanager
def _listening(address: str) -> Iterator[socket.socket]:
    if not address.startswith("/"):
        host, port = host_and_port(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family, backlog=_BACKLOG) as listener:
            keep_from_children(listener)
            yield listener
        return
    if os.path.lexists(address) and not stat.S_ISSOCK(os.lstat(address).st_mode):
        raise PortUnavailable("something that is not a socket has that name")
    with sockets.listen(address, 0o660) as listener:
        try:
            yield listener
        finally:
            remove_file(address)


def _require_servable(endpoint: _Endpoint) -> None:
    import ssl

    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise PortUnavailable("it needs the extra `api`; install sandctl[api]")
    if endpoint.tls:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(endpoint.tls[0], endpoint.tls[1], "")
        except OSError as error:
            raise PortUnavailable(
                f"controller.api.tls names no matching pair of PEM files: {describe(error)}"
            ) from None


class ApiSocket:
    """It lives on the core's loop. Calls that are under way finish in the server that took them."""

    def __init__(self, context: Context, policy_path: str | None, tell: Callable[[str | None], None]) -> None:
        """`tell` gets the address that is served."""
        self._tell = tell
        self._context = context
        self._arguments = [context.state.folder, policy_path or "", context.engine.address]
        self._endpoint: _Endpoint | None = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, settings: ControllerSettings) -> None:
        tls = tuple(filter(None, (settings["api.tls.cert"], settings["api.tls.key"])))
        listen = settings["api.listen"]
        wanted = _Endpoint(listen, tls, tuple(map(sockets.identity, tls))) if listen else None
        if wanted != self._endpoint:
            self.close()
            self._tell(None)
            self._endpoint, self._task = wanted, asyncio.create_task(self._hold(wanted)) if wanted else None

    async def _hold(self, endpoint: _Endpoint) -> None:
        problem, reporter = None, self._context.reporter
        while True:
            try:
                await self._context.core.blocking(_require_servable, endpoint)
                with _listening(endpoint.listen) as listener:
                    address = endpoint.listen
                    self._tell(
                        address := address
                        if address.startswith("/")
                        else authority(*listener.getsockname()[:2])
                    )
                    reporter.info("serving the API", address=address)
                    while await self._lend(listener, endpoint):
                        problem = None
                        reporter.warning("the API's server ended; starting another")
                    raise PortUnavailable("its server did not start")
            except (OSError, PortUnavailable) as error:  # sandboxes matter more, so the loop goes on
                self._tell(None)
                if problem != (problem := describe(error)):
                    fix = "see controller.api"
                    reporter.error(
                        "can't serve the API; trying again", address=endpoint.listen, error=problem, fix=fix
                    )
            await asyncio.sleep(_RETRY)

    async def _lend(self, listener: socket.socket, endpoint: _Endpoint) -> bool:
        """A server that has commands to keep comes first, so that their clients can join them again."""
        context, server = self._context, "sandctl.integrations.http.server"
        terms = {"for": [version("sandctl"), *self._arguments], "tls": endpoint.tls, "env": dict(os.environ)}
        return await lend_again(context, listener, api_door_path(context.state.folder), terms) or await lend(
            context, listener, server, [*self._arguments, *endpoint.tls]
        )

    def close(self) -> None:
        if self._task:
            self._task.cancel()
