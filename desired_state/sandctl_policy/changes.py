"""Names what differs between two sets of fields, and whether each difference gives or takes access."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from sandctl_policy.identity import SandboxKey
from sandctl_policy.nesting import nested
from sandctl_policy.placement import NODE_SELECTOR, TOLERATIONS
from sandctl_policy.spec import UNFENCED, Fields, Mount
from sandctl_policy.targets import ACCESS_ORDER
from sandctl_policy.tree import Unresolved
from sandctl_policy.units import format_duration, format_size

Access = Literal["widens", "revokes", "same"]
Rule = Callable[[Any, Any], Access]
_DURATIONS = (
    "idleTimeout",
    "resync",
    "drainTimeout",
    "revokeTimeout",
    "removalGrace",
    "setupTimeout",
    "startTimeout",
    "canaryTime",
    "buildTimeout",
    "timeout",
    "interval",
    "every",
)
_HIDDEN = (
    "docker.env.",
    "docker.setupCommand",
    "docker.initCommand",
    "docker.build",
    "healthCheck.command",
    "hostTools.",
    "mcpServers.",
    "controller.upstreamProxy",
)


@dataclass(frozen=True)
class Change:
    """`old` and `new` are as shown. In a list, each entry added or removed is a change of its own."""

    field: str
    old: Any
    new: Any
    access: Access = "same"
    forces_recreate: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "field": self.field,
            "from": self.old,
            "to": self.new,
            "access": self.access,
            "forcesRecreate": self.forces_recreate,
        }


def _ranked(order: dict[Any, int], otherwise: int) -> Rule:
    """A higher rank is more access. A change between equal ranks revokes what the old value gave."""
    return lambda old, new: "widens" if order.get(new, otherwise) > order.get(old, otherwise) else "revokes"


def _ranked_alike(order: dict[Any, int], otherwise: int) -> Rule:
    """Like `_ranked`, but a change between values that `order` lists with the same rank is no change of access."""
    rule = _ranked(order, otherwise)
    return lambda old, new: "same" if old in order and order[old] == order.get(new) else rule(old, new)


def _grant(old: Any, new: Any) -> Access:
    return "widens" if old is None else "revokes" if new is None else "same"


def _restriction(old: Any, new: Any) -> Access:
    return _grant(new, old)


def _bind(old: str | None, new: str | None) -> Access:
    if old is None or new is None:
        return _grant(old, new)
    was, now = Mount.parse(old).writable, Mount.parse(new).writable
    return "same" if was == now else "widens" if now else "revokes"


def _of_nested(bind: str | None, fields: Fields, as_guard: Access) -> Access | None:
    """A bind over its own place in a writable mount shows nothing new. Read-only, it takes access away."""
    mounts = [Mount.parse(text) for text in fields.get("docker.binds", ())]
    if fields.get("workspaceAccess") == "rw":
        mounts.append(Mount(fields["workspace"], fields["docker.workdir"], True))
    if bind is None or Mount.parse(bind) not in nested(mounts):
        return None
    return "same" if Mount.parse(bind).writable else as_guard


def _user(old: Any, new: Any) -> Access:
    was_root, is_root = (str(user).split(":")[0] == "0" for user in (old, new))
    return "widens" if is_root and not was_root else "revokes"


_RULES: dict[str, Rule] = {
    "mode": _ranked({"all": 0, "non-main": 1, "off": 2}, 2),
    "scope": _ranked({"session": 0, "agent": 1, "shared": 2}, 2),
    "agents": _grant,
    "allowUsers": _grant,
    "controller.upstreamProxy": lambda old, new: "same" if new is None else "widens",
    "backend": _ranked_alike({"docker": 0, "podman": 0, "sandctl": 0}, 1),
    "workspace": lambda old, new: "widens" if old is None else "revokes",
    "workspaceAccess": _ranked(ACCESS_ORDER, 2),
    "readOnly": _restriction,
    "seed": lambda old, new: "same" if new is None else "widens",
    "tools.allow": _grant,
    "tools.deny": _restriction,
    "egress.allow": _grant,
    UNFENCED: _ranked({False: 0, None: 0}, 1),
    # Dropping a label widens the choice of nodes. Adding one is no revocation, or a typo would take the fleet down.
    NODE_SELECTOR: lambda old, new: "widens" if new is None else "same",
    TOLERATIONS: lambda old, new: "widens" if old is None else "same",
    "docker.apparmorProfile": _ranked({None: 1, "unconfined": 2}, 0),
    "docker.binds": _bind,
    "docker.capDrop": _restriction,
    "docker.dangerouslyAllowHostAccess": _ranked({False: 0}, 1),
    "docker.env": _grant,
    "docker.gpus": lambda old, new: "widens" if old is None or new == "all" else "revokes",
    "docker.network": _ranked({"none": 0, "host": 2}, 1),
    "docker.readOnlyRoot": _ranked({True: 0}, 1),
    "docker.runtime": _ranked_alike({None: 1, "runc": 1, "crun": 1}, 0),
    "docker.seccompProfile": _ranked({None: 1, "unconfined": 2}, 0),
    "docker.user": _user,
}


def _access(field: str, old: Any, new: Any) -> Access:
    if field.startswith(("hostTools.", "mcpServers.", "credentials.")):
        return "revokes" if new is None else "widens"  # a changed command may do anything
    # LANG is the built-in variable: it drops out whenever `env` is first written, and grants nothing.
    family = ".".join(field.split("[")[0].split(".")[:2])
    rule = None if field == "docker.env.LANG" else _RULES.get(field) or _RULES.get(family)
    if rule is None:
        return "same"
    if isinstance(new, Unresolved) and rule is not _restriction:
        return "widens"  # it can't be known, and a reviewer should look
    return "widens" if isinstance(old, Unresolved) and new is not None else rule(old, new)


def _is_move(field: str, old: object, new: object) -> bool:
    """Whether what is lost is exchanged for something that was out of reach."""
    if field == "docker.network":
        return old != "host" and new != "none"
    return field == "workspace" and new is not None


def shown(field: str, value: Any) -> Any:
    """A canonical value as a policy would spell it."""
    if isinstance(value, str | bool | None):
        return value
    if field in ("docker.memory", "docker.memorySwap", "disk", "snapshots.maxSize") or field.endswith(
        "kubernetes.storage"
    ):
        return format_size(value) if value > 0 else "unlimited"
    if field in ("docker.cpus", "docker.pidsLimit") and value == 0:
        return "unlimited"
    if field.split(".")[-1] in _DURATIONS:
        return format_duration(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _entry_pairs(field: str, old: list[str], new: list[str]) -> list[tuple[Any, Any]]:
    gone = [entry for entry in old if entry not in new]
    added = [entry for entry in new if entry not in old]
    if not gone and not added:
        return [(", ".join(old), ", ".join(new))]
    # An entry such as `*` covers all others, so those are not reported as gained or lost beside it.
    everything = (
        "ALL" if field == "docker.capDrop" else "*" if field.startswith(("tools.", "allowUsers")) else None
    )
    gone, added = [] if everything in added else gone, [] if everything in gone else added
    pairs: list[tuple[Any, Any]] = []
    for entry in gone:
        twins = (
            e for e in added if field == "docker.binds" and e.rpartition(":")[0] == entry.rpartition(":")[0]
        )
        pairs.append((entry, next(twins, None)))
    return pairs + [(None, entry) for entry in added if all(entry != twin for _, twin in pairs)]


def compare(
    old: Fields, new: Fields, *, forces_recreate: bool = False, granting: Collection[str] | None = None
) -> list[Change]:
    """`granting` names the variables whose new values give access. Without it, any that is added may.

    One that is removed always revokes, since a container's labels don't tell what it held.
    """
    changes = []
    for field in sorted(old.keys() | new.keys()):
        before, after = old.get(field), new.get(field)
        if before == after:
            continue
        is_origin = field.startswith("credentials.") and field.count(".") == 2
        if is_origin and None in (before, after):  # the credential's own lines say that it comes or goes
            continue
        is_list = isinstance(before, list) or isinstance(after, list)
        if is_list and not (before or after):
            continue
        for was, now in _entry_pairs(field, before or [], after or []) if is_list else [(before, after)]:
            access = _access(field, was, now)
            if field == "docker.binds" and None in (was, now):
                access = _of_nested(was, old, "widens") or _of_nested(now, new, "revokes") or access
            if field.startswith("docker.env.") and now is not None and granting is not None:
                access = access if field.removeprefix("docker.env.") in granting else "same"
            is_api_key = field.startswith("controller.api.keys.")
            if is_api_key:
                access = "revokes" if now is None or (was and not is_list) else "widens"
            if is_origin or field.startswith(_HIDDEN) or (is_api_key and field.endswith(".key")):
                was, now = was and "(set)", now and ("(changed)" if was else "(set)")
            changes.append(Change(field, shown(field, was), shown(field, now), access, forces_recreate))
            if access == "revokes" and _is_move(field, was, now):
                changes.append(replace(changes[-1], access="widens"))
    return changes


def field_in_policy(field: str, key: SandboxKey) -> str:
    """A browser takes some of its container's settings from keys of its own."""
    own = r"^docker\.(?=(image|containerPrefix|binds)$)"
    return re.sub(own, "browser.", field) if key.is_browser else field


def action_json(
    verb: str, resource: str, subject: str, reason: str, changes: Iterable[Change], busy: bool = False
) -> dict[str, Any]:
    """One action of a plan or a diff. A browser goes by its sandbox's key, and its own keys' names."""
    key, listed = SandboxKey(subject), [change.to_json() for change in changes]
    if key.is_spare and resource == "sandbox":
        resource = "spare"
    if key.is_browser:
        resource = "browser" if resource == "sandbox" else f"browser {resource}"
        for change in listed:
            change["field"] = field_in_policy(change["field"], key)
    return {
        "action": verb,
        "resource": resource,
        "key": str(key.owner),
        "reason": reason,
        "busy": busy,
        "changes": listed,
    }
