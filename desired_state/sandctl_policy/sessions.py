"""From what a caller names (an agent, a session, a user and chat) to a sandbox's key."""

import hashlib
import os
import re
from dataclasses import dataclass

from sandctl_policy.errors import InvalidSelection, NotSandboxed
from sandctl_policy.identity import Key, agent_id
from sandctl_policy.policy import Agent, Policy


@dataclass(frozen=True)
class Session:
    """`key` is Moltbot's session key; `name` is its part after the agent."""

    agent: Agent
    key: str
    name: str
    is_main: bool

    @property
    def sandboxed(self) -> bool:
        mode = self.agent.settings["mode"]
        return mode != "off" and not (mode == "non-main" and self.is_main)


def _split(session: str) -> tuple[str, str] | None:
    parts = session.split(":")
    if parts[0] != "agent" or sum(map(bool, parts)) < 3:
        return None
    return agent_id(parts[1]), ":".join(parts[2:])


def find_session(policy: Policy, agent: str | None, session: str | None) -> Session:
    """Finds a session as Moltbot's `explain` does. It accepts any agent, even one that the session's key contradicts."""
    session = (session or "").strip()
    inside = _split(session)
    is_global = policy.root.at("session", "scope") == "global"
    unnamed = "main" if is_global and not session and "main" in policy.agents else policy.default_agent.id
    owner = policy.agent_or_defaults(agent_id(agent) if agent else inside[0] if inside else unnamed)
    if session == "global" and is_global:
        return Session(owner, session, "main", True)
    if ":" in session or session == "global":
        name = inside[1] if inside else session
        is_main = session == f"agent:{owner.id}:main"
        if name == "main" and not is_main and owner.settings["mode"] == "non-main":
            name = session  # `agent:Work:main` is sandboxed, so it can't go by the name of one that is not
        return Session(owner, session, name, is_main)
    name = session.lower() or "main"
    return Session(owner, f"agent:{owner.id}:{name}", name, name == "main")


def listed_agent(policy: Policy, name: str) -> Agent:
    if (found := policy.agents.get(agent_id(name))) is None:
        known = ", ".join(policy.agents)
        raise InvalidSelection(
            f"agent {agent_id(name)} is not in the policy; add it to agents.list, or use one of: {known}"
        )
    return found


def require_sandboxed(agent: Agent, is_main: bool = False, *, whatever_mode: bool = False) -> None:
    def refuse(key: str, reason: str, wanted: str) -> NotSandboxed:
        source = agent.settings.source(key)
        name = source.key or f"agents.defaults.sandbox.{key}"
        return NotSandboxed(
            reason, name, f"Set {name} to {wanted}" + (f" ({source})." if source.key else ".")
        )

    mode = agent.settings["mode"]
    if mode == "off" and not whatever_mode:
        raise refuse("mode", f"agent {agent.id} is not sandboxed: its mode is off", "all")
    if not agent.managed:
        wanted = "sandctl" if agent.served else "docker"
        raise refuse("backend", f"agent {agent.id} is on the backend {agent.settings['backend']}", wanted)
    if mode == "non-main" and is_main:
        raise refuse("mode", f"the main session of agent {agent.id} is not sandboxed under non-main", "all")


def scoped_key(agent: Agent, session: str) -> Key:
    scope = agent.settings["scope"]
    if not agent.served:
        return Key() if scope == "shared" else Key(agent.id, session if scope == "session" else None)
    # The session is already OpenClaw's key for a scope. It is kept, so that a guest's is never taken for the owner's.
    if re.search(r"(^|:)workspace:[0-9a-f]{32}$", session):
        return Key(agent.id, scope=session)
    if scope == "shared":
        return shared_scope(agent.settings["workspaceAccess"], agent.workspace.value)
    return Key(agent.id, scope=f"{session}:" * (scope == "session") + _of_workspace(agent.workspace.value))


def shared_scope(access: str, workspace: str) -> Key:
    """OpenClaw mounts each agent's own workspace there, so only agents that would see the same can share."""
    return Key(scope="shared" if access == "none" else f"shared:{access}:{_of_workspace(workspace)}")


def _of_workspace(path: str) -> str:
    return f"workspace:{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"


def session_key(policy: Policy, agent: str | None = None, session: str | None = None) -> Key:
    """The sandbox that serves a session, by the policy's scope."""
    found = find_session(policy, agent, session)
    inside = _split(found.key)
    if inside and inside[0] != found.agent.id:
        raise InvalidSelection(
            f"the session belongs to agent {inside[0]}, not {found.agent.id}; name only one of them"
        )
    require_sandboxed(listed_agent(policy, found.agent.id), found.is_main)
    return scoped_key(found.agent, found.name)


def chat_key(policy: Policy, user: str, chat: str, agent: str | None = None) -> Key:
    if not user or not chat:
        raise InvalidSelection("a chat's sandbox needs both a user id and a chat id")
    owner = listed_agent(policy, agent) if agent else policy.default_agent
    require_sandboxed(owner)
    return Key(owner.id, user=user, chat=chat)
