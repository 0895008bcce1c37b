"""OpenClaw's scopes. Each is a sandbox, with no more access than both OpenClaw's grant and the policy give it."""

import os
import posixpath
import re
import shlex
from dataclasses import dataclass, replace

from sandctl_policy.errors import InvalidSelection
from sandctl_policy.identity import Key, agent_id
from sandctl_policy.nesting import nested
from sandctl_policy.paths import below, beneath, host_beneath, host_within
from sandctl_policy.policy import Agent, Policy
from sandctl_policy.sections import Access, Settings
from sandctl_policy.sessions import require_sandboxed, shared_scope
from sandctl_policy.spec import ContainerSpec, Loan, Mount

_ISOLATED = re.compile(r"(principal|required-session):[0-9a-f]+:workspace:[0-9a-f]+")
_SKILLS = ("skills", ".agents/skills")
_RESOURCES = "/openclaw"


@dataclass(frozen=True)
class Grant:
    """What OpenClaw gives one scope. `read_only` pairs its folders with their places in the container."""

    agent: str
    access: Access
    workspace: str
    agent_workspace: str
    read_only: tuple[tuple[str, str], ...] = ()


def agent_for(policy: Policy, keys: tuple[str, ...], agent_workspace: str) -> str:
    """The agent that a scope is for, which OpenClaw does not tell a backend.

    Its keys usually name the agent. For a session such as `global` they don't, so the workspace decides.
    """
    for key in keys:
        if named := re.match(r"agent:([^:]+):", key):
            return agent_id(named[1])
    owners = (agent for agent in policy.agents.values() if agent.workspace.value == agent_workspace)
    return next(owners, policy.default_agent).id


def scope_key(scope: str, grant: Grant) -> Key:
    """sandctl's key for a scope, made from OpenClaw's key for it."""
    if scope == "shared":
        return shared_scope(grant.access, grant.agent_workspace)
    prefix = f"agent:{grant.agent}:"
    return Key(grant.agent, scope=scope.removeprefix(prefix) if scope.startswith(prefix) else f":{scope}")


def require_allowed(policy: Policy, key: Key, grant: Grant) -> Agent:
    """Raises where the policy gives the scope no sandbox, or it names a folder that is not OpenClaw's to lend."""
    if (agent := policy.agents.get(grant.agent)) is None:
        raise InvalidSelection(f"agent {grant.agent} is not in the policy")
    # OpenClaw confines a guest whatever the mode.
    require_sandboxed(agent, whatever_mode=bool(_ISOLATED.fullmatch(key.scope or "")))
    if key.agent is None and agent.settings["scope"] != "shared":
        raise InvalidSelection(f"the scope of agent {agent.id} is {agent.settings['scope']}")
    is_private = grant.access != "rw"
    if not is_private and agent.settings["workspaceAccess"] == "none":
        raise InvalidSelection(
            f"the workspaceAccess of agent {agent.id} is now none; its next turn follows that"
        )
    if not is_private and (key.scope or "").startswith("principal:"):
        raise InvalidSelection("a guest can't have the agent's workspace writable")
    state, root = policy.root.at("openclaw", "stateDir"), agent.settings["workspaceRoot"]
    if grant.access != "none":
        own = [agent.workspace.value, f"{state}/workspace-{agent.id}"]
        _require(grant.agent_workspace, own, f"the workspace of agent {agent.id}")
    if is_private:
        _require(grant.workspace, [root], "its workspaceRoot", itself=key.agent is None)
    elif grant.workspace != grant.agent_workspace:
        raise InvalidSelection(f"{grant.workspace} is not the workspace of agent {agent.id}")
    lent = [f"{state}/sandbox/skills-workspaces", f"{state}/attachments/subagents/{agent.id}"]
    for source, target in set(grant.read_only) - _guards(grant, agent.settings["docker.workdir"]).keys():
        _require(source, lent, "OpenClaw's skills or attachments", itself=False)
        if target != posixpath.normpath(target) or not any(
            beneath(target, place) for place in (agent.settings["docker.workdir"], _RESOURCES)
        ):
            raise InvalidSelection(f"OpenClaw can't have {source} mounted at {target}")
    return agent


