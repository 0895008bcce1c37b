"""What OpenClaw's plugin can ask of sandctl. Each request is a method, which runs on the core's loop."""

import asyncio
import base64
import hashlib
import posixpath
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandctl.api.execution import Execution, Invocation
from sandctl.api.output import collect
from sandctl.api.recording import Subject
from sandctl.api.routing import Router
from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import SandboxNotFound
from sandctl.planning.actions import Intent
from sandctl.reconcile.survey import look_at, survey_some
from sandctl.service.controller import Controller
from sandctl.service.wire import command_socket_path
from sandctl.store import sockets
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.openclaw.scopes import Grant, agent_for, scope_key
from sandctl_policy.tree import UNUSABLE

Message = dict[str, Any]
_MOST_OUTPUT = 100 * 2**20  # as OpenClaw's own backend
# A turn can't begin in a container that lacks the scope's folders, however long its successor takes.
_REGRANT_PATIENCE = 3600.0
# OpenClaw runs this script dozens of times for one write, to learn where a path's links lead. With no link on the
# way, the answer is the path, and needs no shell. Once OpenClaw changes the script, it is run like any other.
_RESOLVERS = {"3b45ccc8ebcbd0ff50acaa6e3ad5e095fa1e0a96439900da40a1bc5c1f2c2777"}


def _asked_to_resolve(argv: list[str]) -> str | None:
    match argv:
        case ["sh", "-c", script, _, path, _, _] if script.isascii() and not UNUSABLE.search(path):
            is_plain = path == "/" + posixpath.normpath(path).strip("/") and ".." not in path.split("/")
            return path if is_plain and hashlib.sha256(script.encode()).hexdigest() in _RESOLVERS else None
    return None


class Backend:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._state = controller.state
        self._router = Router(controller, via="openclaw")
        self._watching: asyncio.Task[None] | None = None

    async def watch(self, request: Message) -> Message:
        """This process is the watcher from now on, or stands by to become it."""
        controller = self._controller
        self._watching = self._watching or asyncio.create_task(
            controller.leadership.start_watching(controller.source)
        )
        await asyncio.shield(self._watching)
        return {}

    async def open(self, request: Message) -> Message:
        """Brings up the scope's sandbox. OpenClaw calls this at the start of each turn."""
        await self.watch(request)
        with suppress(OSError):  # so that the command server starts while the container does
            sockets.connect(command_socket_path(self._state.folder), 0).close()
        targets = await self._controller.refresh()
        grant = Grant(
            agent_for(targets.policy, (request["scope"], request["session"]), request["agentWorkspace"]),
            request["access"],
            request["workspace"],
            request["agentWorkspace"],
            tuple(sorted(map(tuple, request["readOnly"]))),
        )
        parts = scope_key(request["scope"], grant)
        key, spec = SandboxKey(parts), targets.of_scope(parts, grant).spec
        if await self._controller.core.blocking(self._state.scopes.give, key, grant):
            await self._controller.bring_up(key, _REGRANT_PATIENCE)
        await self._router.open(key, afresh=True)
        name = AsyncSandbox(self._router, key).name
        return {"key": key, "name": name, "image": spec.image, "policy": self._controller.source.path}

    async def shell(self, request: Message) -> Message:
        if (path := _asked_to_resolve(request["argv"])) and await self._is_direct(request["key"], path):
            return {"code": 0, "stdout": base64.b64encode(f"{path}\n".encode()).decode(), "stderr": ""}
        stdin = None if request.get("stdin") is None else base64.b64decode(request["stdin"])
        # OpenClaw's file tools are long scripts, so only their arguments are recorded.
        subject = Subject("file", request["argv"][4:] or request["argv"])
        invocation = replace(Invocation.of(request["argv"], stdin=stdin), recorded_as=subject)
        result = await collect(Execution(self._router, SandboxKey(request["key"]), invocation), _MOST_OUTPUT)
        if result.truncated:
            raise SandctlError(f"the command wrote more than {_MOST_OUTPUT} bytes")
        out, err = (base64.b64encode(data).decode() for data in (result.stdout_bytes, result.stderr_bytes))
        return {"code": result.exit_code, "stdout": out, "stderr": err}

    async def _is_direct(self, key: str, path: str) -> bool:
        async with await self._router.lease(SandboxKey(key)) as lease:
            return await lease.transport.is_direct(path)

    async def describe(self, request: Message) -> Message:
        context, targets = self._controller.context, await self._controller.refresh()
        survey = await context.core.blocking(survey_some, context, targets, [SandboxKey(request["key"])])
        for info in survey.sandboxes:
            return {"running": info.running, "image": info.image, "matches": info.image_matches}
        return {"running": False, "matches": True}

    async def remove(self, request: Message) -> Message:
        """Serves both OpenClaw's `recreate` and its pruning, which look alike here.

        It ends no work, and deletes no file.
        """
        controller, key = self._controller, SandboxKey(request["key"])
        await controller.refresh()
        found = (await controller.core.blocking(look_at, controller.context, key, Intent())).found
        # The next use would call off a removal that waits for work, and keep the old container.
        if found.busy:
            await controller.recreate([key])
        elif found.containers:
            with suppress(SandboxNotFound):
                await controller.remove(key)
        return {}
