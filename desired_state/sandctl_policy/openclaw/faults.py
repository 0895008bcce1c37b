"""What OpenClaw's own backend would refuse. It checks nothing for another backend, so that is done here."""

import os
from collections.abc import Iterator

from sandctl_policy.errors import Fault
from sandctl_policy.paths import host_beneath, host_within, within
from sandctl_policy.policy import Agent, Policy
from sandctl_policy.spec import AGENT_WORKSPACE, Mount
from sandctl_policy.tree import Unresolved


def openclaw_faults(policy: Policy) -> Iterator[Fault]:
    for agent in (agent for agent in policy.agents.values() if agent.served and agent.managed):
        if policy.on_cluster:
            yield Fault(
                policy.controller.source("backend"),
                "OpenClaw's workspaces are folders of this machine, which a cluster can't mount; set this to docker",
            )
        if policy.controller["storage"] == "volume":
            yield Fault(
                policy.controller.source("storage"),
                "OpenClaw's workspaces are folders of this machine, not volumes; set this to auto",
            )
        if agent.settings["seed"]:
            yield Fault(
                agent.settings.source("seed"), "OpenClaw fills its scopes' workspaces itself; remove this"
            )
        yield from _bind_faults(agent)


def _bind_faults(agent: Agent) -> Iterator[Fault]:
    settings = agent.settings
    for node in settings.nodes["docker.binds"].value:
        if isinstance(node.value, Unresolved):
            continue
        mount = Mount.parse(node.value)
        real, workspace, root = map(
            os.path.realpath, (mount.source, agent.workspace.value, settings["workspaceRoot"])
        )
        is_inside = host_within(real, workspace) or host_beneath(real, root)
        if not is_inside and not settings["docker.dangerouslyAllowExternalBindSources"]:
            yield Fault(
                node.source,
                f"{mount.source} is outside the workspace of agent {agent.id}, which OpenClaw refuses; "
                "move it there, or set docker.dangerouslyAllowExternalBindSources: true",
            )
        reserved = next(
            (path for path in ("/workspace", AGENT_WORKSPACE) if within(mount.target, path)), None
        )
        if reserved and not settings["docker.dangerouslyAllowReservedContainerTargets"]:
            yield Fault(
                node.source,
                f"OpenClaw keeps {reserved} for itself; mount it elsewhere, "
                "or set docker.dangerouslyAllowReservedContainerTargets: true",
            )