def _require(path: str, folders: list[str], name: str, *, itself: bool = True) -> None:
    lies_in = host_within if itself else host_beneath
    is_plain = os.path.isabs(path) and path == os.path.normpath(path) and "\0" not in path
    if not (is_plain and any(lies_in(os.path.realpath(path), os.path.realpath(f)) for f in folders)):
        raise InvalidSelection(f"OpenClaw can't have {path} mounted: it is not in {name}, {folders[0]}")


def _guards(grant: Grant, workdir: str) -> dict[tuple[str, str], str]:
    return {(f"{grant.workspace}/{name}", posixpath.join(workdir, name)): name for name in _SKILLS}


def scope_spec(spec: ContainerSpec, settings: Settings, grant: Grant | None) -> ContainerSpec:
    """A scope's spec, made from its agent's. With no `grant`, it is the spec of a spare that a new scope could take."""
    # A login shell, as with OpenClaw's own backend.
    spec = replace(spec, setup=spec.setup and f"exec /bin/sh -lc {shlex.quote(spec.setup)}")
    root = settings["workspaceRoot"]
    if grant is None:
        is_writable = spec.workspace_access != "ro"
        return replace(spec, loan=Loan(None, root, is_writable, _SKILLS[:1] * is_writable))
    guards, is_writable = _guards(grant, spec.workdir), "ro" not in (grant.access, spec.workspace_access)
    guarded = tuple(name for mount, name in guards.items() if mount in grant.read_only and is_writable)
    protected = {target for _, target in grant.read_only}
    binds = [bind for bind in set(settings["docker.binds"]) if Mount.parse(bind).target not in protected]
    binds += [f"{source}:{target}:ro" for source, target in set(grant.read_only) - guards.keys()]
    if grant.access == "rw" and is_writable:
        spec = replace(spec, workspace=grant.workspace, loan=Loan(None, grant.workspace, True, guarded))
        return held_in_place(replace(spec, binds=tuple(sorted(binds))))
    if spec.workspace and spec.workspace_access == "rw":  # a guest, whom no bind may let write the workspace
        binds = [_read_only_within(bind, spec.workspace) for bind in binds]
    access = "none" if "none" in (grant.access, spec.workspace_access) else "ro"
    return replace(
        spec,
        workspace_access=access,
        workspace=None if access == "none" else grant.agent_workspace,
        binds=tuple(sorted(binds)),
        loan=Loan(grant.workspace, grant.workspace if grant.access == "rw" else root, is_writable, guarded),
    )


def _read_only_within(bind: str, folder: str) -> str:
    mount = Mount.parse(bind)
    real, folder = os.path.realpath(mount.source), os.path.realpath(folder)
    overlaps = host_within(real, folder) or host_within(folder, real)
    return f"{mount.source}:{mount.target}:ro{mount.relabel and ','}{mount.relabel}" if overlaps else bind


def held_in_place(spec: ContainerSpec) -> ContainerSpec:
    """OpenClaw's binds usually come from the workspace. Where that is writable, each is also mounted over itself,
    so that the sandbox can't swap it for a link.
    """
    if spec.workspace is None or spec.workspace_access != "rw":
        return spec
    workspace, binds = os.path.realpath(spec.workspace), set(spec.binds)
    held = {os.path.realpath(mount.source) for mount in nested(spec.host_mounts)}
    for source in {os.path.realpath(Mount.parse(bind).source) for bind in spec.binds} - held:
        if host_beneath(source, workspace):
            is_skill = any(host_within(source, f"{workspace}/{name}") for name in _SKILLS)
            place = posixpath.join(spec.workdir, *below(source, workspace))
            binds.add(f"{source}:{place}:{'ro' if is_skill else 'rw'}")
    return replace(spec, binds=tuple(sorted(binds)))
