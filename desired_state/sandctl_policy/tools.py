"""Which tools a sandboxed agent may call."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from sandctl_policy.tool_names import MOLTBOT, OPENCLAW, Dialect
from sandctl_policy.tree import Node, Source

Rules = dict[str, Source]
"""Patterns in order, each with the line that gave it."""


@dataclass(frozen=True)
class Choice:
    """The list that applies, and whose it is: `agent`, `global` or `default`."""

    rules: Rules
    level: str
    source: Source


@dataclass(frozen=True)
class ToolPolicy:
    allow: Choice
    deny: Choice
    outer_deny: Rules
    also_allow: Choice
    dialect: Dialect

    def denial(self, tool: str) -> tuple[str, Source] | None:
        name = tool_name(tool, self.dialect)
        return first_match(self.deny.rules, name) or first_match(self.outer_deny, name)


def is_built_in(tool: str, dialect: Dialect) -> bool:
    return tool_name(tool, dialect) in " ".join([*dialect.groups.values(), dialect.deny]).split()


def tool_name(text: str, dialect: Dialect = MOLTBOT) -> str:
    name = text.strip().lower()
    return dialect.aliases.get(name, name)


def first_match(rules: Rules, tool: str) -> tuple[str, Source] | None:
    name = tool_name(tool)
    for pattern, source in rules.items():
        # Only `*` is special in a pattern.
        if pattern == name or ("*" in pattern and fnmatchcase(name, re.sub(r"([?\[])", r"[\1]", pattern))):
            return pattern, source
    return None


def _expand(entries: Iterable[Node], dialect: Dialect) -> Rules:
    rules: Rules = {}
    for entry in entries:
        name = tool_name(entry.value, dialect)
        for pattern in dialect.groups[name].split() if name in dialect.groups else filter(None, [name]):
            rules.setdefault(pattern, entry.source)
    return rules


def rules_of(names: Iterable[str]) -> Rules:
    return _expand(map(Node, names), MOLTBOT)


def tool_policy(shared: Node, own: Node, dialect: Dialect) -> ToolPolicy:
    """From the top-level `tools` section and an agent's."""

    def choose(name: str, default: str = "") -> Choice:
        for level, tools in (("agent", own), ("global", shared)):
            if found := tools.get("sandbox", "tools", name):
                return Choice(_expand(found.value, dialect), level, found.source)
        return Choice(dict.fromkeys(default.split(), Source()), "default", Source())

    allow, deny, also = choose("allow", dialect.allow), choose("deny", dialect.deny), choose("alsoAllow")
    if deny.level == "default":
        written = also.rules | ({} if allow.level == "default" else allow.rules)
        for name in list(deny.rules):
            if first_match(written, name) if dialect is OPENCLAW else name in also.rules:
                del deny.rules[name]
    # In OpenClaw, denying `image` also denies `view_image`.
    if (
        dialect is OPENCLAW
        and (denial := first_match(deny.rules, "image"))
        and not first_match(deny.rules, dialect.image_tool)
    ):
        deny.rules[dialect.image_tool] = denial[1]
    if allow.rules:
        allow.rules.update(
            {name: source for name, source in also.rules.items() if not allow.rules.get(name, Source()).key}
        )
        if dialect.image_tool not in deny.rules:
            allow.rules.setdefault(dialect.image_tool, Source())
    outer = (entry for tools in (shared, own) if (found := tools.get("deny")) for entry in found.value)
    return ToolPolicy(allow, deny, _expand(outer, dialect), also, dialect)
