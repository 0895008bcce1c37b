"""One container as its sockets see it: who it is, what it may do, and how much it is using."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandctl.gateway.credentials.stand_ins import stand_in
from sandctl.gateway.permit import Permit
from sandctl.gateway.turns import Share
from sandctl.ids import ContainerId
from sandctl.store.events import EventKind
from sandctl.store.grants import Grant, storage_named_by, terms_of
from sandctl.store.state import State
from sandctl.workers import Workers
from sandctl_policy.credentials import Credential
from sandctl_policy.identity import SandboxKey
from sandctl_policy.policy import Policy

_USE_NOTED_FOR = 0.1
_FLOOD_NOTED_FOR = 1.0
_STORING_PATIENCE = 0.25


@dataclass
class Quota:
    used: int = 0

    def take(self, amount: int, most: int) -> bool:
        if self.used + amount > most:
            return False
        self.used += amount
        return True

    def give(self, amount: int) -> None:
        self.used -= amount


class Gate:
    def __init__(
        self,
        state: State,
        now: Callable[[], float],
        share: Share,
        *,
        socket_name: str = "",
        key: SandboxKey | None = None,
    ) -> None:
        """A container is known by its socket folder's name.

        An agent on the host has no folder, and gives its `key` instead.
        """
        self.connections, self.calls, self.bytes, self.streams = Quota(), Quota(), Quota(), Quota()
        self.share = share
        self.followers: set[Callable[[], None]] = set()
        """Called whenever the policy may have changed."""
        self.checker = Workers("check", 1)
        """Validates the container's large arguments. The thread is its own, so that it can delay no other sandbox."""
        self.waiting = Workers("wait", 8)
        """Runs the container's lookups and starts its browser, likewise without delaying other sandboxes."""
        self._state = state
        self._socket_name = socket_name
        self._now = now
        self._key = key
        self._used_at = self._flooded_at = float("-inf")

    @property
    def key(self) -> SandboxKey:
        # A spare's key changes when it is claimed, so it is looked up each time.
        if self._key is None or self._key.is_spare:
            claim = self._state.claims.by_id(storage_named_by(self._socket_name))
            self._key = claim.key if claim else None
        return self._key or SandboxKey()

    @property
    def policy(self) -> Policy:
        return self._state.applied.current().policy

    @property
    def state_folder(self) -> str:
        return self._state.folder

    def stand_in(self, credential: Credential) -> str:
        return stand_in(credential, self._state.instance.salt, storage_named_by(self._socket_name))

    def _grant(self) -> Grant | None:
        return self._state.grants.get(self.key, self._socket_name) if self._socket_name else None

    def container(self) -> ContainerId | None:
        grant = self._grant()
        return grant.container if grant else self._state.records.container_of(self.key)

    def permit(self) -> Permit | None:
        """None where the policy in force allows no such sandbox, or the container has gone."""
        state, key, grant = self._state, self.key, self._grant()
        targets, salt = state.applied.current().targets, state.instance.salt
        needs_grant = self._socket_name != storage_named_by(self._socket_name)
        if targets.refusal(key) or (needs_grant and grant is None):
            return None
        target = targets.get(key)
        ceiling = grant if grant and grant.spec != terms_of(target, salt)[0] else None
        return Permit(target, state.tool_allowlists.of(key), ceiling, salt)

    def tool_permit(self) -> Permit | None:
        """A browser shares its sandbox's allowed hosts, but none of its tools. A spare is nobody's yet."""
        return None if self.key.is_browser or self.key.is_spare else self.permit()

    def note(
        self,
        kind: EventKind,
        name: str,
        outcome: str,
        duration: float | None = None,
        reason: str = "",
        **details: str | None,
    ) -> None:
        self._state.events.add(self._now(), kind, self.key, name, outcome, duration, reason, **details)

    async def store_notes(self) -> None:
        """Writes the noted events to the ledger, so that other processes can read them."""
        await asyncio.get_running_loop().run_in_executor(
            self.waiting, self._state.database.flush, _STORING_PATIENCE
        )

    def note_flood(self, kind: EventKind, reason: str, outcome: str = "refused") -> None:
        if time.monotonic() > self._flooded_at + _FLOOD_NOTED_FOR:
            self._flooded_at = time.monotonic()
            self.note(kind, "", outcome, reason=reason)

    @contextmanager
    def working(self) -> Iterator[ContainerId | None]:
        """Counts the container as busy during the block, and its sandbox as just used afterwards."""
        container_id = self.container()
        lease = self._state.locks.lease(container_id) if container_id else None
        try:
            if lease:
                lease.acquire(shared=True, wait=False)
            yield container_id
        finally:
            if time.monotonic() > self._used_at + _USE_NOTED_FOR:
                self._used_at = time.monotonic()
                self._state.records.touch(self.key, self._now())
            if lease:
                lease.release()
