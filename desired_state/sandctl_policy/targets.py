"""The sandboxes that a policy declares, and what it wants of any that it allows."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Final

from sandctl_policy.access import may_use_server, verdict
from sandctl_policy.credentials import Credential
from sandctl_policy.declared import Declared
from sandctl_policy.egress import Egress
from sandctl_policy.errors import InvalidSelection, NotSandboxed
from sandctl_policy.identity import Key, SandboxKey
from sandctl_policy.openclaw.scopes import Grant, held_in_place, require_allowed, scope_spec
from sandctl_policy.paths import host_beneath
from sandctl_policy.placement import Placement
from sandctl_policy.policy import Agent, Policy
from sandctl_policy.programs import Definition
from sandctl_policy.reading.files import decode
from sandctl_policy.recipe import Recipe
from sandctl_policy.sections import Settings
from sandctl_policy.sessions import require_sandboxed, scoped_key
from sandctl_policy.snapshots import SNAPSHOT_KEYS, Schedule
from sandctl_policy.spec import BrowserSpec, ContainerSpec, Fields, HealthCheck, Mount, digest
from sandctl_policy.tree import Node, Source

ACCESS_ORDER = {"none": 0, "ro": 1, "rw": 2}
_LIVE_KEYS: Final = ("idleTimeout", "alwaysOn", "prune.idleHours", "prune.maxAgeDays", "prune.workspaceDays")


@dataclass(frozen=True, eq=False)
class Target:
    """What the policy wants of a sandbox. All of one agent's sessions share one."""

    agents: tuple[Agent, ...]
    settings: Settings
    spec: ContainerSpec
    offered: tuple[Definition, ...]
    """The host tools and servers that it may call."""
    storage_root: str
    credentials: tuple[Credential, ...] = ()

    @cached_property
    def egress(self) -> Egress:
        """The hosts that it may reach: those in `egress.allow`, and those of its credentials."""
        recipients = (host for credential in self.credentials for host in credential.settings["hosts"])
        return Egress([*self.settings["egress.allow"], *recipients])

    @cached_property
    def listed_egress(self) -> Egress:
        return Egress(self.settings["egress.allow"])

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.of(self.settings)

    def credential_fields(self, salt: str) -> Fields:
        return {key: value for one in self.credentials for key, value in one.fields(salt).items()}

    @cached_property
    def browser(self) -> "Target | None":
        """The target for its browser.

        A browser visits strangers' pages, so it gets none of the sandbox's files or variables.
        """
        if (
            self.spec.browser
            or self.agents[0].served  # OpenClaw runs its own
            or not self.settings["browser.enabled"]
            or not verdict(self.agents, "browser", "built-in").allowed
        ):
            return None
        nodes = dict(self.settings.nodes)
        nodes |= {
            f"docker.{name}": nodes[f"browser.{name}"] for name in ("image", "containerPrefix", "binds")
        }
        nodes |= {"docker.network": nodes["browser.network"]} if nodes["browser.network"].value else {}
        nodes |= {"docker.env": Node({}), "docker.setupCommand": Node(None), "docker.initCommand": Node(None)}
        nodes |= {
            "workspaceAccess": Node("none"),
            "credentials": Node([]),
            "allowUsers": Node([]),
            "docker.platform": Node(None),
            "docker.tmpfs": Node([Node("/tmp"), Node("/var/tmp"), Node("/run")]),
        }
        settings = Settings(nodes)
        spec = ContainerSpec.of(settings, "none", "", self.spec.seccomp_content)
        return Target(
            self.agents,
            settings,
            replace(
                spec,
                browser=BrowserSpec.of(settings),
                tunnelled=self.spec.tunnelled,
                unfenced=self.spec.unfenced,
                placement=self.spec.placement,
            ),
            (),
            self.storage_root,
        )

    @cached_property
    def template(self) -> str:
        """The settings that a rollout carries, which may hold secrets.

        Sandboxes that differ only in their folders share them.
        """
        spec = self.spec
        if spec.browser:
            return json.dumps([spec.image, spec.fields(""), spec.limits.fields()], sort_keys=True)
        own = {
            key: node.plain()
            for key, node in self.settings.nodes.items()
            if key.startswith(("docker.", "packages."))
        }
        own = {key: value for key, value in own.items() if value not in (None, [], {})}
        rest = [
            spec.seccomp_content,
            spec.tunnelled,
            spec.placement.fields(),
            spec.check and spec.check.identity(""),
        ]
        return json.dumps([own, rest, spec.recipe and spec.recipe.source], sort_keys=True)

    def live_fields(self, salt: str) -> Fields:
        """The settings that change with the container left as it is."""
        fields: Fields = {key: self.settings[key] for key in _LIVE_KEYS}
        fields["egress.allow"] = sorted(set(self.settings["egress.allow"]))
        if self.spec.browser:
            return fields | {
                key: self.settings[key] for key in ("browser.autoStart", "browser.autoStartTimeoutMs")
            }
        if check := self.spec.check:
            fields["healthCheck.command"] = digest(salt, check.command)
            fields |= {
                f"healthCheck.{name}": getattr(check, name) for name in ("timeout", "interval", "failures")
            }
        # Only keys that are set are included, so that upgrading sandctl updates no sandbox.
        fields |= {key: value for key, value in (("disk", self.spec.disk), ("seed", self.spec.seed)) if value}
        fields |= {key: self.settings.plain(key) for key in SNAPSHOT_KEYS if self.settings.source(key).key}
        fields["docker.initCommand"] = self.spec.init and digest(salt, self.spec.init)
        fields |= {f"{found.section}.{found.name}": digest(salt, found.text) for found in self.offered}
        fields |= self.credential_fields(salt)
        for agent in self.agents:
            whose = f"[{agent.id}]" if self.settings["scope"] == "shared" else ""
            fields[f"tools.allow{whose}"] = sorted(agent.tools.allow.rules) or ["*"]
            fields[f"tools.deny{whose}"] = sorted(agent.tools.deny.rules | agent.tools.outer_deny)
        return fields


