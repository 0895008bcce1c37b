"""What one sandbox's container should be, in no engine's terms, and its hash."""

from __future__ import annotations

import hashlib
import hmac
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Final

from sandctl_policy.environment import container_env
from sandctl_policy.paths import SANDBOX_HOME
from sandctl_policy.placement import Placement
from sandctl_policy.recipe import Recipe
from sandctl_policy.sections import Settings

ROOT_USERS = ("root", "0")
HOME = SANDBOX_HOME
SOCKETS = "/run/sandctl"
AGENT_WORKSPACE = "/agent"
BROWSER_PROGRAM = ("python3", "-I", "-S", f"{SOCKETS}/browser.py")
PROXY_PORT = 13128
BROWSER_PORTS: Final = ("browser.cdpPort", "browser.vncPort", "browser.noVncPort")
UNFENCED = "controller.kubernetes.allowUnenforcedNetworkPolicy"
HASH_VERSION = "v1"
STAND_IN_USER = "1000:1000"
# Anyone could publish under such a name, so it is never pulled.
OWN_IMAGE = re.compile(r"(?:(?:index\.)?docker\.io/)?(?:library/)?sandctl-([\w.-]+)(:[\w.-]+)?(@.*)?")
# As a container's first process, nothing inside can kill it. It reaps orphans while it waits for a child
# that has stopped itself, so it needs no other program, and `command eval` outlasts a fork that fails.
_IDLE = """exec >/dev/null 2>&1; trap '' INT; printf sandctl-main >/proc/self/comm
while :; do command eval '"$0" -c "kill -STOP \\$\\$"'; jobs; done"""
_LIMITS = {"docker.memory": ("memory", "swap"), "docker.cpus": ("cpus",), "docker.pidsLimit": ("pids",)}

Fields = dict[str, Any]
"""Settings by policy key, as JSON values that are safe to show."""


@dataclass(frozen=True)
class Limits:
    """These can change on a live container, so they stay out of the hash. 0 is no limit."""

    memory: int
    swap: int
    cpus: float
    pids: int

    def without(self, keys: Iterable[str]) -> Limits:
        return replace(self, **{name: 0 for key in keys for name in _LIMITS[key]})

    def fields(self) -> Fields:
        swap = None if self.swap == self.memory else self.swap
        return {
            "docker.memory": self.memory,
            "docker.memorySwap": swap,
            "docker.cpus": round(self.cpus, 3) if isinstance(self.cpus, float) else self.cpus,
            "docker.pidsLimit": self.pids,
        }


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    writable: bool
    relabel: str = ""
    """For SELinux: `z` labels the source for all containers, and `Z` for this one alone."""

    @classmethod
    def parse(cls, bind: str) -> Mount:
        """From the canonical `source:target:mode[,relabel]`, whose paths may hold colons."""
        paths, _, options = bind.rpartition(":")
        cut = paths.rfind(":/") if ":/" in paths else paths.rfind(":")
        source, target = paths[: max(cut, 0)], paths[cut + 1 :]
        mode, _, relabel = options.partition(",")
        return cls(source, target, mode != "ro", relabel)

    @property
    def in_volume(self) -> bool:
        """A relative source names a folder in the sandbox's volume. An absolute one is a path on the host."""
        return not self.source.startswith("/")


@dataclass(frozen=True)
class HealthCheck:
    """With no `interval`, a running container is not checked again."""

    command: str = field(repr=False)
    timeout: float
    interval: float | None
    failures: int

    @classmethod
    def of(cls, settings: Settings) -> HealthCheck | None:
        command, interval = settings["healthCheck.command"], settings["healthCheck.interval"]
        every = None if interval == "never" else interval or None
        return (
            cls(command, settings["healthCheck.timeout"], every, settings["healthCheck.failures"])
            if command
            else None
        )

    def identity(self, salt: str) -> str:
        """A result holds for as long as this is the same."""
        return digest(salt, f"{self.timeout} {self.command}")


