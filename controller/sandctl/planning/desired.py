"""What each sandbox should be: a function of the policy, the ledger and the time."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from sandctl.engine.protocol import Capabilities
from sandctl.planning.imaging import image_name, template_of
from sandctl.planning.observed import ObservedSandbox, ObservedState
from sandctl.store.records import Record
from sandctl_policy.spec import ROOT_USERS, STAND_IN_USER, ContainerSpec, Fields, config_hash, digest
from sandctl_policy.targets import Target, Targets
from sandctl_policy.units import format_duration

HOUR, DAY = 3600, 86400
CLOCKS_DIFFER = 60.0
"""If the last use is more than this many seconds in the future, the clock was set back."""
Goal = Literal["running", "stopped", "held", "absent"]
"""A `held` sandbox was stopped by hand: unlike an idle one, it is kept when it drifts."""


@dataclass(frozen=True, eq=False)
class Blueprint:
    """A target as it comes out on this host, with its user and image id settled."""

    target: Target
    spec: ContainerSpec
    fields: Fields
    hash: str
    live: Fields
    image_id: str | None
    subject: str
    mapped: bool
    """Whether the engine is asked to map the container's user to the caller."""
    is_callers: bool
    """Whether the files of the container's user belong to the caller on the host, though the two ids differ."""
    first_fields: Fields
    """`fields` under the first edition's defaults. That edition's containers are compared with these."""
    unenforced: tuple[str, ...]
    """The limits that the policy sets but the engine can't enforce. They are left out of `spec`."""
    template: str
    pinned: bool
    """Whether the image's name now points to another image, so that the container must be made from the id."""
    stands_in_for: str | None = None
    """For a fallback, the subject of the blueprint that the policy wants."""

    @property
    def is_built(self) -> bool:
        """Whether its image is one that sandctl builds."""
        return self.spec.image != self.target.spec.image

    @property
    def aim(self) -> str:
        """The subject under which its failures are recorded."""
        return self.stands_in_for or self.subject

    @classmethod
    def of(cls, target: Target, observed: ObservedState, sockets: str = "auto") -> "Blueprint":
        name = image_name(target.spec, observed.images, observed.instance_id, observed.salt)
        asked, can = replace(target.spec, image=name), observed.capabilities
        usual = observed.users[asked.workspace if asked.workspace_access == "rw" else None]
        first = replace(
            asked,
            user=asked.user or (observed.owners[asked.loan.root] if asked.loan else usual),
            tunnelled=asked.tunnelled or (sockets == "auto" and not can.mounts_sockets),
            limits=asked.limits.without([*can.unenforced, *["docker.pidsLimit"] * (not can.limits_pids)]),
        )
        # A user whom the policy names is not mapped, since the aim may be to keep it out of the caller's files.
        mapped = can.maps_user and asked.user is None
        is_apart = can.selinux or not (can.shares_kernel and observed.shares_sockets)
        spec = replace(
            first,
            user=STAND_IN_USER if mapped else first.user,
            tunnelled=first.tunnelled or (sockets == "auto" and is_apart),
        )
        fields = spec.fields(observed.salt) | ({"docker.user.mapping": "keep-id"} if mapped else {})
        image_id, checked = (
            observed.images[spec.image],
            [spec.check.identity(observed.salt)] if spec.check else [],
        )
        subject = json.dumps([fields, spec.image, image_id, spec.limits.fields(), spec.init, *checked])
        return cls(
            target=target,
            spec=spec,
            fields=fields,
            hash=config_hash(fields),
            live=target.live_fields(observed.salt),
            image_id=image_id,
            subject=digest(observed.salt, subject),
            mapped=mapped,
            is_callers=mapped or (can.user is not None and (spec.user or "").partition(":")[0] in ROOT_USERS),
            first_fields=fields if first == spec and not mapped else first.fields(observed.salt),
            template=template_of(target, observed.images, observed.salt),
            pinned=name in observed.pinned,
            unenforced=tuple(key for key in sorted(can.unenforced) if asked.limits.fields()[key]),
        )