def _how_to_get_a_browser(target: Target) -> str:
    if not target.settings["browser.enabled"]:
        return f"set {target.settings.source('browser.enabled').key or 'agents.defaults.sandbox.browser.enabled'} to true"
    return f"the browser tool is not allowed, so {verdict(target.agents, 'browser', 'built-in').fix}"


def _without_nested(spec: ContainerSpec) -> ContainerSpec:
    """Binds within an agent's writable workspace have no place in the private one that a chat gets instead."""
    workspace = os.path.realpath(spec.workspace or "")
    sources = {bind: os.path.realpath(Mount.parse(bind).source) for bind in spec.binds}
    return replace(
        spec, binds=tuple(bind for bind in spec.binds if not host_beneath(sources[bind], workspace))
    )


class Targets:
    def __init__(
        self,
        policy: Policy,
        grant_of: Callable[[SandboxKey], Grant | None] = lambda key: None,
        pins: Mapping[str, tuple[str | None, str | None]] | None = None,
    ) -> None:
        self.policy = policy
        self.declared: Mapping[SandboxKey, Source] = Declared(policy)
        self._offers: dict[tuple[int, ...], tuple[tuple[Agent, ...], tuple[Definition, ...]]] = {}
        self._made: dict[tuple[str | None, bool], Target] = {}
        self.pins = pins or {}
        """During an undo, two ids for each image's name. While the name has the first id, the second is used instead."""
        self._grant_of = grant_of
        # Each pass asks for every key more than once.
        self._cached, self.of_scope = (
            lru_cache(maxsize=512)(self._get),
            lru_cache(maxsize=512)(self._of_scope),
        )

    def get(self, key: str) -> Target:
        if not (SandboxKey(key).is_scope and (parts := Key.parse(key))):
            return self._cached(key)
        if (grant := self._grant_of(SandboxKey(key))) is None:
            raise InvalidSelection(
                f"OpenClaw has not used {key}; a scope's sandbox is made at its first turn"
            )
        return self.of_scope(parts, grant)

    def _of_scope(self, key: Key, grant: Grant) -> Target:
        if not self.policy.served:
            raise InvalidSelection("no agent is on the backend sandctl")
        agent = require_allowed(self.policy, key, grant)
        own = self._target((agent,), agent.id, False)
        target = replace(own, spec=scope_spec(own.spec, own.settings, grant))
        if key.agent is None and agent in self.sharers:
            return replace(target, agents=self.sharers, offered=self._offered(self.sharers))
        return target

    @staticmethod
    @lru_cache(maxsize=2)
    def of(policy: Policy) -> "Targets":
        """Cached, so that all the checks on one policy share the work."""
        return Targets(policy)

    @cached_property
    def sharers(self) -> tuple[Agent, ...]:
        return tuple(
            a for a in self.policy.agents.values() if a.sandboxed and a.settings["scope"] == "shared"
        )

    def refusal(self, key: str) -> str | None:
        """Why the policy allows no such sandbox; None where it does."""
        try:
            self.get(key)
        except NotSandboxed as error:
            return error.reason
        except InvalidSelection as error:
            return str(error)
        return None

    def _get(self, given: str) -> Target:
        text = SandboxKey(given)
        if (
            (pooled := self.policy.agents.get(text.pool or ""))
            and pooled.sandboxed
            and pooled.settings["pool"]
        ):
            spare = self._target((pooled,), pooled.id, True)
            return (
                replace(spare, spec=scope_spec(spare.spec, spare.settings, None)) if pooled.served else spare
            )
        if text.pool:
            raise InvalidSelection(f"agent {text.pool} has no pool")
        if text.is_browser and Key.parse(text.owner):
            owner = self.get(text.owner)
            if owner.browser is None:
                raise InvalidSelection(f"{text.owner} has no browser; {_how_to_get_a_browser(owner)}")
            return owner.browser
        key = Key.parse(text)
        if key is None:
            raise InvalidSelection(f"{text} is not a sandbox's key")
        if key.agent is None:
            if not self.sharers or self.policy.served:
                raise InvalidSelection("no sandboxed agent has scope shared")
            return self._target(self.sharers, None, False)
        agent = self.policy.agents.get(key.agent)
        if agent is None:
            raise InvalidSelection(f"agent {key.agent} is not in the policy")
        require_sandboxed(agent, is_main=key.session == "main")
        if key.user is None and scoped_key(agent, key.session or "main") != key:
            raise InvalidSelection(f"the scope of agent {agent.id} is {agent.settings['scope']}")
        return self._target((agent,), agent.id, key.user is not None)

    def pool_for(self, text: str) -> str | None:
        """The agent whose spares could serve this key: it is a session's or a chat's, with a private workspace."""
        key = Key.parse(text)
        if key is None or key.agent is None or self.refusal(text):
            return None
        if not (key.scope if self.policy.served else key.session or key.user):
            return None
        target = self.get(text)
        return key.agent if target.settings["pool"] and target.spec.workspace_access != "rw" else None

    def of_agent(self, agent: Agent) -> Target:
        """What the agent's sessions get, or would get if it were sandboxed."""
        is_listed = self.policy.agents.get(agent.id) is agent
        if agent.settings["scope"] == "shared" and not agent.served:
            if agent.sandboxed and is_listed:
                return self._target(self.sharers, None, False)
            return self._build((agent,), True, False)
        return self._target((agent,), agent.id, False) if is_listed else self._build((agent,), False, False)

    def _target(self, agents: tuple[Agent, ...], owner: str | None, is_chat: bool) -> Target:
        if (owner, is_chat) not in self._made:
            self._made[owner, is_chat] = self._build(agents, owner is None, is_chat)
        return self._made[owner, is_chat]

    def _build(self, agents: tuple[Agent, ...], is_shared: bool, is_chat: bool) -> Target:
        narrowest = min(agents, key=lambda agent: ACCESS_ORDER.get(agent.settings["workspaceAccess"], 2))
        nodes = dict(agents[0].settings.nodes)
        access = narrowest.settings.nodes["workspaceAccess"]
        # One user's chat must not be able to change what the next user's chat reads.
        nodes["workspaceAccess"] = replace(access, value="ro") if is_chat and access.value == "rw" else access
        nodes["workspace"] = (self.policy.default_agent if is_shared else agents[0]).workspace
        settings = Settings(nodes)
        profile = settings["docker.seccompProfile"] or ""
        content = self.policy.files.get(profile)
        text = None if content is None else decode(content, profile)
        spec = ContainerSpec.of(settings, settings["workspaceAccess"], settings["workspace"], text)
        if is_chat and access.value == "rw":
            spec = _without_nested(spec)
        recipe = Recipe.of(settings, self.policy.root, self.policy.files)
        seed = None if spec.workspace_access == "rw" else settings["seed"]
        spec = replace(
            spec, recipe=recipe, check=HealthCheck.of(settings), disk=settings["disk"] or 0, seed=seed
        )
        if self.policy.served:
            spec = held_in_place(replace(spec, gpus=(settings["docker.gpus"] or "").strip() or None))
        sockets = self.policy.controller["sockets"]
        # gVisor reaches a host's socket only where its runtime was set up for that.
        is_gvisor = (spec.runtime or "").startswith(("runsc", "gvisor"))
        shares_nothing = self.policy.controller["storage"] == "volume"
        tunnelled = sockets == "tunnel" or (sockets == "auto" and (is_gvisor or shares_nothing))
        unfenced = (
            self.policy.on_cluster and self.policy.controller["kubernetes.allowUnenforcedNetworkPolicy"]
        )
        placement = Placement.of(self.policy.controller) if self.policy.on_cluster else Placement()
        return Target(
            agents,
            settings,
            replace(spec, tunnelled=tunnelled, unfenced=unfenced, placement=placement),
            self._offered(agents),
            self.policy.storage_root(settings),
            tuple(filter(None, map(self.policy.credentials.get, dict.fromkeys(settings["credentials"])))),
        )

    def _offered(self, agents: tuple[Agent, ...]) -> tuple[Definition, ...]:
        """The host tools and servers that these agents may call.

        Agents that share a tool policy share a cached answer. The cache keeps them alive, so that no `id` in its keys
        is reused.
        """
        distinct = {id(agent.tools): agent for agent in agents}
        if (key := tuple(distinct)) not in self._offers:
            agents, policy = tuple(distinct.values()), self.policy
            tools = (
                tool for name, tool in policy.host_tools.items() if verdict(agents, name, "file").allowed
            )
            servers = (server for name, server in policy.servers.items() if may_use_server(agents, name))
            self._offers[key] = agents, (*tools, *servers)
        return self._offers[key][1]
