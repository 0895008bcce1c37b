"""The host tools and MCP servers that a policy defines, and the files that their commands run."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from sandctl_policy.errors import Fault
from sandctl_policy.paths import absolute
from sandctl_policy.schema.tool_keys import HOST_TOOLS, MCP_SERVERS
from sandctl_policy.sections import ProgramSettings
from sandctl_policy.settings import section_nodes
from sandctl_policy.tree import Node, Source, Unresolved

SEPARATOR = "__"
OPT_OUT: Final = "dangerouslyUseSandboxFiles"
LARGEST_SCRIPT = 1024 * 1024
_SCRIPT_ENDINGS = (
    ".sh",
    ".bash",
    ".py",
    ".js",
    ".mjs",
    ".cjs",
    ".ts",
    ".rb",
    ".pl",
    ".php",
    ".lua",
    ".awk",
    ".jar",
)
_PATH_STARTS = ("/", "./", "../", "~/")


@dataclass(frozen=True)
class Program:
    """`folder` is where relative arguments start; `placed` says that the policy named it."""

    argv: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    folder: str
    placed: bool
    uses_sandbox_files: bool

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

    def is_script(self, index: int) -> bool:
        """Whether the argument is a script.

        Only the policy's text decides, since a sandbox may control what is on disk.
        """
        word = self.argv[index]
        return index == 0 or (
            word.lower().endswith(_SCRIPT_ENDINGS) and (" " not in word or word.startswith(_PATH_STARTS))
        )

    def files(self) -> Iterator[tuple[int, str]]:
        """The arguments that name a file which could be code, with their paths."""
        for index, word in enumerate(self.argv):
            may_be_code = self.is_script(index) or (
                word.startswith(_PATH_STARTS) and not self.uses_sandbox_files
            )
            if may_be_code and (path := self.path_of(index)):
                yield index, path


@dataclass(frozen=True)
class Definition:
    """A host tool, or a server. A server that is reached by its `url` has no program."""

    section: str
    name: str
    source: Source
    settings: ProgramSettings = field(repr=False)
    program: Program | None

    @property
    def text(self) -> str:
        """The whole definition, secrets included. It serves to tell whether the definition has changed."""
        named = self.settings.source("cwd").key
        return json.dumps(
            {key: self.settings.plain(key) for key in self.settings.nodes if named or key != "cwd"},
            sort_keys=True,
        )

    @property
    def secrets(self) -> set[str]:
        """Its credentials, also as a program would print them: without `Bearer ` or `--key=`."""
        plain = {key: self.settings.plain(key) for key in self.settings.nodes}
        values = {*plain["env"].values(), *plain.get("headers", {}).values(), plain.get("url") or ""}
        flags = (
            word
            for word in (self.program.argv if self.program else ())
            if re.match(r"(?i)-.*(key|token|secret|pass).*=", word)
        )
        return (
            values
            | {value.rpartition(" ")[2] for value in values}
            | {flag.partition("=")[2] for flag in flags}
        )

    @property
    def input_schema(self) -> dict[str, Any]:
        return {"type": "object", **self.settings["inputSchema"]}


def definitions(root: Node, section: str) -> dict[str, Definition]:
    schema = (HOST_TOOLS if section == "hostTools" else MCP_SERVERS)["additionalProperties"]
    found = {}
    for name, node in (root.get(section) or Node({})).value.items():
        settings = ProgramSettings(section_nodes(schema, node))
        argv = settings.plain("command")
        if section == "mcpServers":
            argv = argv and [argv, *settings["args"]]
        placed = settings.source("cwd").key is not None
        program = (
            Program(tuple(argv), settings["env"], settings["cwd"], placed, settings[OPT_OUT])
            if argv
            else None
        )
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
            yield Fault(tool.source, f"names with this prefix belong to the server {server}; rename it")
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
