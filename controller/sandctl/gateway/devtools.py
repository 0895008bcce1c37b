"""Joins a sandbox to its own browser's DevTools port. The socket that it calls on decides which browser that is."""

import asyncio
import socket
from collections.abc import Callable

from sandctl.errors import describe
from sandctl.gateway.gate import Gate
from sandctl.gateway.relay import only_while, refuse, relay
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

OpenBrowser = Callable[[SandboxKey], socket.socket]
"""Given a sandbox's key, a connection to its browser. It may take a while."""


async def join(connection: socket.socket, gate: Gate, open_browser: OpenBrowser) -> None:
    def allowed() -> bool:
        return (permit := gate.permit()) is not None and permit.has_browser()

    if not allowed():
        gate.note("tool", "browser", "refused", reason="this sandbox has no browser")
        await refuse(
            connection, 403, "this sandbox has no browser; on the host, see `sandctl explain --tool browser`"
        )
        return
    try:
        far = await asyncio.get_running_loop().run_in_executor(gate.waiting, open_browser, gate.key)
    except (SandctlError, OSError) as error:
        gate.note("tool", "browser", "error", reason=describe(error))
        await refuse(connection, 503, "this sandbox's browser is not up; on the host, see `sandctl events`")
        return
    gate.note("tool", "browser", "ok")
    far.setblocking(False)
    with (
        far,
        only_while(
            gate, allowed, lambda: gate.note("tool", "browser", "closed", reason="it is no longer allowed")
        ),
    ):
        await relay(connection, far)