def not_enforced(keys: Iterable[str], capabilities: Capabilities) -> str:
    return (
        f"limits are not enforced on this engine ({', '.join(sorted(keys))}); {capabilities.to_enforce}. "
        "To do without them, set those keys to unlimited"
    )


@dataclass(frozen=True)
class Want:
    """With no `blueprint` the sandbox is no longer declared or allowed. `until` is when the goal next changes."""

    blueprint: Blueprint | None
    goal: Goal
    reason: str
    declared: bool = False
    until: float | None = None


class Wants:
    def __init__(self, targets: Targets, observed: ObservedState, now: float) -> None:
        self._targets = targets
        self._observed = observed
        self._now = now
        self._blueprints: dict[Target, Blueprint] = {}

    def of(self, found: ObservedSandbox) -> Want:
        source = self._targets.declared.get(found.key)
        if refusal := self._targets.refusal(found.key):
            return Want(None, "absent", f"no longer declared: {refusal}")
        if found.key.is_spare:
            target = self._targets.get(found.key)
            if found.spent:
                return Want(None, "absent", "a claim on it was cut short")
            if found.record and found.record.hold == "removed":
                return Want(
                    self.blueprint(target), "absent", "removed by hand, until the next new session", True
                )
            return Want(self.blueprint(target), "running", f"pool is {target.settings['pool']}", True)
        if found.key.is_browser:
            return self._of_browser(found)
        # A container with no record means that the ledger was lost. Someone may have asked for it, so it stays.
        if source is None and not (found.record.claimed if found.record else found.containers):
            return Want(None, "absent", "no longer declared")
        target = self._targets.get(found.key)
        goal, reason, until = self._goal(found, target)
        reason = reason or (f"declared at {source}" if source else "in use")
        return Want(self.blueprint(target), goal, reason, source is not None, until)

    def blueprint(self, target: Target) -> Blueprint:
        if target not in self._blueprints:
            self._blueprints[target] = Blueprint.of(
                target, self._observed, self._targets.policy.controller["sockets"]
            )
        return self._blueprints[target]

    def _of_browser(self, found: ObservedSandbox) -> Want:
        """A browser runs and stops with its sandbox, but keeps running while it is busy itself."""
        target, record = self._targets.get(found.key), found.record
        owner = self.of(self._observed.sandboxes.get(found.key.owner) or ObservedSandbox(found.key.owner))
        if owner.blueprint is None:
            return Want(None, "absent", "its sandbox is gone")
        blueprint, starts_itself = self.blueprint(target), target.settings["browser.autoStart"]
        declared = owner.declared and starts_itself
        if found.busy:
            return Want(blueprint, "running", "in use", declared)
        if not (starts_itself or (record.claimed if record else found.containers)):
            return Want(blueprint, "absent", "not asked for, and browser.autoStart is false")
        reason = "its sandbox has one" if owner.goal == "running" else f"its sandbox is {owner.reason}"
        return Want(blueprint, owner.goal, reason, declared, owner.until)

    def _goal(self, found: ObservedSandbox, target: Target) -> tuple[Goal, str, float | None]:
        record, settings = found.record or Record(found.key), target.settings
        if found.busy:
            return "running", "", None
        if record.hold == "removed":
            return "absent", "removed by hand, until its next use or `sandctl start`", None
        if record.hold == "stopped":
            return "held", "stopped by hand, until its next use or `sandctl start`", None
        # Its idle time starts only when it stops being always on.
        if settings["alwaysOn"] or record.had("alwaysOn"):
            return "running", "", None
        since = self._now if record.idle_since is None else record.idle_since
        since = self._now if since > self._now + CLOCKS_DIFFER else since
        prune_after, stop_after = settings["prune.idleHours"] * HOUR, settings["idleTimeout"]
        prune_at, stop_at = (since + after if after else None for after in (prune_after, stop_after))
        if prune_at is not None and self._now > prune_at:
            return "absent", f"idle for over {format_duration(prune_after)}", None
        if record.hold == "evicted":
            return "stopped", "evicted at maxContainers", prune_at
        if stop_at is not None and self._now > stop_at:
            return "stopped", f"idle for over {format_duration(stop_after)}", prune_at
        return "running", "", min(filter(None, (prune_at, stop_at)), default=None)
