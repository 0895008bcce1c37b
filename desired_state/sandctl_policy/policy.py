"""A valid policy: its agents, and its settings for the controller."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

from sandctl_policy.credentials import Credential, credentials_in
from sandctl_policy.errors import Fault
from sandctl_policy.openclaw.dialect import BACKEND, usual_workspace
from sandctl_policy.programs import Definition, Program, definitions
from sandctl_policy.schema.keys import CONTROLLER
from sandctl_policy.sections import ControllerSettings, Settings
from sandctl_policy.settings import sandbox_settings, section_nodes
from sandctl_policy.tool_names import MOLTBOT, OPENCLAW, Dialect
from sandctl_policy.tools import ToolPolicy, tool_policy
from sandctl_policy.tree import Node, Source

EMPTY = Node({})
_MANAGED_BACKENDS = ("docker", "podman")
_SHORTEST_SECRET = 4


@dataclass(frozen=True)
class Agent:
    id: str
    node: Node
    workspace: Node
    settings: Settings
    tools: ToolPolicy
    served: bool
    """Whether OpenClaw runs this file with the plugin. If so, sandctl leaves agents on OpenClaw's own backends alone."""

    @property
    def managed(self) -> bool:
        return self.settings["backend"] in ((BACKEND,) if self.served else _MANAGED_BACKENDS)

    @property
    def sandboxed(self) -> bool:
        """Whether sandctl gives any of its sessions a sandbox."""
        return self.managed and self.settings["mode"] != "off"


