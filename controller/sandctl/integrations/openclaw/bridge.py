"""The process that OpenClaw's plugin keeps beside it: lines of JSON on stdin and stdout, and a log on stderr."""

import asyncio
import json
import os
import sys
import traceback
from contextlib import ExitStack

from sandctl.errors import describe
from sandctl.integrations.openclaw.backend import Backend, Message
from sandctl.service.controller import Controller
from sandctl.service.logs import LogReporter
from sandctl.service.policy_source import PolicySource
from sandctl.waiting import on_own_thread
from sandctl_policy.errors import PolicyError, SandctlError
from sandctl_policy.policy import Policy
from sandctl_policy.reading.discovery import openclaws_file
from sandctl_policy.tree import Source

PROTOCOL = 1
_OPERATIONS = ("watch", "open", "shell", "describe", "remove")
_LONGEST_LINE = 2**30


class _ServedSource(PolicySource):
    def load(self) -> Policy:
        """Once the plugin is taken out of the file, its Docker agents must not become this watcher's to start."""
        if not (policy := super().load()).served:
            raise PolicyError.at(
                Source(self.path), "it does not name the plugin; run `sandctl openclaw install`"
            )
        return policy


class Bridge:
    def __init__(self, closing: ExitStack) -> None:
        self._closing = closing
        self._opening = asyncio.Lock()
        self._opened: tuple[Controller, Backend] | None = None
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def run(self) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_LONGEST_LINE)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
        self._out, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
        while (line := await reader.readline()).endswith(b"\n"):
            if (request := json.loads(line))["op"] != "cancel":
                self._calls[request["id"]] = asyncio.create_task(self._answer(request))
            elif call := self._calls.pop(request["id"], None):
                call.cancel()

    async def _answer(self, request: Message) -> None:
        reply: Message
        try:
            reply = {"result": await self._carry_out(request)}
        except (SandctlError, OSError) as error:
            reply = {"error": describe(error)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        self._calls.pop(request["id"], None)
        self._out.write(json.dumps(reply | {"id": request["id"]}).encode() + b"\n")

    async def _carry_out(self, request: Message) -> Message:
        if request.get("protocol") != PROTOCOL or request["op"] not in _OPERATIONS:
            raise SandctlError(
                "the plugin is from another version; run `sandctl openclaw install`, and restart OpenClaw"
            )
        # The instance is opened during a request, so that a failure reaches the caller and is tried again.
        async with self._opening:
            controller, backend = self._opened = self._opened or await on_own_thread("open", self._open)
        reply: Message = await controller.core.awaited(getattr(backend, request["op"])(request))
        return reply

    def _open(self) -> tuple[Controller, Backend]:
        source = _ServedSource(openclaws_file(os.environ))
        with ExitStack() as stack:
            controller = stack.enter_context(
                Controller(source, source.locate(), LogReporter("json"), writable=True)
            )
            controller.require_watchers_engine()
            controller.core.run(controller.refresh())
            self._closing.push(stack.pop_all())
        return controller, Backend(controller)


def serve() -> None:
    """Serves the plugin until stdin ends."""
    with ExitStack() as closing:
        asyncio.run(Bridge(closing).run())
