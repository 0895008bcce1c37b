"""Warnings: settings that a sandbox can follow, but not as their author likely meant."""

import os
import re
from collections.abc import Iterator

from sandctl_policy.access import verdict
from sandctl_policy.consistency import own_mounts
from sandctl_policy.credential_faults import credential_advice
from sandctl_policy.environment import env_advice
from sandctl_policy.errors import Fault
from sandctl_policy.git_advice import git_advice
from sandctl_policy.policy import EMPTY, Agent, Policy
from sandctl_policy.refusals import host_mounts
from sandctl_policy.schema.compose import shell_syntax
from sandctl_policy.schema.forms import NO_VOLUMES
from sandctl_policy.sessions import find_session
from sandctl_policy.settings import OWN_WHEN_SHARED
from sandctl_policy.spec import Mount
from sandctl_policy.targets import Targets

_UNMANAGED = {
    False: "sandctl runs only docker and podman sandboxes",
    True: "OpenClaw runs its sandboxes itself, until its backend is sandctl",
}


def advice(policy: Policy, *, thorough: bool = False) -> list[Fault]:
    """Every warning about a valid policy. Looks at the host, for paths that are missing."""
    found = list(policy.warnings)
    targets = Targets.of(policy)
    for agent in policy.agents.values():
        if not (typed := agent.node.at("id", default="")).isascii():
            message = (
                f"{typed} is read as agent {agent.id}, since an id holds only a-z, 0-9, - and _; rename it"
            )
            found.append(Fault(agent.node.value["id"].source, message))
        if not agent.managed:
            message = f"agent {agent.id} is unmanaged: {_UNMANAGED[agent.served]}"
            found.append(Fault(agent.settings.source("backend"), message))
        if agent.sandboxed:
            found += [*_without_effect(policy, agent), *_missing_paths(targets, agent)]
            found += env_advice(agent.settings)
            found += git_advice(targets.of_agent(agent), thorough=thorough)
    found += [*_unused_programs(targets), *credential_advice(policy)]
    for source in policy.unused if any(agent.sandboxed for agent in policy.agents.values()) else ():
        owner, is_filter, _ = re.sub(r"tools\.profile$", "tools.allow", source.key or "").rpartition(
            "tools.allow"
        )
        if is_filter:
            found.append(
                Fault(
                    source,
                    f"does not narrow the tools that sandctl serves; for that, set {owner}tools.sandbox.tools.allow",
                )
            )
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
    offers = {id(target.offered): target.offered for target in sandboxed}.values()
    offered = {(found.section, found.name) for offer in offers for found in offer}
    for definition in (*policy.host_tools.values(), *policy.servers.values()):
        if sandboxed and (definition.section, definition.name) not in offered:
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
    if settings["docker.gpus"] and not agent.served:
        message = "passes in no GPU: it has an effect only for OpenClaw's agents on the backend sandctl"
        yield Fault(settings.source("docker.gpus"), message)
    for node in settings.nodes["sessions"].value:
        if agent.served:
            yield Fault(
                settings.source("sessions"),
                "has no effect: OpenClaw's first turn in a session makes its sandbox",
            )
        elif settings["scope"] != "session":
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
        taker = "a guest" if agent.served else "a user's chat"
        yield Fault(
            settings.source("pool"),
            f"no session of agent {agent.id} can take a spare, since {why}; only {taker} can",
        )
    for key in ("docker.initCommand", "docker.setupCommand") if settings["pool"] else ():
        if re.search(r"sandctl[-/](bridge|mcp\.)", settings[key] or ""):
            yield Fault(
                settings.source(key),
                "runs in spares too, which can call no tool until they are claimed; set pool to 0",
            )
    if settings["pool"] >= policy.controller["maxContainers"]:
        yield Fault(
            settings.source("pool"),
            "spares count toward controller.maxContainers, and give way first; raise that",
        )
    if (
        settings["browser.enabled"]
        and not agent.served
        and not (browser := verdict([agent], "browser", "built-in")).allowed
    ):
        message = (
            f"agent {agent.id} gets no browser, since that tool is denied: {browser.reason}; {browser.fix}"
        )
        yield Fault(settings.source("browser.enabled"), message)
    mounted = {*own_mounts(agent), settings["docker.workdir"]}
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
        # A workspace is warned about even if it exists, since sandctl may have created it under that odd name.
        if (fix := shell_syntax(path)) and not (os.path.exists(path) and path != target.spec.workspace):
            yield Fault(found.source, f"is read as {path}; {fix}")
        elif path == target.spec.workspace:
            if not os.path.exists(path) and target.settings.source("workspace").key:
                yield Fault(
                    found.source, f"{path} does not exist; the next container to mount it gets an empty one"
                )
        elif not os.path.exists(path):
            beside = os.path.dirname(path) == os.path.dirname(found.source.file or "")
            volume = f". If this names a volume: {NO_VOLUMES}" if beside else ""
            yield Fault(found.source, f"{path} does not exist; the sandbox can't start until it does{volume}")
    if target.spec.seccomp not in (None, "unconfined") and target.spec.seccomp_content is None:
        source = target.settings.source("docker.seccompProfile")
        yield Fault(source, f"{target.spec.seccomp} does not exist; the sandbox can't start until it does")
