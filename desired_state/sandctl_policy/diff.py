"""What moving from one policy to another would do, worked out with no engine and no state."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sandctl_policy.changes import Change, action_json, compare
from sandctl_policy.environment import granting_variables
from sandctl_policy.identity import Key, SandboxKey
from sandctl_policy.load import Loader
from sandctl_policy.paths import within
from sandctl_policy.placement import PLACEMENT_KEYS
from sandctl_policy.policy import Agent, Policy
from sandctl_policy.reading.files import Files, read_regular_file
from sandctl_policy.reading.limits import MOST_BYTES
from sandctl_policy.refusals import OVERRIDE
from sandctl_policy.schema.check import folder_of
from sandctl_policy.spec import Fields, digest
from sandctl_policy.targets import Target, Targets
from sandctl_policy.tree import Source

_ANY_SESSION = "*"


def load_pair(old: str, new: str, environ: Mapping[str, str]) -> tuple[Policy, Policy]:
    """The old file is read as though it stood in the new one's place, as it did before the edit.

    Either may be a pipe, as in `diff <(git show main:sandctl.yaml) sandctl.yaml`.
    """
    home = next((os.path.dirname(path) for path in (new, old) if os.path.isfile(path)), os.getcwd())
    piped: dict[str, bytes] = {}

    def placed(path: str) -> str:
        if not os.path.exists(path) or os.path.isfile(path) or os.path.isdir(path):
            return path
        name = os.path.join(home, f"(pipe {os.path.basename(path)})")
        with open(path, "rb") as pipe:
            piped[name] = pipe.read(MOST_BYTES + 1)
        return name

    def read(path: str) -> bytes | None:
        return piped[path] if path in piped else read_regular_file(path)

    old, new = placed(old), placed(new)
    after = Loader(new, environ, Files(read), keep_unset=True).policy()
    own = os.path.dirname(old)

    def at_home(path: str) -> str:
        return os.path.normpath(os.path.join(home, os.path.relpath(path, own))) if within(path, own) else path

    def read_old(path: str) -> bytes | None:
        # A lone copy of the old file has no includes, profiles or `.env` beside it.
        content = read(path)
        return read(at_home(path)) if content is None and path != old else content

    def old_folder(source: Source) -> str:
        # A profile is compared by its content, so each side must read its own.
        stays = source.file in after.files or (source.key or "").endswith(".seccompProfile")
        return folder_of(source) if stays else at_home(folder_of(source))

    return Loader(old, environ, Files(read_old), keep_unset=True, folder_of=old_folder).policy(), after


def diff(old: Policy, new: Policy) -> list[dict[str, Any]]:
    """Actions in the shape of a plan's. `agent:<id>:*` stands for the sessions that are not declared."""
    before, after = Targets(old), Targets(new)
    actions = []
    if changes := compare(*_controller_fields(old, new)):
        actions.append(action_json("update", "controller", "controller", "", changes))
    for name, agent in new.agents.items():
        changes = compare(_agent_fields(old.agent_or_defaults(name)), _agent_fields(agent))
        if name not in old.agents:
            # A new agent's sandbox is listed below. That would not show that it has none, or is less confined than
            # the rest.
            changes = [change for change in changes if change.access == "widens"]
        if changes:
            actions.append(action_json("update", "agent", name, "", changes))
    keys_before, keys_after = dict(_sandboxes(before)), dict(_sandboxes(after))
    for key in {**keys_after, **keys_before}:
        if key not in keys_after:
            reason = after.refusal(key) or "no longer declared"
            actions.append(action_json("prune", "sandbox", key, f"{reason}; workspace kept", []))
        elif key not in keys_before:
            source = after.declared.get(key.owner)
            reason = f"declared at {source}" if source else "on first use"
            actions.append(action_json("create", "sandbox", key, reason, grants(keys_after[key])))
        elif changes := _sandbox_changes(keys_before[key], keys_after[key]):
            verb = "recreate" if any(change.forces_recreate for change in changes) else "update"
            actions.append(action_json(verb, "sandbox", key, "", changes))
    return actions


def grants(target: Target) -> list[Change]:
    """How a new sandbox is more open than one with the built-in settings."""
    built_in = {
        "workspaceAccess": "none",
        "docker.network": "none",
        "docker.readOnlyRoot": True,
        "docker.capDrop": ["ALL"],
    }
    fields = target.spec.fields("") | {
        "egress.allow": target.settings["egress.allow"],
        "seed": target.spec.seed,
    }
    changes = compare(
        built_in, fields | target.credential_fields(""), granting=granting_variables(target.settings)
    )
    return [change for change in changes if change.access == "widens"]


def _sandboxes(targets: Targets) -> Iterator[tuple[SandboxKey, Target]]:
    found = {key: targets.get(key) for key in targets.declared}
    for agent in targets.policy.agents.values():
        if agent.sandboxed and agent.settings["scope"] == "session":
            found[SandboxKey(Key(agent.id, _ANY_SESSION))] = targets.of_agent(agent)
    for key, target in found.items():
        yield key, target
        if target.browser:
            yield key.browser, target.browser


def _sandbox_changes(old: Target, new: Target) -> list[Change]:
    in_both = {agent.id for agent in old.agents} & {agent.id for agent in new.agents}

    def fixed(target: Target) -> Fields:
        fields = {"docker.image": target.spec.image, **target.spec.fields("")}
        if recipe := target.spec.recipe:
            fields |= {f"packages.{kind}": names for kind, names in recipe.packages.items()}
            fields |= {} if recipe.parent else {"docker.build": digest("", recipe.source)}
        return fields

    def live(target: Target) -> Fields:
        users = {"agents": sorted(agent.id for agent in target.agents), OVERRIDE: target.settings[OVERRIDE]}
        # An agent that joins or leaves is one change, not one for each of its tools.
        staying = replace(target, agents=tuple(agent for agent in target.agents if agent.id in in_both))
        return users | target.spec.limits.fields() | staying.live_fields("")

    was, now = granting_variables(old.settings), granting_variables(new.settings)
    # A variable that was plain, or was filled from another of the host's, now gives something new.
    newly = {
        f"docker.env.{name}" for name, text in now.items() if name not in was or text not in ("", was[name])
    }
    changes = compare(fixed(old), fixed(new), forces_recreate=True, granting=now)
    return [replace(c, access="widens") if c.field in newly else c for c in changes] + compare(
        live(old), live(new)
    )


def _agent_fields(agent: Agent) -> Fields:
    root = agent.settings.nodes["workspaceRoot"]
    fields = {key: agent.settings[key] for key in ("mode", "scope", "backend", "pool")}
    return fields | {"workspaceRoot": root.value if root.source.key else None}


def _controller_fields(old: Policy, new: Policy) -> tuple[Fields, Fields]:
    # A default that comes from the file's own name says nothing about the edit.
    keys = [
        key
        for key in old.controller.nodes
        if (old.controller.source(key).key or new.controller.source(key).key)
        and f"controller.{key}" not in PLACEMENT_KEYS  # each sandbox lists these
    ]
    before, after = (
        {f"controller.{key}": policy.controller.plain(key) for key in keys} for policy in (old, new)
    )
    for fields, policy in ((before, old), (after, new)):
        fields.pop("controller.api.keys", None)
        for name, given in policy.controller["api.keys"].items():
            place = f"controller.api.keys.{name}"
            fields |= {f"{place}.key": given["key"], f"{place}.admin": given.get("admin") or None}
            fields[f"{place}.agents"] = given.get("agents", list(policy.agents))
    return before, after
