"""`explain` as text, drawn from its JSON."""

from typing import Any

from sandctl.cli.console import out, styled
from sandctl.cli.render_plan import value_text
from sandctl_policy.tree import Source

_HEADLINE = ("mode", "scope", "workspaceAccess")
_LABEL, _VALUE = 36, 30


def show_explanation(found: dict[str, Any]) -> None:
    sandbox, settings, elevated = found["sandbox"], found["settings"], found["elevated"]
    _line("agent", found["agentId"])
    _line("session", found["sessionKey"])
    if "tool" in found:
        _show_tool(found["tool"])
        return
    if not sandbox["sessionIsSandboxed"]:
        _line("sandboxed", f"no; to change that, set {found['fixIt'][-1]}", colour="yellow")
    elif not sandbox["managed"]:
        _line("sandboxed", f"yes, but unmanaged: its backend is {sandbox['backend']}", colour="yellow")
    else:
        _line("sandboxed", f"yes, in {sandbox['key']}", colour="green")
    for key in _HEADLINE:
        _setting(key, settings[key])

    tools = sandbox["tools"]
    _heading("Tools (deny wins)")
    for name, empty in (("allow", "(all)"), ("deny", "(none)")):
        whose = tools["sources"][name]
        _line(f"  {name}", ", ".join(tools[name]) or empty, f"{whose['source']}: {whose['key']}")
    if tools["outerDeny"]:
        _line("  also denied", ", ".join(tools["outerDeny"]), "tools.deny")

    _heading("Elevated gates (reported only: sandctl never runs an agent's command on the host)")
    for name in ("enabled", "channel", "allowedByConfig", "alwaysAllowedByConfig"):
        _line(f"  {name}", value_text(elevated.get(name)))
    for level, senders in elevated["allowFrom"].items():
        _line(f"  allowFrom ({level})", value_text(senders))
    for failure in elevated["failures"]:
        _line("  closed gate", failure["key"], colour="yellow")

    _heading("Settings")
    for key, setting in settings.items():
        idle = (
            key.startswith("browser.")
            and not settings["browser.enabled"]["value"]
            and key != "browser.enabled"
        )
        if key not in _HEADLINE and not idle and setting["value"] not in (None, [], {}):
            _setting(f"  {key}", setting)

    _heading("Keys to change")
    for key in found["fixIt"]:
        out("  ", styled(key))


def _show_tool(tool: dict[str, Any]) -> None:
    kinds = {
        "file": "defined in the policy",
        "built-in": "built in",
        "python": "not in the policy, so taken for a Python tool",
    }
    _line("tool", f"{tool['name']} ({kinds[tool['kind']]})")
    _line("allowed", "yes" if tool["allowed"] else "no", colour="green" if tool["allowed"] else "red")
    _setting("because", tool | {"value": tool["reason"]})
    _line("to deny it" if tool["allowed"] else "to allow it", tool["fix"])


def _heading(title: str) -> None:
    out()
    out(styled(title, "cyan"))


def _setting(label: str, setting: dict[str, Any]) -> None:
    source = Source(*(setting.get(name) for name in ("file", "line", "key", "variable")))
    _line(label, value_text(setting["value"]).replace("\n", "\\n"), str(source))


def _line(label: str, value: str, source: str = "", colour: str | None = None) -> None:
    out(
        styled(f"{label}  ", width=_LABEL),
        styled(f"{value}  ", colour, width=_VALUE),
        styled(source, dim=bool(source)),
    )
