"""One term as the leader: the queue, the socket on which it is asked, and perhaps the watcher."""

import asyncio
import os
from dataclasses import asdict

from sandctl.planning.actions import Intent
from sandctl.reconcile.context import Context
from sandctl.reconcile.dispatcher import Dispatcher
from sandctl.reconcile.one_shot import OneShot
from sandctl.reconcile.requests import Requests
from sandctl.reconcile.survey import look_at
from sandctl.reconcile.wishes import Converge, Renewal, Use
from sandctl.reporting import Reporter
from sandctl.service.control import ControlServer, LeaderGone, Message, Peer
from sandctl.service.policy_source import PolicySource
from sandctl_policy.identity import SandboxKey

# How long an ending leader goes on with others' requests, which the next leader would have to begin again.
_HANDOVER_PATIENCE = 5.0


class Leader:
    """With a `source` it is the watcher. Any other leader stays only while it is being asked for something."""

    def __init__(self, context: Context, source: PolicySource | None) -> None:
        self._context = context
        self._requests: set[asyncio.Task[Message]] = set()
        self._over = asyncio.get_running_loop().create_future()
        self._closed = asyncio.Event()
        self._server = ControlServer(context.state, self._handle_remote)
        self._watcher = None
        if source is not None:
            try:
                from sandctl.service.watcher import Watcher

                self._watcher = Watcher(context, source, self.end)
            except BaseException:
                self._server.stop_listening()
                raise
        self._dispatcher = self._watcher.dispatcher if self._watcher else Dispatcher(context)
        if not self._watcher:
            self._dispatcher.queue.after_turn = self._end_if_idle

    def end(self, error: Exception | None = None) -> None:
        if not self._over.done():
            self._over.set_result(error)

    def _end_if_idle(self) -> None:
        if not self._watcher and not self._requests and self._dispatcher.idle:
            self.end()

    async def run(self) -> Exception | None:
        """Leads until the term ends, and returns the error that ended it, if any."""
        try:
            error: Exception | None = await self._over
            return error
        finally:
            if self._watcher:
                await self._watcher.close(self._dispatcher.close(0))
            else:
                await self._dispatcher.close(_HANDOVER_PATIENCE if self._requests else 0)
            await asyncio.sleep(0)  # let the last syncs' answers be sent
            for task in self._requests:
                task.cancel()
            try:
                await self._server.close()
            finally:
                self._closed.set()

    async def _handle_remote(self, request: Message, peer: Peer) -> Message:
        if request["op"] == "follow" and (self._watcher or request["succeeds"]):
            if not self._watcher:
                self.end()
            return await asyncio.Future()  # the connection's end is the answer
        return await self.handle(request, peer)

    async def handle(self, request: Message, reporter: Reporter) -> Message:
        """Raises LeaderGone where the term ends first."""
        if self._over.done():  # its queue takes no more
            await self._closed.wait()
            raise LeaderGone
        self._requests.add(task := asyncio.create_task(self._carry_out(request, reporter)))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._requests.discard(task)
            asyncio.get_running_loop().call_soon(self._end_if_idle)
        if task.cancelled():
            raise LeaderGone
        return task.result()

    async def _carry_out(self, request: Message, reporter: Reporter) -> Message:
        context, key = self._context, SandboxKey(request.get("key", ""))
        requests = Requests(context, self._dispatcher, reporter)
        one_shot = OneShot(context, self._dispatcher, reporter, wait=request.get("wait", False))
        match request["op"]:
            case "use":
                renewal, tools = request["renewal"] and Renewal(*request["renewal"]), request.get("tools")
                wish = Use(renewal, None if tools is None else tuple(tools))
                serving = await requests.use(key, wish, watching=self._watcher is not None)
                container, revision = asdict(serving.container), serving.applied.revision
                return {
                    "container": container,
                    "revision": revision,
                    "settled": serving.settled,
                    "leftovers": serving.leftovers,
                }
            case "put_away":
                return {"done": await requests.put_away(key, **request["how"])}
            case "down":
                return {"keys": await requests.down(watching=self._watcher is not None, **request["how"])}
            case "converge":
                renew = request["renew"] and {SandboxKey(k): found for k, found in request["renew"].items()}
                return {"report": await one_shot.reconcile(renew)}
            case "tend" if self._watcher:
                self._dispatcher.look_again(key)
            case "tend":
                look = await context.core.blocking(look_at, context, key, Intent(patient=True))
                await one_shot.converge(look.decision, Converge(request["launches"]), stays=request["wait"])
            case "reload" if self._watcher:
                error = await self._watcher.reload()
                return {"pid": os.getpid(), "policyError": error and str(error)}
            case "look" if self._watcher:
                self._watcher.look_afresh()
            case "tools":
                return {"tools": list(context.sockets.registered.tools)}
        return {}
