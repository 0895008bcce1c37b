"""The sandboxes that a policy asks for before anyone uses them."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from sandctl_policy.identity import SandboxKey
from sandctl_policy.policy import Agent, Policy
from sandctl_policy.sessions import find_session, scoped_key
from sandctl_policy.tree import Source


class Declared(Mapping[SandboxKey, Source]):
    """The declared keys in the file's order, each with the line that declares it.

    A lookup resolves only that key's agent.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._by_agent: dict[str, dict[SandboxKey, Source]] = {}

    def _of(self, agent: Agent) -> dict[SandboxKey, Source]:
        if agent.id not in self._by_agent:
            keys: dict[SandboxKey, Source] = {}
            is_declared = agent.sandboxed and not agent.served  # OpenClaw says what its scopes mount
            if is_declared and agent.settings["scope"] != "session":
                keys[SandboxKey(scoped_key(agent, "main"))] = agent.node.source
            elif is_declared:
                for node in agent.settings.nodes["sessions"].value:
                    session = find_session(self._policy, agent.id, node.value)
                    if session.sandboxed:
                        keys.setdefault(SandboxKey(scoped_key(agent, session.name)), node.source)
            self._by_agent[agent.id] = keys
        return self._by_agent[agent.id]

    @cached_property
    def _all(self) -> dict[SandboxKey, Source]:
        keys: dict[SandboxKey, Source] = {}
        for agent in self._policy.agents.values():
            keys |= {key: source for key, source in self._of(agent).items() if key not in keys}
        return keys

    def __getitem__(self, key: SandboxKey) -> Source:
        kind, _, rest = key.partition(":")
        if kind == "agent":
            return self._of(self._policy.agents[rest.partition(":")[0]])[key]
        if kind == "shared":
            return self._all[key]
        raise KeyError(key)

    def __iter__(self) -> Iterator[SandboxKey]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)
