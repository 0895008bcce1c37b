"""Gets a request to the instance's one leader. With none, this process leads for as long as it needs to."""

import asyncio
import time
from contextlib import ExitStack, suppress

from sandctl.errors import StateError, describe
from sandctl.reconcile.context import Context
from sandctl.service import control
from sandctl.service.control import LeaderGone, LeaderSilent, Message
from sandctl.service.leader import Leader
from sandctl.service.policy_source import PolicySource
from sandctl.store.locks import Lock
from sandctl_policy.errors import SandctlError

PATIENCE = 10.0
"""How long a leader may be silent before a request fails."""
_BETWEEN_LEADERS = 0.02
_LEFT_TO_A_STANDBY = 1.0
_RETRY = 0.5
_PING_PATIENCE = 3.0
_START_PATIENCE = 8.0


class Leadership:
    """It lives on the core's loop."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._locks = context.state.locks
        self._leader: Leader | None = None
        self._term: asyncio.Task[Exception | None] | None = None
        self._watching: asyncio.Task[None] | None = None

    async def ask(self, request: Message, patience: float = PATIENCE) -> Message:
        """A request whose leader ends is made again, so each must be safe to repeat."""
        reply = await self._ask(request, patience, may_lead=True)
        assert reply is not None
        return reply

    async def ask_watcher(self, request: Message, patience: float) -> Message | None:
        """None where no watcher runs."""
        return await self._ask(request, patience, may_lead=False)

    async def silence(self, patience: float = _PING_PATIENCE) -> str | None:
        """Returns what is wrong if a process leads and does not answer."""
        try:
            if self._locks.leader().held_exclusively():
                await control.ask(self._context.state, {"op": "ping"}, self._context.reporter, patience)
        except LeaderGone:
            pass
        except StateError as error:
            return str(error)
        return None

    async def _ask(self, request: Message, patience: float, *, may_lead: bool) -> Message | None:
        reporter, heard_at = self._context.reporter.own, time.monotonic()
        while may_lead or self._locks.watcher().held_exclusively():
            self._context.core.require_open()
            began = time.monotonic()
            # Give a standby watcher time to lead, since it would only take over from us. Don't wait for ever, since it
            # may be suspended.
            if (
                may_lead
                and not self._leader
                and (began > heard_at + _LEFT_TO_A_STANDBY or not self._locks.successors().held_shared())
            ):
                self._try_to_lead(None)
            with suppress(LeaderGone):
                if self._leader:
                    return await self._leader.handle(request, reporter)
                return await control.ask(self._context.state, request, reporter, patience)
            if time.monotonic() > began + _RETRY:  # it was there, and has gone
                heard_at = time.monotonic()
            if time.monotonic() > heard_at + patience:
                raise LeaderSilent(self._context.state)
            await asyncio.sleep(_BETWEEN_LEADERS)
        return None

    def _try_to_lead(self, source: PolicySource | None) -> bool:
        leading, watching = self._locks.leader(), self._locks.watcher()
        with ExitStack() as held:
            held.callback(leading.release)
            held.callback(watching.release)
            # Only the first release's watcher holds the watcher's lock without the leader's.
            if not leading.acquire(wait=False) or watching.held_exclusively():
                return False
            if source and not watching.acquire_within(_RETRY):
                return False
            leading.sign()
            self._leader = Leader(self._context, source)
            self._term = asyncio.create_task(self._lead(self._leader, held.pop_all()))
        return True

    async def _lead(self, leader: Leader, held: ExitStack) -> Exception | None:
        with held:
            try:
                return await leader.run()
            finally:
                self._leader = None

    async def start_watching(self, source: PolicySource) -> None:
        """Returns once this process is the watcher, or is standing by because another process is."""

        async def watch() -> None:
            try:
                await self.watch(source, started)
            except (SandctlError, OSError) as error:
                self._context.reporter.error("watcher stopped", error=describe(error))

        started = asyncio.Event()
        self._watching = asyncio.create_task(watch())
        with suppress(TimeoutError):
            await asyncio.wait_for(started.wait(), _START_PATIENCE)

    async def watch(self, source: PolicySource, started: asyncio.Event | None = None) -> None:
        """Watches until it is cancelled, or the state folder is deleted."""
        started, in_line, problem = started or asyncio.Event(), self._locks.successors(), None
        try:
            while True:
                self._context.state.require_present()
                try:
                    await self._stand_by(source, in_line, started)
                    break
                except (SandctlError, OSError) as error:
                    if problem != (problem := describe(error)):
                        self._context.reporter.error("can't watch; trying again", error=problem)
                    started.set()
                    await asyncio.sleep(_RETRY)
        finally:
            in_line.release()
            started.set()
        assert self._term is not None
        leader = self._leader
        try:
            if cause := await asyncio.shield(self._term):
                raise cause
        finally:
            if leader:
                leader.end()

    async def _stand_by(self, source: PolicySource, in_line: Lock, started: asyncio.Event) -> None:
        in_line.acquire(shared=True)
        while self._leader or not self._try_to_lead(source):
            if not started.is_set() and self._locks.watcher().held_exclusively():
                self._context.reporter.info("standing by; another process is the watcher")
                started.set()
            await self.leader_gone(succeeds=True)

    async def leader_gone(self, *, succeeds: bool = False) -> None:
        """Returns once the watcher has ended, or may have.

        With `succeeds`, a leader that is not a watcher is asked to make way.
        """
        if not self._locks.leader().held_exclusively():  # the first release's watcher has to be polled
            await asyncio.sleep(_RETRY if self._locks.watcher().held_exclusively() else _BETWEEN_LEADERS)
            return
        try:
            await control.ask(
                self._context.state, {"op": "follow", "succeeds": succeeds}, self._context.reporter, None
            )
        except LeaderGone:
            await asyncio.sleep(_BETWEEN_LEADERS)
        except StateError:  # it is of another version
            await asyncio.sleep(_RETRY)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        if self._leader:
            self._leader.end()
        if tasks := [task for task in (self._watching, self._term) if task]:
            await asyncio.wait(tasks)
