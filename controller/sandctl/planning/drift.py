"""How a container differs from its blueprint."""

import posixpath
from dataclasses import dataclass

from sandctl.engine.protocol import Container
from sandctl.planning import labels
from sandctl.planning.desired import Blueprint
from sandctl.planning.observed import ObservedContainer, ObservedState
from sandctl_policy.changes import Change, compare, field_in_policy
from sandctl_policy.environment import granting_variables
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import HOME, SOCKETS, Limits
from sandctl_policy.targets import Target


@dataclass(frozen=True)
class Drift:
    """`fixed` changes need a new container; `limits` can change in place."""

    key: SandboxKey
    fixed: tuple[Change, ...]
    limits: tuple[Change, ...]
    lowers_limits: bool
    lifts_limits: bool
    damage: str | None

    @property
    def revokes(self) -> bool:
        return any(change.access == "revokes" for change in self.fixed)

    @property
    def image_matches(self) -> bool:
        return all(change.field != "docker.image" for change in self.fixed)

    @property
    def config_matches(self) -> bool:
        return not self.limits and all(change.field == "docker.image" for change in self.fixed)

    def summary(self) -> str:
        fields = dict.fromkeys(
            field_in_policy(change.field, self.key) for change in (*self.fixed, *self.limits)
        )
        return f"{', '.join(fields)} changed" if fields else self.damage or ""


def drift(seen: ObservedContainer, blueprint: Blueprint, observed: ObservedState, ipc_root: str) -> Drift:
    container = seen.container
    fixed = [*_image_change(container, blueprint, observed), *_socket_move(container, ipc_root)]
    # The fields decide, not the hash, so that a new way of hashing recreates nothing.
    if container.labels.get(labels.HASH) != blueprint.hash:
        had, granting = labels.fields_of(container.labels), granting_variables(blueprint.target.settings)
        declared = blueprint.fields if labels.EDITION in container.labels else blueprint.first_fields
        fixed += compare(had, declared, forces_recreate=True, granting=granting)
    wanted = blueprint.spec.limits
    live = seen.details.limits.without(observed.capabilities.unenforced) if seen.details else wanted
    limits = compare(live.fields(), wanted.fields()) if live != wanted else []
    names = {SOCKETS: "its socket folder", HOME: "its home folder"}
    lost = [names.get(target, f"what is mounted at {target}") for target in seen.lost]
    return Drift(
        labels.key_of(container),
        tuple(fixed),
        tuple(limits),
        _lowers(live, wanted),
        _lifts(live, wanted),
        f"{lost[0]} was deleted or replaced" if lost else None,
    )


def cuts_short(launching: Target, now: Target, salt: str, *, awaited: bool) -> bool:
    """Whether a policy edit cancels a launch that is under way.

    If a caller is waiting, most edits let the launch finish, or a stream of them could keep that caller waiting for
    ever.
    """
    old, new = launching.spec, now.spec
    if not awaited or (old.image, old.init, old.setup) != (new.image, new.init, new.setup):
        return old != new
    changes = compare(old.fields(salt), new.fields(salt), granting=granting_variables(now.settings))
    return any(change.access == "revokes" for change in changes)


def is_revoked(seen: ObservedContainer, blueprint: Blueprint, observed: ObservedState, ipc_root: str) -> bool:
    """A container stays revoked even if the change that revoked it is undone."""
    return (
        bool(seen.retirement and seen.retirement.revoked)
        or drift(seen, blueprint, observed, ipc_root).revokes
    )


def _lowers(live: Limits, wanted: Limits) -> bool:
    pairs = ((live.memory, wanted.memory), (live.swap, wanted.swap), (live.pids, wanted.pids))
    return any(new > 0 and (old <= 0 or new < old) for old, new in pairs)


def _lifts(live: Limits, wanted: Limits) -> bool:
    """Whether a limit is removed. An update can't do that, since the engine takes 0 to mean no change."""
    return bool((live.memory and not wanted.memory) or (live.cpus and not wanted.cpus))


def _image_change(container: Container, blueprint: Blueprint, observed: ObservedState) -> list[Change]:
    name, wanted = container.labels.get(labels.IMAGE, ""), blueprint.spec.image
    # A tag that was deleted under a running container says nothing about what it should be.
    if container.image_id == blueprint.image_id or (blueprint.image_id is None and name == wanted):
        return []
    content = observed.contents.get(container.image_id) or labels.content_of(container)
    if content and content == observed.contents.get(blueprint.image_id or ""):
        return []
    if blueprint.image_id == wanted:  # the engine knows images only by name
        return [Change("docker.image", name, wanted, forces_recreate=True)]
    old = f"{name} {short_id(container.image_id)}"
    new = (
        f"{wanted} {short_id(blueprint.image_id)}"
        if blueprint.image_id
        else f"{wanted} (not on the engine yet)"
    )
    return [Change("docker.image", old, new, forces_recreate=True)]


def _socket_move(container: Container, ipc_root: str) -> list[Change]:
    folder = labels.socket_folder(container.labels)
    root = posixpath.dirname(posixpath.dirname(folder)) if folder else ipc_root
    return [] if root == ipc_root else [Change("controller.ipcDir", root, ipc_root, forces_recreate=True)]


def short_id(image_id: str) -> str:
    return image_id.removeprefix("sha256:")[:12]