@dataclass(frozen=True)
class Loan:
    """The workdir of one of OpenClaw's scopes.

    `path` is the folder that stands in for private storage, and `guarded` names its read-only folders. The hash
    holds `root` instead of `path`, since a spare has no path yet and must match the scope that takes it.
    """

    path: str | None
    root: str
    writable: bool
    guarded: tuple[str, ...]

    def fields(self, workdir: str) -> Fields:
        read_only = [f"{workdir}/{name}" for name in self.guarded] if self.writable else [workdir]
        return {"workspaceRoot": self.root, "readOnly": read_only}


@dataclass(frozen=True)
class BrowserSpec:
    headless: bool
    no_vnc: bool
    cdp_port: int
    vnc_port: int
    no_vnc_port: int

    @classmethod
    def of(cls, settings: Settings) -> BrowserSpec:
        headless, ports = settings["browser.headless"], (settings[key] for key in BROWSER_PORTS)
        return cls(headless, settings["browser.enableNoVnc"] and not headless, *ports)

    def fields(self) -> Fields:
        ports = zip(BROWSER_PORTS, (self.cdp_port, self.vnc_port, self.no_vnc_port), strict=True)
        return {"browser.headless": self.headless, "browser.enableNoVnc": self.no_vnc, **dict(ports)}