class _Agents(Mapping[str, Agent]):
    """Each is resolved when it is first asked for, since most processes need only one."""

    def __init__(self, nodes: dict[str, Node], resolve: Callable[[str, Node], Agent]) -> None:
        self._nodes, self._resolve = nodes, resolve
        self._resolved: dict[str, Agent] = {}

    def __getitem__(self, name: str) -> Agent:
        if name not in self._resolved:
            self._resolved.setdefault(name, self._resolve(name, self._nodes[name]))
        return self._resolved[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


@dataclass(frozen=True, eq=False)
class Policy:
    """`root` is canonical, and complete where a default depends on the machine: whoever
    restores it gets the same sandboxes, whatever their variables and working folder.
    """

    path: str | None
    root: Node
    files: dict[str, bytes | None] = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    warnings: tuple[Fault, ...] = ()
    unused: tuple[Source, ...] = ()

    @cached_property
    def controller(self) -> ControllerSettings:
        return ControllerSettings(section_nodes(CONTROLLER, self.root.get("controller") or EMPTY))

    @property
    def engine_choice(self) -> dict[str, str | None]:
        """The controller's keys that say which engine to use. They can't change under a running process."""
        cluster = ("kubernetes.context", "kubernetes.namespace") if self.on_cluster else ()
        return {key: self.controller.plain(key) for key in ("backend", *cluster)}

    @property
    def on_cluster(self) -> bool:
        return self.controller["backend"] == "kubernetes"

    @cached_property
    def agents(self) -> Mapping[str, Agent]:
        return _Agents((self.root.get("agents", "entries") or EMPTY).value, self._agent)

    @cached_property
    def agents_roots(self) -> set[str]:
        """Where each agent's private storage goes."""
        own = (sandbox.at("workspaceRoot") for sandbox in self._own_sandboxes if not self.served)
        return {root or self.defaults["workspaceRoot"] for root in own} or {self.storage_root(self.defaults)}

    @property
    def served(self) -> bool:
        return self.root.get("openclaw") is not None

    def storage_root(self, settings: Settings) -> str:
        """In a served file `workspaceRoot` is OpenClaw's, and a shared scope mounts the whole of that."""
        return f"{self.controller['stateDir']}/sandboxes" if self.served else settings["workspaceRoot"]

    @property
    def _own_sandboxes(self) -> list[Node]:
        entries = self.root.get("agents", "entries") or EMPTY
        return [node.get("sandbox") or EMPTY for node in entries.value.values()]

    @cached_property
    def host_tools(self) -> dict[str, Definition]:
        return definitions(self.root, "hostTools")

    @cached_property
    def servers(self) -> dict[str, Definition]:
        return definitions(self.root, "mcpServers")

    @cached_property
    def credentials(self) -> dict[str, Credential]:
        return credentials_in(self.root)

    @property
    def programs(self) -> list[Program]:
        defined = (*self.host_tools.values(), *self.servers.values())
        programs = [*(one.program for one in defined), *(one.program for one in self.credentials.values())]
        return list(filter(None, programs))

    @cached_property
    def default_agent(self) -> Agent:
        return self.agents[default_agent_id(self.root.get("agents", "entries") or EMPTY)]

    @cached_property
    def defaults(self) -> Settings:
        return sandbox_settings(self.root.get("agents", "defaults", "sandbox") or EMPTY, EMPTY)

    @cached_property
    def _default_tools(self) -> ToolPolicy:
        return tool_policy(self.root.get("tools") or EMPTY, EMPTY, self.dialect)

    @property
    def dialect(self) -> Dialect:
        return OPENCLAW if self.served else MOLTBOT

    def agent_or_defaults(self, name: str) -> Agent:
        """For `explain`, where an agent that is not listed gets the defaults."""
        folder = os.path.dirname(self.path) if self.path else os.getcwd()
        workspace = Node(os.path.join(folder, f"workspace-{name}"))
        stranger = Node(
            {"workspace": usual_workspace(self.root, name, is_default=False) if self.served else workspace}
        )
        return self.agents.get(name) or self._agent(name, stranger)

    def _agent(self, name: str, node: Node) -> Agent:
        defaults = self.root.get("agents", "defaults", "sandbox") or EMPTY
        sandbox, own_tools = node.get("sandbox"), node.get("tools")
        settings = sandbox_settings(defaults, sandbox) if sandbox and sandbox.value else self.defaults
        tools = (
            tool_policy(self.root.get("tools") or EMPTY, own_tools, self.dialect)
            if own_tools
            else self._default_tools
        )
        return Agent(name, node, node.value["workspace"], settings, tools, self.served)

    @cached_property
    def fingerprint(self) -> str:
        """Differs whenever a file or a resolved value does."""
        return hashlib.sha256(json.dumps(self.dump(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def _secrets(self) -> list[str]:
        marked = {self.variables[name] for name in self._hidden_variables() & self.variables.keys()}
        for sandbox in (self.root.get("agents", "defaults", "sandbox") or EMPTY, *self._own_sandboxes):
            marked |= set(sandbox.at("docker", "env", default={}).values())
        for definition in (*self.host_tools.values(), *self.servers.values()):
            marked |= definition.secrets
        for credential in self.credentials.values():
            marked.add(self.variables.get(credential.settings["from.env"] or "", "").strip())
        password = urlsplit(self.controller["upstreamProxy"] or "").password or ""
        marked |= {password, unquote(password)}
        return sorted((value for value in marked if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)

    def _hidden_variables(self) -> set[str]:
        """The variables whose values are redacted. One that only names a path or an image shows in plans anyway."""
        hidden = (
            "env",
            "setupCommand",
            "initCommand",
            "healthCheck",
            "args",
            "command",
            "hostTools",
            "mcpServers",
        )
        return {
            variable
            for path, leaf in self.root.leaves()
            if any(name in path for name in hidden)
            for node in (leaf, *(leaf.value if isinstance(leaf.value, list) else ()))
            for variable in re.findall(r"\$\{(\w+)\}", node.source.template or "")
        }

    def redact(self, text: str) -> str:
        """For text from a sandbox or an engine, which may repeat a secret that it was given."""
        for value in self._secrets:
            text = text.replace(value, "***")
        return text

    def dump(self) -> dict[str, Any]:
        files = {
            path: None if data is None else base64.b64encode(data).decode()
            for path, data in self.files.items()
        }
        return {"path": self.path, "root": self.root.dump(), "files": files, "variables": self.variables}

    @classmethod
    def restore(cls, dumped: dict[str, Any]) -> Policy:
        files = {
            path: None if data is None else base64.b64decode(data) for path, data in dumped["files"].items()
        }
        return cls(dumped["path"], Node.restore(dumped["root"]), files, dumped["variables"])


def is_set_anywhere(root: Node, *key: str) -> bool:
    """Whether the defaults or any agent write this key of `sandbox`."""
    owners = (
        root.get("agents", "defaults") or EMPTY,
        *(root.get("agents", "entries") or EMPTY).value.values(),
    )
    return any(owner.get("sandbox", *key) for owner in owners)


def default_agent_id(entries: Node) -> str:
    names: list[str] = list(entries.value)
    return next((name for name in names if entries.at(name, "default")), names[0])
