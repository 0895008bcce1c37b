"""Prints docs/reference.md from the policy's schema. A test fails where that page is out of date."""

import json
from collections.abc import Iterator

from sandctl_policy.schema.keys import POLICY, SANDBOX, TOOLS
from sandctl_policy.schema.parts import Schema, kinds

HEAD = """# Policy reference

This page lists every key. [The policy file](policy.md) says how to write values and which one wins, and [Concepts](concepts.md)
explains the terms. `scripts/reference.py` generates this page from the policy's schema.
"""
SHARED = {"Sandbox keys": SANDBOX, "Tool keys": TOOLS}
FORMS = {
    **dict.fromkeys(("memory", "swap"), "size"),
    **dict.fromkeys(("duration", "interval", "patience"), "duration"),
    "path": "path",
    "script": "text or list",
}
KINDS = {"string": "text", "boolean": "true, false", "array": "list", "object": "mapping"}


def type_of(schema: Schema) -> str:
    if "enum" in schema:
        return ", ".join(f"`{word}`" for word in schema["enum"])
    return FORMS.get(schema.get("format", "")) or " or ".join(KINDS.get(kind, kind) for kind in kinds(schema))


def rows(key: str, schema: Schema) -> Iterator[str]:
    shared = next((title for title, known in SHARED.items() if known is schema), None)
    inner = schema.get("items") or schema.get("additionalProperties") or {}
    if shared:
        yield f"| `{key}` | [{shared.lower()}](#{shared.lower().replace(' ', '-')}) | | {schema['description']} |"
    elif "properties" in schema and kinds(schema) == ["object"]:
        yield from children(f"{key}.", schema)
    else:
        default = schema.get("default")
        shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        yield f"| `{key}` | {type_of(schema)} | {shown} | {schema['description'].replace('|', '&#124;')} |"
        if kinds(inner) == ["object"]:
            yield from children(f"{key}[]." if "items" in schema else f"{key}.<name>.", inner)


def children(prefix: str, schema: Schema) -> Iterator[str]:
    for name, child in schema.get("properties", {}).items():
        yield from rows(prefix + name, child)


def page() -> str:
    tables = {
        "Sandbox keys": (
            "These go under `agents.defaults.sandbox`, or under one agent's `sandbox`.",
            SANDBOX,
        ),
        "Tool keys": ("These go under the top-level `tools`, or under one agent's `tools`.", TOOLS),
        "The whole file": (
            "These start at the top of the file. Other sections belong to Moltbot or OpenClaw, and are ignored.",
            POLICY,
        ),
    }
    return HEAD + "".join(
        f"\n## {title}\n\n{lead}\n\n| Key | Takes | Default | Means |\n|---|---|---|---|\n"
        + "".join(f"{row}\n" for row in children("", schema))
        for title, (lead, schema) in tables.items()
    )


if __name__ == "__main__":
    print(page(), end="")
