"""Gives each of an eval's samples a chat of its own, and leaves none behind."""

import asyncio
import os
from contextlib import suppress
from secrets import token_hex

from sandctl.api.manager import AsyncSandboxManager
from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import SandboxNotFound
from sandctl.service.controller import Controller
from sandctl.service.logs import LogReporter
from sandctl.service.policy_source import Location, PolicySource
from sandctl.service.selection import Selection
from sandctl.store.claims import Claims
from sandctl.store.instance import Instance
from sandctl.store.registry import Registry
from sandctl_policy.identity import SandboxKey

USER = "inspect-ai"


class Samples:
    """The sandboxes that this process's samples use under one policy."""

    def __init__(self, config: str | None) -> None:
        self.manager = AsyncSandboxManager(config, watch=False)
        self.unpurged: set[str] = set()
        self._config = config
        self._policy = self.manager._controller.state.applied.current().policy
        self._watcher: AsyncSandboxManager | None = None
        self._before: set[str] = set()
        self._has_warned = False

    async def _with_containers(self) -> set[str]:
        return {info.key for info in await self.manager.list(spares=True) if info.created_at}

    async def open(self) -> None:
        """Starts a watcher if the policy has a pool, since only a watcher refills one."""
        if self._policy.default_agent.settings["pool"]:
            self._before = await self._with_containers()
            self._watcher = await asyncio.to_thread(AsyncSandboxManager, self._config)

    async def take(self) -> AsyncSandbox:
        self.unpurged.add(chat := f"{os.getpid()}-{token_hex(6)}")
        if len(self.unpurged) == self._policy.controller["maxContainers"] + 1 and not self._has_warned:
            self._has_warned = True
            self.manager._controller.reporter.warning(
                "samples will stop one another's idle sandboxes, and so lose their daemons",
                fix="raise controller.maxContainers, or pass --max-sandboxes",
            )
        return await self.manager.get_or_create(USER, chat)

    async def give_back(self, box: AsyncSandbox) -> None:
        await self._purge(SandboxKey(box.key).parts.chat or "")

    async def _purge(self, chat: str) -> None:
        await self.manager.remove(USER, chat, purge=True, now=True)
        self.unpurged.discard(chat)

    async def close(self, *, cleans: bool) -> None:
        async with self.manager:
            if self._watcher:
                await self._watcher.close()
            await asyncio.gather(*map(self._purge, list(self.unpurged) if cleans else ()))
            if self._watcher:
                await self._undo_watching()

    async def _undo_watching(self) -> None:
        """Removes the unused containers that this process's watcher made, unless another watcher looks after the
        instance.
        """
        controller = self.manager._controller
        state = controller.state
        if state.locks.watcher().held_exclusively() or state.locks.successors().held_shared():
            return
        for info in await self.manager.list(spares=True):
            key = SandboxKey(info.key)
            is_unused = key.is_spare or ((record := state.records.get(key)) and record.last_used is None)
            if is_unused and (info.created_at or key.is_spare) and key not in self._before:
                with suppress(SandboxNotFound):
                    await controller.core.awaited(controller.remove(key, purge=key.is_spare))
                # Drop the record too, since its hold would keep a later watcher from making the container.
                state.records.drop(key)


def _is_running(chat: str) -> bool:
    with suppress(ValueError, OverflowError, ProcessLookupError):
        with suppress(PermissionError):
            os.kill(pid := int(chat.partition("-")[0]), 0)
        return pid != os.getpid()
    return False


def clean_up(wanted: str | None) -> dict[SandboxKey, bool]:
    """Purges evals' sandboxes in all of this user's instances.

    It returns whether each was purged. One whose eval still runs is kept, unless `wanted` names it.
    """
    found: dict[SandboxKey, bool] = {}
    selection = Selection(user=USER)
    for folder in Registry().read().private:
        instance = Instance.read(folder)
        if instance is None or all(
            claim.key.parts.user != USER for claim in Claims(folder, instance.id).all()
        ):
            continue
        with Controller(
            PolicySource({}), Location(folder, ""), LogReporter("text"), writable=True
        ) as controller:
            keys = [
                key
                for key in controller.known_keys(selection, shelved=True)
                if wanted in (None, key, key.parts.chat)
            ]
            doomed = [key for key in keys if wanted or not _is_running(key.parts.chat or "")]
            controller.core.run(controller.remove_all(doomed, purge=True, now=True))
            found |= {key: key in doomed for key in keys}
    return found
