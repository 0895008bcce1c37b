"""A plan as text, drawn from its JSON so that the two can't disagree."""

from collections import Counter
from typing import Any

from sandctl.cli.console import out, say, styled
from sandctl_policy.placement import PLACEMENT_KEYS
from sandctl_policy.policy import Policy

_MARKS = {
    "create": ("+", "green"),
    "start": ("+", "green"),
    "recreate": ("~", "yellow"),
    "update": ("~", "cyan"),
    "stop": ("-", "magenta"),
    "prune": ("-", "red"),
}
_ACCESS = {"widens": ("widens access", "red"), "revokes": ("revokes access", "yellow"), "same": ("", None)}
_OUTCOMES = {"done": "green", "draining": "yellow", "waiting": "yellow", "skipped": "cyan", "failed": "red"}
_PAST = {
    "create": "created",
    "start": "started",
    "recreate": "recreated",
    "update": "updated",
    "stop": "stopped",
    "prune": "pruned",
}
_LISTS = (
    "agents",
    "allowUsers",
    "tools.",
    "egress.allow",
    "credentials.",
    "packages.",
    "browser.binds",
    "hostTools.",
    "mcpServers.",
    "docker.binds",
    "docker.capDrop",
    "docker.dns",
    "docker.extraHosts",
    *PLACEMENT_KEYS,
    "docker.tmpfs",
    "docker.env.",
)
_WIDEST_KEY, _WIDEST_VALUE = 40, 48


def show_plan(plan: dict[str, Any], unchanged: int | None = None) -> None:
    actions = plan["actions"]
    width = min(max((len(_subject(action)) for action in actions), default=0), _WIDEST_KEY)
    for action in actions:
        _show_action(action, width)
    for note in plan.get("notes", []):
        out(
            styled(f"  {note['key']}  ", width=width + 4),
            styled(note["state"], "yellow", width=10),
            styled(note["reason"]),
        )
    if actions or plan.get("notes"):
        out()
    say(_summary(actions, unchanged))


def _subject(action: dict[str, Any]) -> str:
    resource, key = action["resource"], action["key"]
    return str(key) if resource in ("sandbox", key) else f"{key} ({resource})"


def _show_action(action: dict[str, Any], width: int) -> None:
    mark, colour = _MARKS[action["action"]]
    changes, outcome = action["changes"], action.get("outcome")
    reasons = (
        [] if changes and action["reason"].endswith((" changed", "limits differ")) else [action["reason"]]
    )
    if outcome == "draining":
        reasons.append("running work is finishing on the old container (`reconcile --wait` waits for it)")
    elif action["busy"] and not outcome and action["action"] != "update":
        limit = action.get("workEndsAt")
        fate = f"is ended at {limit}" if limit else "finishes on the old container"
        reasons.append(f"busy: running work {fate}")
    out(
        styled(f"{mark} {_subject(action)}  ", colour, width=width + 4),
        styled(action["action"], colour, width=10),
        styled(outcome, _OUTCOMES[outcome], width=10) if outcome else "",
        styled("; ".join(filter(None, reasons))),
    )
    lines = [(change["field"], _movement(change), change) for change in changes]
    field_width = max((len(field) for field, _, _ in lines), default=0) + 2
    value_width = min(max((len(text) for _, text, _ in lines), default=0), _WIDEST_VALUE) + 3
    access_width = 16 if any(change["access"] != "same" for change in changes) else 0
    for field, text, change in lines:
        access, access_colour = _ACCESS[change["access"]]
        out(
            styled(f"      {field}", width=field_width + 6),
            styled(f"{text}  ", width=value_width),
            styled(access, access_colour, width=access_width),
            styled("forces recreate", dim=True) if change["forcesRecreate"] else "",
        )
    if "error" in action:
        out(styled("      " + action["error"].replace("\n", "\n      "), _OUTCOMES[action["outcome"]]))


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(value_text, value)) or "(none)"
    if isinstance(value, dict):
        return value_text([f"{name}={inner}" for name, inner in value.items()])
    return "(unset)" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _movement(change: dict[str, Any]) -> str:
    old, new = value_text(change["from"]), value_text(change["to"])
    if change["to"] == "(changed)":
        return new
    if change["field"].startswith(_LISTS) and None in (change["from"], change["to"]):
        return f"+ {new}" if change["from"] is None else f"- {old}"
    name = old.partition(" ")[0]
    if change["field"] == "docker.image" and new.startswith(f"{name} "):
        return f"{name}  {old.removeprefix(name).strip()} -> {new.removeprefix(name).strip()}"
    return f"{old} -> {new}"


def _summary(actions: list[dict[str, Any]], unchanged: int | None) -> str:
    counts: Counter[str] = Counter()
    for action in sorted(actions, key=lambda action: list(_MARKS).index(action["action"])):
        outcome = action.get("outcome")
        done = outcome if outcome in ("failed", "waiting", "skipped") else _PAST[action["action"]]
        counts[done if outcome else f"to {action['action']}"] += 1
    if unchanged:
        counts["unchanged"] = unchanged
    text = ", ".join(f"{count} {label}" for label, count in counts.items())
    return f"{text}." if actions else f"No changes; {text}." if text else "No changes."


def idle_policy_note(policy: Policy) -> str | None:
    """Why a policy has no sandbox to show, where that would puzzle its author."""
    agents = policy.agents.values()
    if any(agent.sandboxed for agent in agents):
        return None
    if all(agent.settings["mode"] == "off" for agent in agents):
        source = policy.default_agent.settings.source("mode")
        key, where = (source.key, f" ({source})") if source.key else ("agents.defaults.sandbox.mode", "")
        return f"There is nothing to manage: sandbox mode is off. Set {key} to all or non-main{where}."
    return "There is nothing to manage: no sandboxed agent is on the docker or podman backend."
