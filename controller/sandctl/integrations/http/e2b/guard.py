"""Any use brings a sandbox back, so a call that is under way could undo a kill or a pause. This router stops that."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from sandctl.api.lease import Lease
from sandctl.api.routing import Router, _Found
from sandctl.ids import ContainerId
from sandctl.service.controller import Controller
from sandctl.store.rentals import is_rented
from sandctl_policy.identity import SandboxKey


class GuardedRouter(Router):
    def __init__(self, controller: Controller, require_usable: Callable[[SandboxKey], None]) -> None:
        super().__init__(controller, via="http")
        self._require_usable = require_usable
        self._turns = WeakValueDictionary[SandboxKey, asyncio.Lock]()

    def turn(self, key: SandboxKey) -> asyncio.Lock:
        """While it is held, no call is starting that sandbox."""
        return self._turns.setdefault(key, asyncio.Lock())

    async def lease(self, key: SandboxKey, user: str | None = None) -> Lease:
        if is_rented(key):
            self._require_usable(key)
        return await super().lease(key, user)

    async def _bring_up(self, key: SandboxKey, patience: float | None, suspect: ContainerId | None) -> _Found:
        if not is_rented(key):
            return await super()._bring_up(key, patience, suspect)
        async with self.turn(key):
            self._require_usable(key)
            return await super()._bring_up(key, patience, suspect)
