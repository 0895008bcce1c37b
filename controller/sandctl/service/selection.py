"""Turns the ways that people name a sandbox into its key."""

from collections.abc import Container
from dataclasses import dataclass

from sandctl_policy.errors import InvalidSelection
from sandctl_policy.identity import Key, SandboxKey, agent_id
from sandctl_policy.sessions import chat_key, session_key
from sandctl_policy.targets import Targets


@dataclass(frozen=True)
class Selection:
    """With nothing set, the default agent's main session."""

    agent: str | None = None
    session: str | None = None
    user: str | None = None
    chat: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str | None):
                raise InvalidSelection(f"the {name} must be text, not {type(value).__name__}; pass str(...)")

    def key(self, targets: Targets, known: Container[str] = ()) -> SandboxKey:
        """A `known` key is taken as it is, even where the policy no longer allows it."""
        if self.user is not None or self.chat is not None:
            if self.user is None or self.chat is None or self.session is not None:
                raise InvalidSelection("name a user and a chat together, and no session beside them")
            owner = agent_id(self.agent) if self.agent else targets.policy.default_agent.id
            wanted = str(Key(owner, user=self.user, chat=self.chat))
            return SandboxKey(
                wanted if wanted in known else chat_key(targets.policy, self.user, self.chat, self.agent)
            )
        if SandboxKey(self.session or "").is_spare and self.session in known:
            return SandboxKey(self.session)
        listed = Key.parse(self.session or "")
        if listed and self.agent and listed.agent not in (None, agent_id(self.agent)):
            raise InvalidSelection(
                f"the session belongs to agent {listed.agent}, not {self.agent}; name only one of them"
            )
        # `shared` is also a valid session name. So is a scope's key, unless OpenClaw uses this policy.
        is_key = listed and (listed.user or bool(listed.scope) == targets.policy.served)
        if listed and (
            str(listed) in known or (is_key and listed.session is None and (listed.agent or targets.sharers))
        ):
            if str(listed) not in known:
                targets.get(str(listed))
            return SandboxKey(listed)
        return SandboxKey(session_key(targets.policy, self.agent, self.session))

    def matches(self, targets: Targets, text: SandboxKey) -> bool:
        """For commands on many sandboxes, where what is not set matches all."""
        key, text = text.parts, text.owner
        agents = [key.agent] if key.agent else [agent.id for agent in targets.sharers]
        if self.session is not None:
            return text == self.key(targets, {text})
        by_agent = self.agent is None or agent_id(self.agent) in agents
        return by_agent and self.user in (None, key.user) and self.chat in (None, key.chat)
