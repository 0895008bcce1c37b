"""When private storage expires. Pure, like the rest of the planner."""

from dataclasses import replace

from sandctl.planning.actions import Decision, Prune, Purge
from sandctl.planning.desired import DAY
from sandctl.planning.observed import ObservedSandbox, ObservedState
from sandctl.store.claims import Shelved
from sandctl.store.records import Record
from sandctl_policy.identity import SandboxKey
from sandctl_policy.policy import Policy
from sandctl_policy.units import format_duration

KEPT = "workspace kept"


def expire_storage(
    decision: Decision, policy: Policy, observed: ObservedState, found: ObservedSandbox, now: float
) -> None:
    """Adds a purge where the storage is past its time, and has no container or is about to have none."""
    prunes = [action for action in decision.actions if isinstance(action, Prune) and action.due <= now]
    if not found.has_storage or sum(len(prune.containers) for prune in prunes) < len(found.containers):
        return
    record = found.record or Record(found.key)
    since = decision.notes.get("orphaned_at") or decision.notes.get("last_used") or record.last_wanted
    shelved = observed.shelved.get(found.key) or (since and Shelved(since, record.had("prune.workspaceDays")))
    if not shelved or not (keep := _keep_days(policy, found.key, shelved.keep_days) * DAY):
        return
    if now <= shelved.since + keep:
        decision.wake(shelved.since + keep)
        return
    decision.actions = [
        *(replace(action, reason=action.reason.removesuffix(f"; {KEPT}")) for action in decision.actions),
        Purge(key=found.key, reason=f"idle for over {format_duration(keep)} (prune.workspaceDays)"),
    ]


def _keep_days(policy: Policy, key: SandboxKey, had: float | None) -> float:
    """The days to keep storage, where 0 is for ever.

    If its agent has left the policy, that is the longer of the agent's last value and the default.
    """
    owner = key.parts.agent
    if owner and owner in policy.agents:
        return float(policy.agents[owner].settings["prune.workspaceDays"])
    default: float = policy.defaults["prune.workspaceDays"]
    return default if owner is None or had is None else default and had and max(default, had)
