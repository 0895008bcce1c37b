"""Settings that are each valid but disagree: errors where no sandbox could follow them,
and advice where one can, but not as its author likely meant.
"""

import os
from collections.abc import Iterator

from sandctl_policy.access import verdict
from sandctl_policy.errors import Fault, InvalidSelection
from sandctl_policy.paths import within
from sandctl_policy.policy import EMPTY, Agent, Policy
from sandctl_policy.refusals import host_mounts
from sandctl_policy.sessions import find_session, scoped_key
from sandctl_policy.settings import OWN_WHEN_SHARED
from sandctl_policy.spec import AGENT_WORKSPACE, BROWSER_PORTS, HOME, PROXY_PORT, SOCKETS, Mount
from sandctl_policy.targets import Targets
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
        faults += [*_mount_clashes(agent), *_bad_sessions(policy, agent), *_network_clashes(agent)]
    return faults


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
    taken = {PROXY_PORT: "sandctl's proxy"}
    for key in sorted(BROWSER_PORTS, key=lambda key: settings.source(key).key is not None):
        if settings[key] in taken:
            yield Fault(
                settings.source(key), f"is already the port of {taken[settings[key]]}; choose another"
            )
        taken[settings[key]] = key


def _own_mounts(agent: Agent) -> dict[str, str]:
    taken = {HOME: "the sandbox's home", SOCKETS: "sandctl's sockets"}
    if agent.settings["workspaceAccess"] != "none":
        taken[AGENT_WORKSPACE] = "the agent's workspace"
    return taken


def _mount_clashes(agent: Agent) -> Iterator[Fault]:
    nodes = agent.settings.nodes
    workdir = nodes["docker.workdir"]
    # By value, since the same bind in the defaults and in an agent is one mount.
    binds = {node.value: node for node in nodes["docker.binds"].value}
    mounts = [(workdir.value, workdir), *((Mount.parse(text).target, node) for text, node in binds.items())]
    yield from _clashes(mounts, _own_mounts(agent))
    binds = {node.value: node for node in nodes["browser.binds"].value}
    mounts = [(workdir.value, workdir), *((Mount.parse(text).target, node) for text, node in binds.items())]
    yield from _clashes(mounts, {HOME: "the browser's home"}) if binds else ()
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
                node.source, f"names another agent than {agent.id}; write only the session's own name"
            )


def advice(policy: Policy) -> list[Fault]:
    """Every warning about a valid policy. Looks at the host, for paths that are missing."""
    found = list(policy.warnings)
    targets = Targets(policy)
    for agent in policy.agents.values():
        if not (typed := agent.node.at("id", default="")).isascii():
            message = (
                f"{typed} is read as agent {agent.id}, since an id holds only a-z, 0-9, - and _; rename it"
            )
            found.append(Fault(agent.node.value["id"].source, message))
        if not agent.managed:
            message = f"agent {agent.id} is unmanaged: sandctl runs only docker and podman sandboxes"
            found.append(Fault(agent.settings.source("backend"), message))
        if agent.sandboxed:
            found += [*_without_effect(policy, agent), *_missing_paths(targets, agent)]
    found += _unused_programs(targets)
    if (section := policy.root.get("controller", "kubernetes")) and not policy.on_cluster:
        found.append(Fault(section.source, "has no effect until controller.backend is kubernetes"))
    if len({agent.settings["workspaceAccess"] for agent in targets.sharers}) > 1:
        shared = targets.of_agent(targets.sharers[0]).settings
        message = f"the agents that share a sandbox differ in this, so it gets the narrowest: {shared['workspaceAccess']}"
        widest = next(
            a for a in targets.sharers if a.settings["workspaceAccess"] != shared["workspaceAccess"]
        )
        found.append(Fault(widest.settings.source("workspaceAccess"), message))
    return list(dict.fromkeys(found))


def _unused_programs(targets: Targets) -> Iterator[Fault]:
    policy = targets.policy
    sandboxed = [targets.of_agent(agent) for agent in policy.agents.values() if agent.sandboxed]
    for definition in (*policy.host_tools.values(), *policy.servers.values()):
        if sandboxed and not any(definition in target.offered for target in sandboxed):
            entry = definition.name if definition.section == "hostTools" else f"{definition.name}__*"
            fix = verdict(sandboxed[0].agents, entry, "file").fix.replace(" it ", f" {entry} ")
            yield Fault(definition.source, f"no sandbox may call it; {fix}")
        if definition.program and (path := definition.program.path_of(0)) and not os.access(path, os.X_OK):
            problem = "is not executable; run `chmod +x` on it" if os.path.exists(path) else "does not exist"
            yield Fault(definition.settings.source("command"), f"{policy.redact(path)} {problem}")


def _without_effect(policy: Policy, agent: Agent) -> Iterator[Fault]:
    settings = agent.settings
    if settings["scope"] == "shared":
        for name, node in (agent.node.get("sandbox") or EMPTY).value.items():
            if name not in OWN_WHEN_SHARED:
                yield Fault(node.source, "ignored under scope shared; set it in agents.defaults")
    for node in settings.nodes["sessions"].value:
        if settings["scope"] != "session":
            yield Fault(
                settings.source("sessions"), f"has no effect for agent {agent.id}, whose scope is not session"
            )
        elif not find_session(policy, agent.id, node.value).sandboxed:
            yield Fault(node.source, "the main session has no sandbox under mode non-main")
    if settings["pool"] and (settings["scope"] != "session" or settings["workspaceAccess"] == "rw"):
        why = (
            "its workspace is not private under rw"
            if settings["scope"] == "session"
            else f"its scope is {settings['scope']}"
        )
        yield Fault(
            settings.source("pool"),
            f"no session of agent {agent.id} can take a spare, since {why}; only a user's chat can",
        )
    if settings["pool"] >= policy.controller["maxContainers"]:
        yield Fault(
            settings.source("pool"),
            "spares count toward controller.maxContainers, and give way first; raise that",
        )
    if settings["browser.enabled"] and not (browser := verdict([agent], "browser", "built-in")).allowed:
        message = (
            f"agent {agent.id} gets no browser, since that tool is denied: {browser.reason}; {browser.fix}"
        )
        yield Fault(settings.source("browser.enabled"), message)
    mounted = {*_own_mounts(agent), settings["docker.workdir"]}
    mounted |= {Mount.parse(bind).target for bind in settings["docker.binds"]}
    for node in settings.nodes["docker.tmpfs"].value:
        if node.source.key and (path := node.value.split(":")[0]) in mounted:
            yield Fault(
                node.source, f"has no effect: {path} is mounted from the host, and its files are kept"
            )
    for name, source in agent.tools.allow.rules.items():
        if source.key and agent.tools.deny.level == "default" and name in agent.tools.deny.rules:
            yield Fault(
                source, f"{name} is on the default deny list, and deny wins; set tools.sandbox.tools.deny"
            )


def _missing_paths(targets: Targets, agent: Agent) -> Iterator[Fault]:
    target = targets.of_agent(agent)
    for found in host_mounts(target):
        path = found.mount.source
        if path == target.spec.workspace:
            if not os.path.exists(path) and target.settings.source("workspace").key:
                yield Fault(
                    found.source, f"{path} does not exist; the next container to mount it gets an empty one"
                )
        elif not os.path.exists(path):
            yield Fault(found.source, f"{path} does not exist; the sandbox can't start until it does")
    if target.spec.seccomp not in (None, "unconfined") and target.spec.seccomp_content is None:
        source = target.settings.source("docker.seccompProfile")
        yield Fault(source, f"{target.spec.seccomp} does not exist; the sandbox can't start until it does")
