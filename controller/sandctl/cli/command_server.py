"""The process that runs thin clients' commands, with the same code that would run in theirs.

It is separate from the watcher, so that commands outlive the watcher. A watcher starts it on first need. It exits
when it has been idle for a while, or when the watcher has gone and the last command has ended.
"""

import asyncio
import marshal
import socket
import sys
import traceback
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import typer

from sandctl.api.routing import Router
from sandctl.cli import thin
from sandctl.cli.console import tell, tell_error
from sandctl.cli.invoker import invoker
from sandctl.cli.main import build_app, status_of
from sandctl.cli.remote_invoker import Declined, RemoteInvoker, read_frame
from sandctl.memory import prepare_for_long_run
from sandctl.service import wire
from sandctl.service.controller import Controller
from sandctl.service.lending import borrowed
from sandctl.service.policy_source import Location, PolicySource
from sandctl.store.instance import Instance
from sandctl.waiting import Changes, next_connection, on_own_thread
from sandctl_policy.errors import SandctlError
from sandctl_policy.tree import working_folder

_IDLE_LIFE = 600.0
_RETRY = 0.1


class _ToTheInvoker:
    """A reporter that passes each message to the current client. With no client, the message is dropped."""

    def _pass_on(self, level: str, *arguments: Any, **fields: Any) -> None:
        if isinstance(client := invoker.get(), RemoteInvoker):
            getattr(client.reporter, level)(*arguments, **fields)

    def __getattr__(self, level: str) -> Any:
        return partial(self._pass_on, level)


class CommandServer:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._program = typer.main.get_command(build_app(*thin.COMMANDS))
        self._serving: set[asyncio.Task[None]] = set()
        self._changes = Changes()

    async def run(self, listener: socket.socket, watcher: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with listener, watcher:
            watcher.sendall(b".")
            listener.setblocking(False)
            watcher.setblocking(False)
            ends = [asyncio.create_task(work) for work in (self._accept(listener), self._idle())]
            ends.append(asyncio.create_task(loop.sock_recv(watcher, 1)))  # type: ignore[arg-type]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in ends:
                task.cancel()
            await asyncio.gather(*ends, return_exceptions=True)
        await self._changes.until(lambda: not self._serving)

    async def _idle(self) -> None:
        while await self._changes.until(lambda: self._serving, _IDLE_LIFE):
            await self._changes.until(lambda: not self._serving)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            connection = await next_connection(listener, _RETRY)
            self._serving.add(task := asyncio.create_task(self._serve(connection)))
            task.add_done_callback(self._serving.discard)
            task.add_done_callback(lambda _: self._changes.notify())
            self._changes.notify()

    async def _serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        with suppress(OSError, EOFError):
            writer.write(wire.frame(wire.HELLO, wire.GREETING))
            request = marshal.loads(await read_frame(reader))
            invoker.set(client := RemoteInvoker(self._router, request, writer))
            working_folder.set(request["cwd"])
            listening = asyncio.create_task(client.listen(reader))
            try:
                status = await on_own_thread(
                    "command", partial(copy_context().run, self._run, client, request["words"])
                )
            except OSError:  # no thread can be had
                status = None
            listening.cancel()
            writer.write(
                wire.frame(wire.DECLINED) if status is None else wire.frame(wire.EXIT, bytes([status & 0xFF]))
            )
        writer.close()
        with suppress(OSError):
            await writer.wait_closed()

    def _run(self, client: RemoteInvoker, words: list[str]) -> int | None:
        """Returns the exit status, or None if the client must run the command itself, as for help or a usage error."""
        try:
            with self._program.make_context("sandctl", words, help_option_names=[]) as context:
                self._program.invoke(context)
        except (Exception, Declined, KeyboardInterrupt) as error:
            if not client.is_admitted:
                return None
            if isinstance(error, typer.Exit):
                return error.exit_code
            if isinstance(error, SandctlError | OSError):
                tell_error(error)
                return status_of(error)
            tell("error", "red", traceback.format_exc())
            return 1
        return 0


def main(folder: str, policy_path: str, engine_address: str) -> None:
    prepare_for_long_run()
    listener, watcher = borrowed()
    with suppress(KeyboardInterrupt, SandctlError):
        if Instance.read(folder) is None:
            return
        with Controller(
            PolicySource(policy_path), Location(folder, ""), _ToTheInvoker(), writable=True
        ) as controller:
            if controller.context.engine.address == engine_address:
                controller.core.run(
                    CommandServer(Router(controller, afresh=True, via="cli")).run(listener, watcher)
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
