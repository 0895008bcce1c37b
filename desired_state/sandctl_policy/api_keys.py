"""Who may call the HTTP API, and where it may listen."""

import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sandctl_policy.errors import Fault
from sandctl_policy.identity import agent_id
from sandctl_policy.policy import EMPTY, Policy
from sandctl_policy.tree import Unresolved


@dataclass(frozen=True)
class ApiKey:
    """With `agents` None, it reaches them all."""

    name: str
    secret: str = field(repr=False)
    agents: frozenset[str] | None
    admin: bool

    def reaches(self, agent: str) -> bool:
        return self.agents is None or agent in self.agents

    def covers(self, other: "ApiKey") -> bool:
        """Whether it allows all that the other does."""
        reaches_all = self.agents is None if other.agents is None else all(map(self.reaches, other.agents))
        return reaches_all and self.admin >= other.admin


def api_keys(policy: Policy) -> list[ApiKey]:
    return [
        ApiKey(
            name,
            given["key"],
            None if given.get("agents") is None else frozenset(map(agent_id, given["agents"])),
            given.get("admin", False),
        )
        for name, given in policy.controller["api.keys"].items()
    ]


def host_and_port(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    return host.strip("[]"), int(port)


def _is_local(listen: str) -> bool:
    if listen.startswith("/") or (host := host_and_port(listen)[0]) == "localhost":
        return True
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False


def api_faults(policy: Policy) -> Iterator[Fault]:
    settings, owners = policy.controller, dict[str, str]()
    listen, where = settings["api.listen"], settings.source("api.listen")
    if bool(settings["api.tls.cert"]) != bool(settings["api.tls.key"]):
        given = "api.tls.cert" if settings["api.tls.cert"] else "api.tls.key"
        yield Fault(settings.source(given), "TLS needs both cert and key; add the other")
    if listen and not settings["api.keys"]:
        yield Fault(where, 'nobody could call it; add a key, as in keys: {chat: {key: "${CHAT_KEY}"}}')
    is_guarded = settings["api.tls.cert"] or settings["api.behindProxy"]
    if listen and not (is_guarded or isinstance(listen, Unresolved) or _is_local(listen)):
        yield Fault(
            where, "keys would cross the network in the clear; add tls: {cert, key}, or behindProxy: true"
        )
    for name, node in settings.nodes["api.keys"].value.items():
        secret = node.value["key"]
        if not isinstance(secret.value, Unresolved) and owners.setdefault(secret.value, name) != name:
            yield Fault(secret.source, f"is the same as the key {owners[secret.value]}; give each its own")
        for agent in (node.get("agents") or EMPTY).value:
            if not isinstance(agent.value, Unresolved) and agent_id(agent.value) not in policy.agents:
                yield Fault(agent.source, f"names no agent; use one of {', '.join(policy.agents)}")
