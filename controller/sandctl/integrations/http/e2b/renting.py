"""The life of a sandbox as E2B's SDKs know it: made for one key, and killed or paused when its time is up."""

import asyncio
import hmac
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from secrets import token_hex
from typing import Any

from sandctl.api.manager import AsyncSandboxManager
from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import ImageError, InvalidArgument, SandboxNotFound
from sandctl.integrations.http.e2b.guard import GuardedRouter
from sandctl.service.controller import Controller
from sandctl.service.selection import Selection
from sandctl.store.rentals import USER, Rental, is_rented
from sandctl.waiting import Shared
from sandctl_policy.api_keys import ApiKey
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

HOME = "/home/user"
_LOOK_EVERY = 0.25


def gone(wanted: str) -> SandboxNotFound:
    """The SDKs look for these words."""
    return SandboxNotFound(f"sandbox {wanted[:64]} was not found")


class Renting:
    """A kill or a pause shows at once, before anything is awaited, and is then seen through even if its caller goes."""

    def __init__(self, controller: Controller) -> None:
        self._router = GuardedRouter(controller, self.require_usable)
        self.manager = AsyncSandboxManager._over(self._router)
        self.state = controller.state
        self._making = Shared[Rental]()
        self._all: dict[str, Rental] = {}
        self._unborn: set[str] = set()
        self._dying: set[str] = set()
        self._ending: set[asyncio.Task[None]] = set()
        for key in controller.known_keys(Selection(user=USER), shelved=True):
            self._load(key)

    def _load(self, key: SandboxKey) -> None:
        with suppress(SandctlError):  # one that is damaged must not cost the others their server
            if is_rented(key) and (rental := self.state.rentals.find(key)):
                self._all[rental.id] = rental

    def box(self, rental: Rental) -> AsyncSandbox:
        return AsyncSandbox(self._router, rental.key)

    def token(self, wanted: str, purpose: str = "e2b") -> str:
        """Derived, so that the token of a sandbox that has gone can be told from a wrong one."""
        return hmac.new(
            self.state.instance.salt.encode(), f"{purpose}:{wanted}".encode(), "sha256"
        ).hexdigest()

    def traffic_token(self, wanted: str) -> str:
        """Another, so that whoever is let in to a port can't run commands."""
        return self.token(wanted, "e2b-traffic")

    def all(self) -> list[Rental]:
        return list(self._all.values())

    def find(self, wanted: str) -> Rental | None:
        if wanted in self._dying:
            return None
        if wanted not in self._all:  # the server before this one may have made it with its last calls
            for agent in self.state.applied.current().policy.agents:
                self._load(SandboxKey(f"chat:{agent}:{USER}:{wanted}"))
        elif not self.state.rentals.exists(self._all[wanted].key):  # it was purged
            del self._all[wanted]
        return self._all.get(wanted)

    def require_usable(self, key: SandboxKey) -> None:
        rental = self.find(wanted := key.rpartition(":")[2])
        if wanted not in self._unborn and (rental is None or rental.is_paused or rental.snapshot_of):
            raise gone(wanted)

    def of(self, key: ApiKey, *, snapshots: bool = False) -> list[Rental]:
        return [
            one
            for one in self.all()
            if _is_keys(one, key) and bool(one.snapshot_of) == snapshots and self.find(one.id)
        ]

    def owned(self, key: ApiKey, wanted: str) -> Rental:
        if not ((rental := self.find(wanted)) and _is_keys(rental, key) and not rental.snapshot_of):
            raise gone(wanted)
        return rental

    def save(self, rental: Rental) -> None:
        if not self.find(rental.id):
            raise gone(rental.id)
        self.state.rentals.store(rental)

    async def make(self, like: Rental, origin: Rental | None = None) -> Rental:
        """With the files of its `origin`. Where it fails, or its caller goes, nothing is left."""
        rental = replace(like, id=token_hex(10), started_at=time.time(), is_paused=False, contexts={})
        self._unborn.add(rental.id)
        try:
            if origin:
                await self.box(origin).fork(USER, rental.id)
                if not self.find(origin.id):  # the copy may be of a part
                    raise gone(origin.id)
            if not rental.snapshot_of:
                box = await self.manager.get_or_create(USER, rental.id, agent=rental.agent)
                if (await box.exec(["test", "-d", HOME])).exit_code:
                    raise ImageError(
                        f"its image has no {HOME}; build sandctl's image again, or set the agent's docker.workdir to that"
                    )
            if rental.ends_at is not None:  # its start does not count against it
                rental.ends_at += time.time() - rental.started_at
            self.state.rentals.store(rental)
            self._all[rental.id] = rental
            return rental
        except BaseException:
            self._unborn.discard(rental.id)
            with suppress(SandctlError):  # the first failure says more
                await self.kill(rental)
            raise
        finally:
            self._unborn.discard(rental.id)

    async def make_once(self, like: Rental, origin: Rental | None, once: str, body: str) -> Rental:
        """A request that is sent again, under the same `once`, gets the same sandbox while that exists."""
        named, said = (sha256(text.encode()).hexdigest() for text in (f"{like.owner}:{once}", body))
        made = next(
            (one for one in self.all() if (one.made_by or "").startswith(named) and self.find(one.id)), None
        )
        made = made or await self._making.result(
            named, lambda: self.make(replace(like, made_by=named + said), origin)
        )
        if made.made_by != named + said:
            raise InvalidArgument(
                "that idempotency key was used with other options; give each request its own"
            )
        return made

    def _see_through(self, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        self._ending.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ending.discard)
        return asyncio.shield(task)

    def is_ending_any(self) -> bool:
        return bool(self._ending)

    def kill(self, rental: Rental) -> asyncio.Future[None]:
        async def purge() -> None:
            try:
                async with self._router.turn(rental.key):
                    await self._router.controller.remove_all([rental.key], purge=True, now=True)
                self._all.pop(rental.id, None)
            finally:
                self._dying.discard(rental.id)

        self._dying.add(rental.id)
        return self._see_through(purge())

    def pause(self, rental: Rental) -> asyncio.Future[None]:
        """It stays paused even where it can't be stopped, since to run on could mean to be killed."""

        async def stop() -> None:
            async with self._router.turn(rental.key):
                if rental.is_paused and self.find(rental.id):
                    await self.box(rental).stop(now=True)

        self.save(replace(rental, is_paused=True))
        rental.is_paused = True
        return self._see_through(stop())

    def _extend(self, rental: Rental, seconds: float) -> None:
        rental.ends_at = max(rental.ends_at or 0, time.time() + seconds)
        self.save(rental)

    async def resume(self, rental: Rental, seconds: float) -> None:
        """For one that runs, it never shortens its time. One that can't be started is paused again."""
        if not rental.is_paused:
            self._extend(rental, seconds)
            await self.box(rental).start()
            return
        async with self._router.turn(rental.key):  # its pause may still be stopping it
            if is_first := rental.is_paused:
                # With no end for now, so that a slow start does not count against it.
                rental.is_paused, rental.ends_at = False, None
        try:
            await self.box(rental).start()
        except BaseException:
            if is_first and rental.ends_at is None and self.find(rental.id):
                _unawaited(self.pause(rental))
            raise
        self._extend(rental, seconds)

    async def end_those_due(self) -> None:
        """Side by side, so that one that is slow to end holds up no other. The next look tries a failed one again."""
        while True:
            for rental in self.all():
                with suppress(SandctlError, OSError):
                    is_due = not rental.is_paused and time.time() > (rental.ends_at or float("inf"))
                    if is_due and self.find(rental.id):
                        _unawaited((self.pause if rental.pauses_at_end else self.kill)(rental))
            await asyncio.sleep(_LOOK_EVERY)


def _unawaited(ending: asyncio.Future[None]) -> None:
    """Its failure is taken, or asyncio would log it."""
    ending.add_done_callback(lambda done: done.cancelled() or done.exception())


def _is_keys(rental: Rental, key: ApiKey) -> bool:
    return rental.owner == key.name and key.reaches(rental.agent)
