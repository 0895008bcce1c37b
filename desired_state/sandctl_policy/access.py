"""Whether a sandbox may call a tool, and by which line. The sockets and `explain` both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sandctl_policy.policy import Agent, Policy
from sandctl_policy.programs import SEPARATOR
from sandctl_policy.tools import ToolPolicy, first_match, is_built_in, rules_of, tool_name
from sandctl_policy.tree import Source

Kind = Literal["built-in", "file", "python"]
"""One of Moltbot's own; one from `hostTools` or `mcpServers`; or a function that a program registered."""
_LISTS = "tools.sandbox.tools"


@dataclass(frozen=True)
class Verdict:
    allowed: bool
    reason: str
    source: Source
    fix: str


def verdict(
    agents: Sequence[Agent], tool: str, kind: Kind, allowlist: Sequence[str] | None = None
) -> Verdict:
    """A shared sandbox gets what all its agents allow."""
    # `run_code` can do all that `exec` can, so it is allowed wherever `exec` is, unless it is denied by name.
    if (tool, kind) == ("run_code", "built-in") and not any(agent.tools.denial(tool) for agent in agents):
        tool = "exec"
    verdicts = [_of_agent(agent.tools, tool, kind) for agent in agents]
    found = next((one for one in verdicts if not one.allowed), verdicts[0])
    if found.allowed and allowlist is not None and not first_match(rules_of(allowlist), tool):
        return Verdict(
            False, "this sandbox's tools were narrowed", Source(), "pass it in `tools=` to get_or_create"
        )
    return found


def _of_agent(tools: ToolPolicy, tool: str, kind: Kind) -> Verdict:
    allow, to_deny = tools.allow, f"add it to {tools.deny.source.key or f'{_LISTS}.deny'}"
    # A policy can't have both `allow` and `alsoAllow`, so the fix names the one that applies.
    to_allow = f"add it to {allow.source.key or f'{_LISTS}.alsoAllow'}"
    if denial := tools.denial(tool):
        _, source = denial
        if source.key is None:
            return Verdict(False, "it is on the default deny list", source, f"add it to {_LISTS}.alsoAllow")
        return Verdict(False, f"{source.key} denies it", source, f"remove {source.key}")
    if not allow.rules:
        return Verdict(True, "the allow list is empty, which allows all", allow.source, to_deny)
    # The default list is for Moltbot's own tools: calling a host program `read` must not let it in.
    rules = {name: source for name, source in allow.rules.items() if source.key or kind == "built-in"}
    if match := first_match(rules, tool_name(tool, tools.dialect)):
        reason = f"{match[1].key} allows it" if match[1].key else "it is on the default allow list"
        return Verdict(True, reason, match[1], to_deny)
    if kind == "python" and allow.level == "default":
        return Verdict(True, "a Python tool is allowed unless denied", Source(), to_deny)
    return Verdict(False, "no entry of the allow list matches it", allow.source, to_allow)


def may_use_server(agents: Sequence[Agent], server: str) -> bool:
    """Whether any tool of it could be allowed. Only the server itself knows their names."""
    prefix = tool_name(server) + SEPARATOR

    def could_match(pattern: str) -> bool:
        head, star, _ = pattern.partition("*")
        return head.startswith(prefix) or (bool(star) and prefix.startswith(head))

    return all(
        not agent.tools.denial(f"{prefix}*")
        and (not agent.tools.allow.rules or any(map(could_match, agent.tools.allow.rules)))
        for agent in agents
    )


def kind_of(policy: Policy, tool: str) -> Kind:
    """The tool's kind, for `explain`. That can't see a program's functions, so it takes any unknown name for one."""
    server = tool.partition(SEPARATOR)[0] if SEPARATOR in tool else None
    if tool in policy.host_tools or policy.root.get("mcpServers", server or ""):
        return "file"
    return "built-in" if is_built_in(tool, policy.dialect) else "python"
