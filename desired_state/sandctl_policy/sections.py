"""Resolved settings, with the type of each key. A test holds these types to the schema."""

from dataclasses import dataclass
from typing import Any, Literal, overload

from sandctl_policy.tree import Node, Source

Access = Literal["none", "ro", "rw"]


@dataclass(frozen=True)
class Section:
    """Values by dotted key, such as `docker.memory`, in canonical form: bytes, seconds, absolute paths.

    Only in `diff`, a value of any type may instead be `Unresolved`.
    """

    nodes: dict[str, Node]

    def plain(self, key: str) -> Any:
        """For code that treats many keys alike."""
        return self.nodes[key].plain()

    def source(self, key: str) -> Source:
        return self.nodes[key].source


class Settings(Section):
    """A sandbox's settings. The key `workspace` exists only in those of a `Target`."""

    @overload
    def __getitem__(self, key: Literal["mode"]) -> Literal["off", "non-main", "all"]: ...
    @overload
    def __getitem__(self, key: Literal["scope"]) -> Literal["session", "agent", "shared"]: ...
    @overload
    def __getitem__(self, key: Literal["workspaceAccess"]) -> Access: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "workspace",
            "workspaceRoot",
            "backend",
            "docker.image",
            "docker.containerPrefix",
            "docker.workdir",
            "docker.build.dockerfile",
            "docker.network",
            "browser.image",
            "browser.containerPrefix",
        ],
    ) -> str: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "docker.platform",
            "docker.user",
            "docker.setupCommand",
            "docker.initCommand",
            "docker.seccompProfile",
            "docker.apparmorProfile",
            "docker.runtime",
            "docker.gpus",
            "docker.build.context",
            "healthCheck.command",
            "seed",
            "browser.network",
        ],
    ) -> str | None: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "alwaysOn",
            "docker.readOnlyRoot",
            "docker.dangerouslyAllowHostAccess",
            "browser.enabled",
            "browser.headless",
            "browser.enableNoVnc",
            "browser.autoStart",
        ],
    ) -> bool: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "pool",
            "healthCheck.failures",
            "docker.pidsLimit",
            "docker.memory",
            "snapshots.maxSize",
            "browser.autoStartTimeoutMs",
            "browser.cdpPort",
            "browser.vncPort",
            "browser.noVncPort",
        ],
    ) -> int: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "docker.dangerouslyAllowReservedContainerTargets",
            "docker.dangerouslyAllowExternalBindSources",
            "docker.dangerouslyAllowContainerNamespaceJoin",
        ],
    ) -> bool | None: ...
    @overload
    def __getitem__(self, key: Literal["docker.memorySwap", "disk", "snapshots.keep"]) -> int | None: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "idleTimeout",
            "healthCheck.timeout",
            "docker.cpus",
            "prune.idleHours",
            "prune.maxAgeDays",
            "prune.workspaceDays",
        ],
    ) -> float: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "sessions",
            "docker.tmpfs",
            "docker.capDrop",
            "docker.dns",
            "docker.extraHosts",
            "docker.binds",
            "egress.allow",
            "credentials",
            "snapshots.exclude",
            "allowUsers",
            "packages.apt",
            "packages.pip",
            "packages.npm",
            "browser.binds",
        ],
    ) -> list[str]: ...
    @overload
    def __getitem__(
        self, key: Literal["docker.env", "docker.ulimits", "docker.build.args"]
    ) -> dict[str, str]: ...
    @overload
    def __getitem__(
        self, key: Literal["healthCheck.interval", "snapshots.every"]
    ) -> float | Literal["never"]: ...
    def __getitem__(self, key: str) -> Any:
        return self.plain(key)


class ControllerSettings(Section):
    """The `controller` section."""

    @overload
    def __getitem__(self, key: Literal["name", "stateDir", "ipcDir"]) -> str: ...
    @overload
    def __getitem__(self, key: Literal["backend"]) -> Literal["docker", "kubernetes"]: ...
    @overload
    def __getitem__(self, key: Literal["sockets"]) -> Literal["auto", "mount", "tunnel"]: ...
    @overload
    def __getitem__(self, key: Literal["storage"]) -> Literal["auto", "bind", "volume"]: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "metrics",
            "api.listen",
            "api.tls.cert",
            "api.tls.key",
            "upstreamProxy",
            "kubernetes.context",
            "kubernetes.namespace",
            "kubernetes.storageClass",
        ],
    ) -> str | None: ...
    @overload
    def __getitem__(
        self, key: Literal["api.behindProxy", "audit.commands", "kubernetes.allowUnenforcedNetworkPolicy"]
    ) -> bool: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "maxContainers",
            "rollout.maxParallel",
            "rollout.canary",
            "rollout.maxFailures",
            "rollout.historyLimit",
            "kubernetes.storage",
        ],
    ) -> int: ...
    @overload
    def __getitem__(
        self,
        key: Literal[
            "resync",
            "rollout.revokeTimeout",
            "rollout.removalGrace",
            "rollout.startTimeout",
            "rollout.canaryTime",
            "rollout.buildTimeout",
            "rollout.setupTimeout",
            "kubernetes.reserve",
        ],
    ) -> float: ...
    @overload
    def __getitem__(self, key: Literal["rollout.drainTimeout"]) -> float | Literal["never"]: ...
    @overload
    def __getitem__(self, key: Literal["api.keys"]) -> dict[str, dict[str, Any]]: ...
    @overload
    def __getitem__(self, key: Literal["kubernetes.nodeSelector"]) -> dict[str, str]: ...
    @overload
    def __getitem__(self, key: Literal["kubernetes.tolerations"]) -> list[dict[str, Any]]: ...
    @overload
    def __getitem__(self, key: Literal["kubernetes.imagePullSecrets"]) -> list[dict[str, Any] | str]: ...
    def __getitem__(self, key: str) -> Any:
        return self.plain(key)


class ProgramSettings(Section):
    """A host tool's or an MCP server's settings; each has only its own keys. For `command`, use its `Program`."""

    @overload
    def __getitem__(self, key: Literal["cwd"]) -> str: ...
    @overload
    def __getitem__(self, key: Literal["description", "url"]) -> str | None: ...
    @overload
    def __getitem__(self, key: Literal["dangerouslyUseSandboxFiles", "disabled"]) -> bool: ...
    @overload
    def __getitem__(self, key: Literal["timeout"]) -> float: ...
    @overload
    def __getitem__(self, key: Literal["args"]) -> list[str]: ...
    @overload
    def __getitem__(self, key: Literal["env", "headers"]) -> dict[str, str]: ...
    @overload
    def __getitem__(self, key: Literal["inputSchema"]) -> dict[str, Any]: ...
    def __getitem__(self, key: str) -> Any:
        return self.plain(key)


class CredentialSettings(Section):
    @overload
    def __getitem__(self, key: Literal["variable", "from.env", "from.file", "from.cwd"]) -> str | None: ...
    @overload
    def __getitem__(self, key: Literal["from.dangerouslyUseSandboxFiles"]) -> bool: ...
    @overload
    def __getitem__(self, key: Literal["from.refresh", "from.timeout"]) -> float: ...
    @overload
    def __getitem__(self, key: Literal["from.command", "hosts", "requests"]) -> list[str]: ...
    def __getitem__(self, key: str) -> Any:
        return self.plain(key)
