"""What a session gets and why, in the shape of Moltbot's `sandbox explain --json`."""

from collections.abc import Callable
from typing import Any

from sandctl_policy.access import Verdict, kind_of, verdict
from sandctl_policy.changes import shown
from sandctl_policy.identity import Key, SandboxKey
from sandctl_policy.policy import EMPTY, Agent, Policy
from sandctl_policy.programs import SEPARATOR
from sandctl_policy.sessions import Session, find_session, scoped_key
from sandctl_policy.targets import Target, Targets
from sandctl_policy.tools import ToolPolicy
from sandctl_policy.tree import Node


def explain(
    policy: Policy,
    agent: str | None = None,
    session: str | None = None,
    tool: str | None = None,
    allowlist_of: Callable[[SandboxKey], list[str] | None] = lambda key: None,
) -> dict[str, Any]:
    """`allowlist_of` gives the tools that a program has narrowed a sandbox to."""
    key = Key.parse(session or "")
    targets = Targets.of(policy)
    # A sandbox's key, as `list` prints it, means that sandbox, and not a session with that text as its name.
    if key is not None and key.session is None and key.scope is None and targets.refusal(str(key)) is None:
        target = targets.get(str(key))
        found = Session(target.agents[0], str(key), str(key), False)
    else:
        found = find_session(policy, agent, session)
        key, target = scoped_key(found.agent, found.name), targets.of_agent(found.agent)
    settings, tools = found.agent.settings, found.agent.tools
    elevated = _elevated(policy, found)
    own, names = policy.dialect.agent, ("allow", "alsoAllow", "deny") if policy.served else ("allow", "deny")
    lists = [f"{level}tools.sandbox.tools.{name}" for level in ("", own) for name in names]
    fixes = (
        ["agents.defaults.sandbox.mode=off", f"{own}sandbox.mode=off"] if settings["mode"] != "off" else []
    )
    fixes += [*lists, "tools.elevated.enabled"]
    fixes += [f"tools.elevated.allowFrom.{elevated['channel']}"] if "channel" in elevated else []
    fixes += [] if policy.served else ["tools.sandbox.tools.alsoAllow"]
    fixes += (
        [] if found.sandboxed else [f"{settings.source('mode').key or 'agents.defaults.sandbox.mode'}=all"]
    )
    return {
        "agentId": found.agent.id,
        "sessionKey": found.key,
        "mainSessionKey": f"agent:{found.agent.id}:main",
        "sandbox": {
            "mode": settings["mode"],
            "scope": settings["scope"],
            "perSession": settings["scope"] == "session",
            "workspaceAccess": settings["workspaceAccess"],
            "workspaceRoot": settings["workspaceRoot"],
            "sessionIsSandboxed": found.sandboxed,
            "backend": settings["backend"],
            "managed": found.agent.managed,
            "key": str(key) if found.sandboxed and found.agent.managed else None,
            "tools": {
                "allow": list(tools.allow.rules),
                "deny": list(tools.deny.rules),
                "outerDeny": list(tools.outer_deny),
                "sources": _sources(policy, tools),
            },
        },
        "elevated": elevated,
        "fixIt": fixes,
        "settings": _settings(target, found.agent) | _placement(policy, target),
        **({} if tool is None else {"tool": _tool(policy, target, tool, allowlist_of(SandboxKey(key)))}),
    }


def _tool(policy: Policy, target: Target, name: str, allowlist: list[str] | None) -> dict[str, Any]:
    kind = kind_of(policy, name)
    found = verdict(target.agents, name, kind, allowlist)
    disabled = policy.root.get("mcpServers", name.partition(SEPARATOR)[0], "disabled")
    if kind == "file" and disabled and disabled.value:
        found = Verdict(False, "its server is disabled", disabled.source, f"remove {disabled.source.key}")
    return {
        "name": name,
        "kind": kind,
        "allowed": found.allowed,
        "reason": found.reason,
        "fix": found.fix,
        **found.source.to_json(),
    }


def _sources(policy: Policy, tools: ToolPolicy) -> dict[str, dict[str, str]]:
    def whose(name: str, level: str) -> dict[str, str]:
        return {
            "source": level,
            "key": f"{policy.dialect.agent * (level == 'agent')}tools.sandbox.tools.{name}",
        }

    # OpenClaw names whichever list is set nearer to the agent.
    nearness = ("default", "global", "agent").index
    if policy.served and nearness(tools.also_allow.level) > nearness(tools.allow.level):
        allow = whose("alsoAllow", tools.also_allow.level)
    else:
        allow = whose("allow", tools.allow.level)
    return {"allow": allow, "deny": whose("deny", tools.deny.level)}


def _settings(target: Target, agent: Agent) -> dict[str, Any]:
    """The sandbox's own settings. In a shared one, its workspace access may be narrower than the agent's."""
    settings = {}
    for key, node in (target.settings.nodes | {"mode": agent.settings.nodes["mode"]}).items():
        value = node.plain()
        if key in ("docker.env", "docker.build.args"):
            value = sorted(value)
        elif key.lower().endswith("command"):
            value = node.source.template or value
        settings[key] = {"value": shown(key, value), **node.source.to_json()}
    return settings


def _placement(policy: Policy, target: Target) -> dict[str, Any]:
    return {
        key: {"value": entries, **policy.controller.source(key.removeprefix("controller.")).to_json()}
        for key, entries in target.spec.placement.fields().items()
    }


def _channel(policy: Policy, session: Session) -> str | None:
    parts = [part for part in session.key.split(":") if part]
    channel = parts[2].strip().lower() if len(parts) > 2 and parts[0] == "agent" else None
    plugins = policy.root.get("plugins") or EMPTY
    loaded = (
        plugins.at("entries", f"{channel}", "enabled")
        and plugins.at("enabled", default=True)
        and channel in (plugins.at("allow") or [channel])
        and channel not in plugins.at("deny", default=[])
    )
    return channel if channel == "webchat" or loaded or policy.root.get("channels", f"{channel}") else None


def _elevated(policy: Policy, session: Session) -> dict[str, Any]:
    levels: list[tuple[str, str, Node]] = [
        ("global", "", policy.root.get("tools", "elevated") or EMPTY),
        ("agent", policy.dialect.agent, session.agent.node.get("tools", "elevated") or EMPTY),
    ]
    failures = [
        {"gate": "enabled", "key": f"{prefix}tools.elevated.enabled"}
        for _, prefix, node in levels
        if not node.at("enabled", default=True)
    ]
    enabled, channel = not failures, _channel(policy, session)
    senders: dict[str, list[str]] = {}
    for level, prefix, node in levels:
        if channel and (level == "global" or node.get("allowFrom")):
            senders[level] = [
                entry.strip() for entry in node.at("allowFrom", channel, default=[]) if entry.strip()
            ]
            if not senders[level]:
                failures.append({"gate": "allowFrom", "key": f"{prefix}tools.elevated.allowFrom.{channel}"})
    allowed = channel is not None and not failures
    return {
        "enabled": enabled,
        **({"channel": channel} if channel else {}),
        "allowedByConfig": allowed,
        "alwaysAllowedByConfig": allowed and all("*" in entries for entries in senders.values()),
        "allowFrom": senders,
        "failures": failures,
    }
