"""The socket on which thin clients call. The watcher only holds it, and starts a command server when one does."""

import asyncio
from contextlib import suppress

from sandctl.reconcile.context import Context
from sandctl.service.lending import lend
from sandctl.service.wire import command_socket_path
from sandctl.store import sockets
from sandctl.store.disk import remove_file
from sandctl.waiting import readable

_RETRY = 0.5


async def hold_command_socket(context: Context, policy_path: str) -> None:
    """Holds the socket until it is cancelled. If this fails, clients run their commands themselves."""
    path = command_socket_path(context.state.folder)
    arguments = [context.state.folder, policy_path, context.engine.address]
    with suppress(OSError), sockets.listen(path, 0o600) as listener:
        listener.setblocking(False)
        try:
            while True:
                await readable(listener)
                if not await lend(context, listener, "sandctl.cli.command_server", arguments):
                    with suppress(OSError):
                        while True:
                            listener.accept()[0].close()
                    await asyncio.sleep(_RETRY)
        finally:
            remove_file(path)
