"""The sandboxes that one key reaches."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Request

from sandctl.api.manager import AsyncSandboxManager
from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import SandboxNotFound
from sandctl.service.selection import Selection
from sandctl.store.rentals import is_rented
from sandctl_policy.api_keys import ApiKey
from sandctl_policy.errors import InvalidSelection
from sandctl_policy.identity import Key, SandboxKey, agent_id
from sandctl_policy.targets import Targets


def id_of(key: str) -> str:
    """A key may hold what a proxy would rewrite in a path."""
    return base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")


@dataclass(frozen=True)
class Caller:
    manager: AsyncSandboxManager
    key: ApiKey

    @property
    def _targets(self) -> Targets:
        return self.manager._controller.state.applied.current().targets

    def reaches(self, sandbox: str) -> bool:
        """One that agents share holds the files of them all."""
        if (key := SandboxKey(sandbox)).is_spare or key.is_browser:
            return False
        if is_rented(key) and not self._has_rented(key):
            return False
        agents = [key.parts.agent] if key.parts.agent else [agent.id for agent in self._targets.sharers]
        return self.key.agents is None or (bool(agents) and all(map(self.key.reaches, agents)))

    def _has_rented(self, key: SandboxKey) -> bool:
        """One that was made through E2B's protocol is its maker's alone, on these routes too."""
        rental = self.manager._controller.state.rentals.find(key)
        return rental is not None and rental.owner == self.key.name

    def agent_for(self, selection: Selection) -> str | None:
        """A key for one agent need not name it. An agent that it does not reach is refused, whether or not that exists."""
        own = self.key.agents
        agent = selection.agent or (next(iter(own)) if own and len(own) == 1 else None)
        with_agent = Selection(agent, selection.session, selection.user, selection.chat)
        refusal = f"add that agent to controller.api.keys.{self.key.name}.agents"
        if agent and not self.key.reaches(agent_id(agent)):
            raise HTTPException(403, refusal)
        if not self.reaches(key := with_agent.key(self._targets)):
            raise HTTPException(
                403, "such chats are kept for E2B's SDKs; name another" if is_rented(key) else refusal
            )
        return agent

    def sandbox(self, wanted: str) -> AsyncSandbox:
        with suppress(ValueError, InvalidSelection, SandboxNotFound):
            key = SandboxKey(base64.urlsafe_b64decode(f"{wanted}==").decode())
            if id_of(key) == wanted and str(Key.parse(key)) == key and self.reaches(key):
                self.manager._controller.require_known(key, "")
                return AsyncSandbox(self.manager._router, key)
        raise SandboxNotFound("there is no such sandbox; POST /v1/sandboxes makes one")


async def _caller(request: Request) -> Caller:
    return Caller(request.app.state.manager, request.auth)


Calling = Annotated[Caller, Depends(_caller)]


async def _box(caller: Calling, sandbox: Annotated[str, Path(description="Its `id`.")]) -> AsyncSandbox:
    return caller.sandbox(sandbox)


Box = Annotated[AsyncSandbox, Depends(_box)]
