"""The host tools and MCP servers that a policy defines, and the files that their commands run."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sandctl_policy.errors import Fault
from sandctl_policy.paths import absolute, within
from sandctl_policy.schema.tool_keys import HOST_TOOLS, MCP_SERVERS
from sandctl_policy.settings import Settings, section_settings
from sandctl_policy.tree import Node, Source, Unresolved

SEPARATOR = "__"
LARGEST_SCRIPT = 1024 * 1024
_SCRIPT_ENDINGS = ".sh .bash .zsh .py .pyz .js .mjs .cjs .ts .mts .rb .pl .php .lua .awk .jar .env .mk"
_SYSTEM = ("/usr", "/bin", "/sbin")


@dataclass(frozen=True)
class Program:
    """`folder` is where relative arguments start; `placed` says that the policy named it."""

    argv: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    folder: str
    placed: bool

    def path_of(self, index: int) -> str | None:
        """What an argument would name, were it a path. A program with no slash is looked up in PATH instead."""
        word = self.argv[index]
        if (
            not word
            or word.startswith("-")
            or isinstance(word, Unresolved)
            or (index == 0 and "/" not in word)
        ):
            return None
        return absolute(word, self.folder)

    def scripts(self) -> Iterator[str]:
        """Files that may be code. One that is missing counts too, since it could be planted."""
        for index, word in enumerate(self.argv):
            path = self.path_of(index)
            if path is None or any(within(path, folder) for folder in _SYSTEM) or len(word) > 255:
                continue
            ending, exists = os.path.splitext(path)[1].lower(), os.path.isfile(path)
            named_so = ending in _SCRIPT_ENDINGS.split() and (exists or " " not in word)
            if index == 0 or named_so or (exists and (not ending or os.access(path, os.X_OK))):
                yield path


@dataclass(frozen=True)
class Definition:
    """A host tool, or a server. A server that is reached by its `url` has no program."""

    section: str
    name: str
    source: Source
    settings: Settings = field(repr=False)
    program: Program | None

    @property
    def text(self) -> str:
        """All of it, secrets included: for telling whether it has changed."""
        named = self.settings.source("cwd").key
        return json.dumps(
            {key: self.settings[key] for key in self.settings.nodes if named or key != "cwd"}, sort_keys=True
        )

    @property
    def input_schema(self) -> dict[str, Any]:
        return {"type": "object", **self.settings["inputSchema"]}


def definitions(root: Node, section: str) -> dict[str, Definition]:
    schema = (HOST_TOOLS if section == "hostTools" else MCP_SERVERS)["additionalProperties"]
    found = {}
    for name, node in (root.get(section) or Node({})).value.items():
        settings = section_settings(schema, node)
        argv = settings["command"]
        if section == "mcpServers":
            argv = argv and [argv, *settings["args"]]
        placed = settings.source("cwd").key is not None
        program = Program(tuple(argv), settings["env"], settings["cwd"], placed) if argv else None
        if node.at("disabled") is not True:
            found[name] = Definition(section, name, node.source, settings, program)
    return found


def program_faults(tools: Mapping[str, Definition], servers: Mapping[str, Definition]) -> Iterator[Fault]:
    seen: dict[str, str] = {}
    for tool in tools.values():
        if tool.program is None or not tool.program.argv[0]:
            yield Fault(tool.source, "its command is empty; give a list, such as [./status.sh, --short]")
        if (first := seen.setdefault(tool.name.lower(), tool.name)) != tool.name:
            yield Fault(
                tool.source, f"differs from {first} only in case, which tool policy ignores; rename one"
            )
        if SEPARATOR in tool.name and (server := tool.name.partition(SEPARATOR)[0]) in servers:
            yield Fault(tool.source, f"names that start so belong to the server {server}; rename it")
    for definition in servers.values():
        settings = definition.settings
        if (definition.program is None) == (settings["url"] is None):
            yield Fault(definition.source, "give either command, for stdio, or url, for streamable HTTP")
        if SEPARATOR in definition.name or definition.name.endswith("_"):
            yield Fault(
                definition.source, f"{SEPARATOR} separates a server's name from its tools'; rename it"
            )
        for key in ("args", "env", "cwd") if settings["url"] else ("headers",):
            if settings.source(key).key and settings[key]:
                yield Fault(
                    settings.source(key),
                    f"has no meaning beside {'url' if settings['url'] else 'command'}; remove it",
                )
