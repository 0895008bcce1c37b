"""Errors: settings that are each valid, but that no sandbox could follow together."""

from collections.abc import Iterator

from sandctl_policy.errors import Fault, InvalidSelection
from sandctl_policy.paths import within
from sandctl_policy.policy import EMPTY, Agent, Policy
from sandctl_policy.sessions import find_session, scoped_key
from sandctl_policy.spec import AGENT_WORKSPACE, BROWSER_PORTS, HOME, PROXY_PORT, SOCKETS, Mount
from sandctl_policy.tree import Node, Unresolved
from sandctl_policy.units import format_size


def contradictions(policy: Policy) -> list[Fault]:
    faults: list[Fault] = []
    for owner in (policy.root, *(agent.node for agent in policy.agents.values())):
        tools = owner.get("tools", "sandbox", "tools") or EMPTY
        if tools.at("allow") and tools.at("alsoAllow"):
            faults.append(
                Fault(tools.value["alsoAllow"].source, "can't stand beside allow; move its entries there")
            )
    for agent in policy.agents.values():
        memory, swap = agent.settings["docker.memory"], agent.settings["docker.memorySwap"]
        if isinstance(memory, int) and isinstance(swap, int) and 0 < swap < memory:
            message = f"counts memory too, so it must be at least docker.memory ({format_size(memory)})"
            faults.append(Fault(agent.settings.source("docker.memorySwap"), message))
        if memory == 0 and isinstance(swap, int) and swap > 0:
            message = "counts memory too, which has no limit; remove it, or limit docker.memory"
            faults.append(Fault(agent.settings.source("docker.memorySwap"), message))
        faults += [*_mount_clashes(agent), *_bad_sessions(policy, agent), *_network_clashes(agent)]
    return [*faults, *_platform_clashes(policy)]


def _platform_clashes(policy: Policy) -> Iterator[Fault]:
    """An engine may hold only one platform under a tag, and two agents would then take turns pulling theirs."""
    first_users: dict[str, Agent] = {}
    for agent in (agent for agent in policy.agents.values() if agent.sandboxed and not policy.on_cluster):
        first = first_users.setdefault(image := agent.settings["docker.image"], agent)
        if first.settings["docker.platform"] != agent.settings["docker.platform"]:
            naming = agent if agent.settings["docker.platform"] else first
            yield Fault(
                naming.settings.source("docker.platform"),
                f"agents {first.id} and {agent.id} use {image} on different platforms; "
                "give both the same platform, or each its own tag",
            )


def _network_clashes(agent: Agent) -> Iterator[Fault]:
    settings = agent.settings
    for key in ("docker.network", "browser.network") if settings["browser.enabled"] else ("docker.network",):
        if (
            settings["egress.allow"]
            and settings[key] not in ("none", None)
            and not isinstance(settings[key], Unresolved)
        ):
            yield Fault(
                settings.source("egress.allow"),
                f"could be bypassed, since {key} is {settings[key]} for agent {agent.id} ({settings.source(key)}); "
                "set that to none, or give the agent `egress: {allow: []}`",
            )
    if (
        settings["credentials"]
        and (network := settings["docker.network"]) != "none"
        and not isinstance(network, Unresolved)
    ):
        yield Fault(
            settings.source("credentials"),
            f"need sandctl's proxy, but docker.network is {network} for agent {agent.id} "
            f"({settings.source('docker.network')}); set that to none, and list other hosts in egress.allow",
        )
    taken = {PROXY_PORT: "sandctl's proxy"}
    for key in sorted(BROWSER_PORTS, key=lambda key: settings.source(key).key is not None):
        if (port := settings.plain(key)) in taken:
            yield Fault(settings.source(key), f"is already the port of {taken[port]}; choose another")
        taken[port] = key


def own_mounts(agent: Agent) -> dict[str, str]:
    taken = {HOME: "the sandbox's home", SOCKETS: "sandctl's sockets"}
    if agent.settings["workspaceAccess"] != "none":
        taken[AGENT_WORKSPACE] = "the agent's workspace"
    return taken


def _mount_clashes(agent: Agent) -> Iterator[Fault]:
    nodes = agent.settings.nodes
    workdir = nodes["docker.workdir"]

    def mounts(key: str) -> list[tuple[str, Node]]:
        # Keyed by value, since the same bind in the defaults and in an agent is one mount.
        binds = {node.value: node for node in nodes[key].value}
        return [(workdir.value, workdir), *((Mount.parse(text).target, node) for text, node in binds.items())]

    yield from _clashes(mounts("docker.binds"), own_mounts(agent))
    if nodes["browser.binds"].value:
        yield from _clashes(mounts("browser.binds"), {HOME: "the browser's home"})
    # A mount takes the place of a tmpfs, so those clash only with one another.
    tmpfs = {node.value: node for node in nodes["docker.tmpfs"].value}
    yield from _clashes([(text.split(":")[0], node) for text, node in tmpfs.items()], {})


def _clashes(wanted: list[tuple[str, Node]], taken: dict[str, str]) -> Iterator[Fault]:
    for target, node in wanted:
        if isinstance(node.value, Unresolved):
            continue
        if holder := "sandctl's sockets" if within(target, SOCKETS) else taken.get(target):
            yield Fault(node.source, f"{target} is already used for {holder}; choose another path")
        taken[target] = node.source.key or "the workspace"


def _bad_sessions(policy: Policy, agent: Agent) -> Iterator[Fault]:
    for node in agent.settings.nodes["sessions"].value:
        session = find_session(policy, agent.id, node.value)
        try:
            scoped_key(agent, session.name)
        except InvalidSelection as error:
            yield Fault(node.source, str(error))
        if session.key.startswith("agent:") and not session.key.lower().startswith(f"agent:{agent.id}:"):
            yield Fault(
                node.source, f"names an agent other than {agent.id}; write only the session's own name"
            )