@dataclass(frozen=True)
class ContainerSpec:
    image: str
    prefix: str
    workdir: str
    workspace_access: str
    workspace: str | None
    user: str | None
    read_only_root: bool
    tmpfs: tuple[str, ...]
    network: str
    cap_drop: tuple[str, ...]
    env: dict[str, str] = field(repr=False)
    setup: str | None = field(repr=False)
    init: str | None = field(repr=False)
    ulimits: dict[str, str]
    seccomp: str | None
    seccomp_content: str | None = field(repr=False)
    apparmor: str | None
    runtime: str | None
    dns: tuple[str, ...]
    extra_hosts: tuple[str, ...]
    binds: tuple[str, ...]
    limits: Limits
    platform: str | None = None
    browser: BrowserSpec | None = None
    tunnelled: bool = False
    """Whether its sockets are reached over the channel instead of through a mount."""
    unfenced: bool = False
    """Whether it may run where `network: none` is not enforced. Taking that back is a revocation."""
    placement: Placement = field(default_factory=Placement)
    loan: Loan | None = None
    gpus: str | None = None
    recipe: Recipe | None = None
    check: HealthCheck | None = None
    disk: int = 0
    seed: str | None = None
    allow_users: tuple[str, ...] = ()
    """This is in the hash, since only a new container is rid of what such a user has started or changed."""

    @property
    def allows_root(self) -> bool:
        return any(fnmatchcase(name, listed) for name in ROOT_USERS for listed in self.allow_users)

    @classmethod
    def of(
        cls, settings: Settings, access: str, workspace: str, seccomp_content: str | None
    ) -> ContainerSpec:
        def unordered(key: str) -> tuple[str, ...]:
            return tuple(sorted(set(settings.plain(key))))

        memory, dropped = settings["docker.memory"], unordered("docker.capDrop")
        swap = memory and (settings["docker.memorySwap"] or memory)
        return cls(
            image=settings["docker.image"],
            prefix=settings["docker.containerPrefix"],
            workdir=settings["docker.workdir"],
            workspace_access=access,
            workspace=None if access == "none" else workspace,
            user=settings["docker.user"],
            read_only_root=settings["docker.readOnlyRoot"],
            tmpfs=unordered("docker.tmpfs"),
            network=settings["docker.network"],
            cap_drop=("ALL",) if "ALL" in dropped else dropped,
            env=container_env(settings["docker.env"]),
            setup=settings["docker.setupCommand"] or None,
            init=settings["docker.initCommand"] or None,
            ulimits=settings["docker.ulimits"],
            seccomp=settings["docker.seccompProfile"],
            seccomp_content=seccomp_content,
            apparmor=settings["docker.apparmorProfile"],
            runtime=settings["docker.runtime"],
            dns=tuple(dict.fromkeys(settings["docker.dns"])),
            extra_hosts=unordered("docker.extraHosts"),
            binds=unordered("docker.binds"),
            limits=Limits(memory, swap, settings["docker.cpus"], settings["docker.pidsLimit"]),
            platform=settings["docker.platform"],
            allow_users=unordered("allowUsers"),
        )

    @property
    def command(self) -> list[str]:
        """The container's main process."""
        if self.browser is None:
            return ["/bin/sh", "-c", _IDLE]
        options = asdict(self.browser) | {"proxy_port": PROXY_PORT if self.network == "none" else None}
        # A tunnelled container gets the folder's files only after it has started, so it waits for them.
        once_there = f'until [ -e {SOCKETS}/mcp.json ]; do sleep 0.05; done; exec "$@"'
        return ["/bin/sh", "-c", once_there, "sh", *BROWSER_PROGRAM, "run", json.dumps(options)]

    @property
    def host_mounts(self) -> list[Mount]:
        """The user's own folders and files that it mounts."""
        mounts = [*self.lent_mounts, *map(Mount.parse, self.binds)]
        if self.workspace is None:
            return mounts
        writable = self.workspace_access == "rw"
        return [Mount(self.workspace, self.workdir if writable else AGENT_WORKSPACE, writable), *mounts]

    @property
    def lent_mounts(self) -> list[Mount]:
        """A scope's private workspace, and the guards over its skills."""
        if (loan := self.loan) is None:
            return []
        folder = self.workspace if self.workspace_access == "rw" else loan.path
        guards = [
            Mount(f"{folder}/{name}", f"{self.workdir}/{name}", False) for name in loan.guarded if folder
        ]
        return [Mount(loan.path, self.workdir, loan.writable), *guards] if loan.path else guards

    def fields(self, salt: str) -> Fields:
        """All that a container can't change. The image is not here: its id is compared instead.

        What is unset is left out, so that a key added later changes no existing hash.
        """
        fields = {
            "workspaceAccess": self.workspace_access,
            "workspace": self.workspace,
            "docker.containerPrefix": self.prefix,
            "docker.workdir": self.workdir,
            "docker.user": self.user,
            "docker.readOnlyRoot": self.read_only_root,
            "docker.tmpfs": list(self.tmpfs),
            "docker.network": self.network,
            "docker.capDrop": list(self.cap_drop),
            "docker.setupCommand": self.setup and digest(salt, self.setup),
            "docker.seccompProfile": digest("", self.seccomp_content)
            if self.seccomp_content
            else self.seccomp,
            "docker.apparmorProfile": self.apparmor,
            "docker.runtime": self.runtime,
            "docker.platform": self.platform,
            "docker.dns": list(self.dns),
            "docker.extraHosts": list(self.extra_hosts),
            "docker.binds": list(self.binds),
            **{f"docker.env.{name}": digest(salt, f"{name}={value}") for name, value in self.env.items()},
            **{f"docker.ulimits.{name}": limit for name, limit in self.ulimits.items()},
            "controller.sockets": "tunnel" if self.tunnelled else None,
            UNFENCED: (self.unfenced and self.network == "none") or None,
            "docker.gpus": self.gpus,
            "allowUsers": list(self.allow_users),
            **self.placement.fields(),
            **(self.loan.fields(self.workdir) if self.loan else {}),
            **(self.browser.fields() if self.browser else {}),
        }
        return {name: value for name, value in fields.items() if value is not None and value != []}


def digest(salt: str, text: str) -> str:
    return "#" + hmac.new(salt.encode(), text.encode(errors="surrogatepass"), "sha256").hexdigest()[:16]


def config_hash(fields: Fields) -> str:
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return f"{HASH_VERSION}-{hashlib.sha256(canonical.encode()).hexdigest()[:32]}"
