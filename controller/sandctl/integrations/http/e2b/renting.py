"""The life of a sandbox as E2B's SDKs know it: made for one key, and killed or paused when its time is up."""

import asyncio
import hmac
import time
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from secrets import token_hex

from sandctl.api.manager import AsyncSandboxManager
from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import ImageError, InvalidArgument, SandboxNotFound
from sandctl.service.selection import Selection
from sandctl.store.rentals import USER, Rental
from sandctl.waiting import Shared
from sandctl_policy.api_keys import ApiKey
from sandctl_policy.errors import SandctlError

HOME = "/home/user"
_LOOK_EVERY = 0.25


def gone(wanted: str) -> SandboxNotFound:
    """The SDKs look for these words."""
    return SandboxNotFound(f"sandbox {wanted[:64]} was not found")


class Renting:
    def __init__(self, manager: AsyncSandboxManager) -> None:
        self.manager = manager
        self._making = Shared[Rental]()
        self.state = manager._controller.state
        keys = manager._controller.known_keys(Selection(user=USER), shelved=True)
        self._all = {rental.id: rental for key in keys if (rental := self.state.rentals.find(key))}

    def box(self, rental: Rental) -> AsyncSandbox:
        return AsyncSandbox(self.manager._router, rental.key)

    def token(self, wanted: str) -> str:
        """Derived, so that the token of a sandbox that has gone can be told from a wrong one."""
        return hmac.new(self.state.instance.salt.encode(), f"e2b:{wanted}".encode(), "sha256").hexdigest()

    def all(self) -> list[Rental]:
        return list(self._all.values())

    def find(self, wanted: str) -> Rental | None:
        if (rental := self._all.get(wanted)) and not self.state.rentals.exists(rental.key):  # it was purged
            del self._all[wanted]
        return self._all.get(wanted)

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

    def save(self, rental: Rental) -> Rental:
        self.state.rentals.store(rental)
        self._all[rental.id] = rental
        return rental

    async def make(self, like: Rental, origin: Rental | None = None) -> Rental:
        """With the files of its `origin`. Where it fails, or its caller goes, nothing is left."""
        rental = replace(like, id=token_hex(10), started_at=time.time(), is_paused=False, contexts={})
        try:
            if origin:
                await self.box(origin).fork(USER, rental.id)
            if not rental.snapshot_of:
                box = await self.manager.get_or_create(USER, rental.id, agent=rental.agent)
                if (await box.exec(["test", "-d", HOME])).exit_code:
                    raise ImageError(
                        f"its image has no {HOME}; build sandctl's image again, or set the agent's docker.workdir to that"
                    )
            if rental.ends_at is not None:  # its start does not count against it
                rental.ends_at += time.time() - rental.started_at
            return self.save(rental)
        except BaseException:
            await asyncio.shield(self.kill(rental))
            raise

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

    async def kill(self, rental: Rental) -> None:
        self._all.pop(rental.id, None)
        try:
            await self.manager.remove(USER, rental.id, agent=rental.agent, purge=True, now=True)
        except SandctlError:
            if self.state.rentals.exists(rental.key):
                self._all[rental.id] = rental
            raise

    async def pause(self, rental: Rental) -> None:
        rental.is_paused = True
        self.save(rental)
        await self.box(rental).stop(now=True)

    async def resume(self, rental: Rental, seconds: float) -> None:
        """For one that runs, it never shortens its time."""
        await self.box(rental).start()
        left = 0 if rental.is_paused else rental.ends_at or 0
        rental.is_paused, rental.ends_at = False, max(left, time.time() + seconds)
        self.save(rental)

    async def end_those_due(self) -> None:
        while True:
            for rental in self.all():
                if (
                    not rental.is_paused
                    and time.time() > (rental.ends_at or float("inf"))
                    and self.find(rental.id)
                ):
                    with suppress(SandctlError, OSError):  # the next look tries again
                        await (self.pause if rental.pauses_at_end else self.kill)(rental)
            await asyncio.sleep(_LOOK_EVERY)


def _is_keys(rental: Rental, key: ApiKey) -> bool:
    return rental.owner == key.name and key.reaches(rental.agent)
