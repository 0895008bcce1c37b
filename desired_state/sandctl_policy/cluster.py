"""Settings that a Pod can't honour. Each is an error, since dropping one could widen access or lose files."""

import re
from collections.abc import Iterator

from sandctl_policy.errors import Fault
from sandctl_policy.placement import NODE_SELECTOR, placement_faults, platform_labels
from sandctl_policy.policy import Agent, Policy
from sandctl_policy.sections import ControllerSettings
from sandctl_policy.tree import Node, Source, Unresolved

_NO_HOST = "a Pod can't mount this machine's files"
_RESTRICTED = "Pod Security `restricted` forbids it"
_NEVER = {
    "workspaceRoot": "storage is a volume there; use controller.kubernetes.storageClass",
    "docker.binds": f"{_NO_HOST}; build them into the image, or use `sandctl cp`",
    "browser.binds": f"{_NO_HOST}; build them into the image",
    "docker.seccompProfile": "a Pod gets its runtime's default profile; remove this",
    "docker.pidsLimit": "each node sets that, as podPidsLimit; remove this",
    "docker.memorySwap": "each node sets that; remove this",
    **dict.fromkeys(
        ("packages.apt", "packages.pip", "packages.npm", "docker.build.context"),
        "a cluster has no builder; build the image elsewhere, push it to a registry, and name it in docker.image",
    ),
    "allowUsers": "every command in a Pod runs as the Pod's own user; remove this",
    "docker.ulimits": "a Pod can't set its own ulimits; remove this",
}
_MOST_SERVERS = 3


def cluster_faults(policy: Policy) -> list[Fault]:
    if not policy.on_cluster:
        return []
    agents = [agent for agent in policy.agents.values() if agent.sandboxed]
    found = [fault for agent in agents for fault in _of_agent(agent, policy.controller)]
    found += placement_faults(policy.controller)
    if policy.controller["sockets"] == "mount":
        found.append(Fault(policy.controller.source("sockets"), f"{_NO_HOST}; use auto"))
    if policy.controller["storage"] == "bind":
        found.append(Fault(policy.controller.source("storage"), f"{_NO_HOST}; use auto"))
    return [Fault(f.source, f"can't apply on Kubernetes: {f.message}") for f in dict.fromkeys(found)]


def _of_agent(agent: Agent, controller: ControllerSettings) -> Iterator[Fault]:
    settings, user = agent.settings, agent.settings["docker.user"]
    unfit = {
        key: why for key, why in _NEVER.items() if settings.plain(key) and _source(agent, key) != Source()
    }
    if settings["workspaceAccess"] != "none":
        unfit["workspaceAccess"] = f"{_NO_HOST}; use none, and `sandctl cp` or an initCommand"
    if user and not re.fullmatch(r"[1-9]\d*(:\d+)?", user):
        unfit["docker.user"] = "a Pod runs as a number other than 0; use one such as 1000:1000"
    if "ALL" not in settings["docker.capDrop"]:
        unfit["docker.capDrop"] = f"{_RESTRICTED}; use [ALL]"
    if settings["docker.apparmorProfile"] == "unconfined":
        unfit["docker.apparmorProfile"] = f"{_RESTRICTED}; remove this"
    if len(settings["docker.dns"]) > _MOST_SERVERS:
        unfit["docker.dns"] = f"a Pod takes {_MOST_SERVERS} servers at most"
    if any(entry.endswith(":host-gateway") for entry in settings["docker.extraHosts"]):
        unfit["docker.extraHosts"] = "there is no host-gateway; give an address"
    if any(re.search(r"[A-Z_]", entry.partition(":")[0]) for entry in settings["docker.extraHosts"]):
        unfit["docker.extraHosts"] = "a host's name has no capitals or underscores there"
    for key in ("docker.network", "browser.network"):
        if settings[key] not in (None, "none", "bridge"):
            unfit[key] = "use none, or bridge for the cluster's own network"
    options = (option for entry in settings["docker.tmpfs"] for option in entry.partition(":")[2].split(","))
    if odd := next((option for option in options if not re.fullmatch(r"|rw|exec|size=\d+", option)), None):
        unfit["docker.tmpfs"] = f"a Pod's tmpfs takes only a size in bytes, not {odd}"
    for name, value in platform_labels(settings["docker.platform"]).items():
        selected = controller["kubernetes.nodeSelector"].get(name, value)
        if selected != value and not isinstance(selected, Unresolved):
            unfit["docker.platform"] = f"{NODE_SELECTOR} asks for {selected}; remove one of them"
    for key, why in unfit.items():
        if not isinstance(settings.plain(key), Unresolved):
            yield Fault(_source(agent, key), why)


def _source(agent: Agent, key: str) -> Source:
    """Where the key is set. For merged binds that is the first entry's line, since the agent's own list may be empty."""
    node = agent.settings.nodes[key]
    entries: list[Node] = node.value if isinstance(node.value, list) and key.endswith("binds") else []
    return entries[0].source if entries else node.source
